"""Sends and receives."""

import time
import unittest

import torch
import torch.distributed as dist

from ranks import assert_equal, on_ranks

COUNTS = [0, 1, 1000, 65_536, 65_537, 1_000_003]


class Messages(unittest.TestCase):
    @on_ranks(2)
    def test_tags_match_in_any_order(self, rank: int) -> None:
        def message(sender: int, tag: int) -> torch.Tensor:
            return torch.arange(COUNTS[tag], dtype=torch.int32) + sender

        sends = [dist.isend(message(rank, tag), 1 - rank, tag=tag) for tag in range(len(COUNTS))]
        for tag in (3, 5, 0, 4, 2, 1):
            dist.recv(tensor := torch.empty(COUNTS[tag], dtype=torch.int32), 1 - rank, tag=tag)
            assert_equal(tensor, message(1 - rank, tag))
        for send in sends:
            send.wait()

    @on_ranks(3)
    def test_any_source_keeps_each_sender_in_order(self, rank: int) -> None:
        if rank > 0:
            for index in range(20):
                dist.send(torch.full((30_000,), 100 * rank + index), 0, tag=7)
            return
        seen = {1: [], 2: []}
        for _ in range(40):
            source = dist.recv(tensor := torch.empty(30_000, dtype=torch.int64), tag=7)
            seen[source].append(tensor.unique().item())
        self.assertEqual(seen, {1: list(range(100, 120)), 2: list(range(200, 220))})

    @on_ranks(3)
    def test_a_ring_of_strided_tensors(self, rank: int) -> None:
        base = torch.arange(400_000.0).view(-1, 4)
        room = torch.zeros_like(base)
        calls = [dist.P2POp(dist.isend, (base + rank)[:, 1], (rank + 1) % 3)]
        calls.append(dist.P2POp(dist.irecv, room[:, 2], (rank - 1) % 3))
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        assert_equal(room[:, 2], base[:, 1] + (rank - 1) % 3)
        self.assertEqual(room[:, [0, 1, 3]].count_nonzero(), 0)

    @on_ranks(2)
    def test_transfers_advance_without_a_wait_and_beside_collectives(self, rank: int) -> None:
        tensor = torch.full((1_000_000,), float(rank))
        work = dist.isend(tensor, 0) if rank == 1 else dist.irecv(tensor, 1)
        while rank == 0 and not work.is_completed():
            time.sleep(0.01)
        dist.barrier()
        assert_equal(work.get_future().wait(), [torch.ones(1_000_000)])

    @on_ranks(2)
    def test_objects(self, rank: int) -> None:
        objects = [{"from": rank}, "x" * 100_000 * rank]
        dist.send_object_list(objects, 0) if rank == 1 else dist.recv_object_list(objects, 1)
        self.assertEqual(objects, [{"from": 1}, "x" * 100_000])
