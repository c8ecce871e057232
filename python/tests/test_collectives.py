"""Each collective against a plain loop over the ranks' inputs."""

import functools
import itertools
import threading
import unittest
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from ranks import assert_equal, on_ranks

SIZE = 3
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *FLOAT8, *COMPLEX]
ARITHMETIC = [(ReduceOp.SUM, torch.add), (ReduceOp.PRODUCT, torch.mul)]
ARITHMETIC += [(ReduceOp.MIN, torch.minimum), (ReduceOp.MAX, torch.maximum)]
BITWISE = [(ReduceOp.BAND, torch.bitwise_and), (ReduceOp.BOR, torch.bitwise_or), (ReduceOp.BXOR, torch.bitwise_xor)]


def values(seed: int, dtype: torch.dtype = torch.float32, rows: int = 6) -> torch.Tensor:
    numbers = torch.randint(0, 4, (rows, 5), generator=torch.Generator().manual_seed(seed))
    return (numbers + 1j * numbers.flip(1) if dtype.is_complex else numbers).to(dtype)


def strided(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, transposed in memory and with gaps."""
    room = torch.empty((*reversed(tensor.shape), 2), dtype=tensor.dtype)
    return room[..., 0].t().copy_(tensor)


def combined(combine: Callable[..., torch.Tensor], dtype: torch.dtype, rows: int = 6) -> torch.Tensor:
    wide = torch.complex128 if dtype.is_complex else torch.int64
    return functools.reduce(combine, (values(rank, dtype, rows).to(wide) for rank in range(SIZE))).to(dtype)


class Collectives(unittest.TestCase):
    @on_ranks(SIZE)
    def test_reductions_of_all_dtypes(self, rank: int) -> None:
        for dtype, layout in itertools.product(DTYPES, [torch.clone, strided]):
            ops = ARITHMETIC[:1] if dtype.is_complex else ARITHMETIC + ([] if dtype.is_floating_point else BITWISE)
            for op, combine in ops:
                what, expected = (dtype, op, layout), combined(combine, dtype)
                tensor = layout(values(rank, dtype))
                dist.all_reduce(tensor, op)
                assert_equal(tensor, expected, what)
                tensor = layout(values(rank, dtype))
                dist.reduce(tensor, 1, op, async_op=True).wait()
                assert_equal(tensor, expected if rank == 1 else values(rank, dtype), what)
                part = layout(values(9, dtype, 2))
                dist.reduce_scatter_single(part, layout(values(rank, dtype)), op)
                assert_equal(part, expected.chunk(SIZE)[rank], what)
                for rows in ([2, 2, 2], [4, 0, 2]):
                    part = layout(values(9, dtype, rows[rank]))
                    dist.reduce_scatter(part, list(layout(values(rank, dtype)).split(rows)), op)
                    assert_equal(part, expected.split(rows)[rank], what)

    @on_ranks(SIZE)
    def test_averages_and_large_tensors(self, rank: int) -> None:
        for dtype in FLOATS + COMPLEX:
            tensor = values(rank, dtype) * SIZE
            dist.all_reduce(tensor, ReduceOp.AVG)
            assert_equal(tensor, combined(torch.add, dtype), dtype)
        for op, combine in (ARITHMETIC[0], BITWISE[2]):
            tensor, part = values(rank, torch.int32, 30_003), values(9, torch.int32, 10_001)
            dist.reduce_scatter_single(part, tensor, op)
            dist.all_reduce(tensor, op)
            assert_equal(tensor, combined(combine, torch.int32, 30_003), op)
            assert_equal(part, tensor.chunk(SIZE)[rank], op)

    @on_ranks(SIZE)
    def test_moves_of_all_dtypes(self, rank: int) -> None:
        for dtype, layout in itertools.product(DTYPES, [torch.clone, strided]):
            self.check_moves(rank, dtype, layout)

    def check_moves(self, rank: int, dtype: torch.dtype, layout: Callable[[torch.Tensor], torch.Tensor]) -> None:
        def room(rows: int = 6) -> torch.Tensor:
            return layout(values(9, dtype, rows))

        what, every = (dtype, layout), [values(peer, dtype) for peer in range(SIZE)]
        own = layout(every[rank])
        dist.broadcast(tensor := layout(own), 2)
        assert_equal(tensor, every[2], what)
        dist.all_gather(parts := [room() for _ in every], own)
        assert_equal(parts, every, what)
        dist.all_gather(parts := [room(peer) for peer in range(SIZE)], own[:rank])
        assert_equal(parts, [every[peer][:peer] for peer in range(SIZE)], what)
        dist.all_gather_single(whole := room(6 * SIZE), own)
        assert_equal(list(whole.chunk(SIZE)), every, what)
        dist.gather(own, parts := [room() for _ in every] if rank == 1 else None, 1)
        assert_equal(parts, every if rank == 1 else None, what)
        dist.scatter(tensor := room(), [layout(part) for part in every] if rank == 1 else None, 1)
        assert_equal(tensor, every[rank], what)
        dist.all_to_all_single(tensor := room(), own)
        assert_equal(list(tensor.chunk(SIZE)), [part.chunk(SIZE)[rank] for part in every], what)

        splits = [[1, 2, 3], [0, 6, 0], [2, 2, 2]]
        expected = [part.split(rows)[rank] for part, rows in zip(every, splits, strict=True)]
        rows = [len(part) for part in expected]
        dist.all_to_all_single(tensor := room(sum(rows)), own, rows, splits[rank])
        assert_equal(list(tensor.split(rows)), expected, what)
        dist.all_to_all(parts := [room(count) for count in rows], list(own.split(splits[rank])))
        assert_equal(parts, expected, what)

    @on_ranks(SIZE)
    def test_coalesced_forms(self, rank: int) -> None:
        dtypes = [torch.float32, torch.float32]
        own = [values(rank, dtype, rows) for dtype, rows in zip(dtypes, [3, 6], strict=True)]
        sums = [combined(torch.add, torch.float32, rows) for rows in (3, 6)]
        every = [[values(peer, rows=rows) for rows in (3, 6)] for peer in range(SIZE)]
        world = dist.group.WORLD
        world.allreduce_coalesced(tensors := [tensor.clone() for tensor in own]).wait()
        assert_equal(tensors, sums)
        world.allgather_coalesced(lists := [[torch.empty_like(tensor) for tensor in own] for _ in every], own).wait()
        assert_equal(lists, every)
        wholes, parts = [torch.empty(9, 5), torch.empty(18, 5)], [torch.empty(1, 5), torch.empty(2, 5)]
        with dist._coalescing_manager():
            for whole, tensor in zip(wholes, own, strict=True):
                dist.all_gather_single(whole, tensor)
        assert_equal(wholes, [torch.cat(column) for column in zip(*every, strict=True)])
        with dist._coalescing_manager():
            for part, tensor in zip(parts, own, strict=True):
                dist.reduce_scatter_single(part, tensor)
        assert_equal(parts, [whole.chunk(SIZE)[rank] for whole in sums])

    @on_ranks(SIZE)
    def test_unusual_tensors(self, rank: int) -> None:
        for own in (rank, 0):  # in place, and overlapping elsewhere
            whole = torch.full((SIZE, 4), float(rank))
            dist.all_gather_single(whole.view(-1), whole[own])
            assert_equal(whole, torch.arange(3.0).repeat(4, 1).t())
            dist.reduce_scatter_single(whole[own], whole.view(-1))
            assert_equal(whole[own], torch.full((4,), 3.0 * rank))
        with torch.inference_mode():
            frozen = strided(values(rank))
        for tensor in (frozen, strided(values(rank)).requires_grad_()):
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            assert_equal(tensor.detach(), combined(torch.add, torch.float32))
        dist.all_reduce(torch.empty(0, 3))
        dist.all_reduce(scalar := torch.tensor(rank))
        self.assertEqual(scalar.item(), 3)
        for sparse_dims in (1, 2):
            dist.all_reduce(sparse := (values(rank) * rank).to_sparse(sparse_dims))
            assert_equal(sparse.to_dense(), values(1) + 2 * values(2))

    @on_ranks(SIZE)
    def test_objects_and_subgroups(self, rank: int) -> None:
        dist.all_gather_object(names := [None] * SIZE, "x" * rank)
        self.assertEqual(names, ["", "x", "xx"])
        dist.broadcast_object_list(objects := [{"rank": rank}], 2)
        self.assertEqual(objects, [{"rank": 2}])
        for members, total in (([0, 2], 4), ([1], 2)):
            group = dist.new_group(members)
            if rank in members:
                dist.all_reduce(tensor := torch.tensor(rank + 1), group=group)
                self.assertEqual(tensor.item(), total)

    @on_ranks(2, joins=False)
    def test_beside_gloo_and_again_on_one_store(self, rank: int, store: dist.Store) -> None:
        for default in ("gloo", "tutti", "tutti", "cpu:tutti"):
            own = dist.PrefixStore(default, store)
            dist.init_process_group(default, store=own, rank=rank, world_size=2)
            for group in (None, dist.new_group(backend="tutti")):
                dist.all_reduce(tensor := torch.tensor(rank + 1), group=group)
                self.assertEqual(tensor.item(), 3)
            dist.destroy_process_group()

    @on_ranks(2)
    def test_calls_keep_their_order_whoever_runs_them(self, rank: int) -> None:
        tensors = [torch.full((1 + index * 50,), rank + index) for index in range(300)]
        works = [dist.all_reduce(tensor, async_op=index % (7 + rank) > 0) for index, tensor in enumerate(tensors)]
        for work in filter(None, reversed(works) if rank else works):
            work.wait()
        assert_equal(tensors, [torch.full((1 + index * 50,), 1 + 2 * index) for index in range(300)])

    @on_ranks(2)
    def test_a_callback_can_wait_for_another_call(self, rank: int) -> None:
        def again(done: torch.futures.Future) -> torch.Tensor:
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

        if rank == 1:
            dist.recv(torch.empty(1), 0)  # so that rank 0's callback runs on a worker
        future = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(again)
        if rank == 0:
            dist.send(torch.ones(1), 1)
        assert_equal(future.wait(), torch.full((2,), 4.0))

    @on_ranks(2)
    def test_a_wait_releases_the_gil(self, rank: int) -> None:
        if rank == 0:
            sender = threading.Timer(0.2, lambda: dist.send(torch.ones(1), 1))
            sender.start()
            dist.barrier()
            sender.join()
        else:
            self.assertEqual(dist.recv(torch.empty(1)), 0)
            dist.barrier()
