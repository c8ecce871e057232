"""What goes wrong raises an exception that says why."""

import json
import os
import signal
import subprocess
import sys
import threading
import unittest
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from ranks import on_ranks

SHORT = timedelta(seconds=0.3)


def group_with_short_timeout(ranks: list[int] | None = None) -> dist.ProcessGroup:
    """Its creation has the long one."""
    group = dist.new_group(ranks)
    if ranks is None or dist.get_rank() in ranks:
        group.set_timeout(SHORT)
    return group


class Errors(unittest.TestCase):
    def fails(self, *parts: str) -> AbstractContextManager:
        return self.assertRaisesRegex(dist.DistBackendError, "(?s)" + ".*".join(parts))

    @on_ranks(2)
    def test_mismatches(self, rank: int) -> None:
        groups = [dist.new_group() for _ in range(4)]
        with self.fails("rank 0: all_reduce.*3 float32", "rank 1: all_reduce.*4 float32"):
            dist.all_reduce(torch.ones(3 + rank), group=groups[0])
        with self.assertRaisesRegex(RuntimeError, "(?s)rank 0: barrier.*rank 1: all_reduce"):
            work = dist.all_reduce(torch.ones(1), group=groups[1], async_op=True) if rank else groups[1].barrier()
            work.get_future().wait()
        with self.fails("rank 0: all_reduce BAND", "rank 1: all_reduce BOR"):
            dist.all_reduce(torch.tensor(1), dist.ReduceOp.BOR if rank else dist.ReduceOp.BAND, groups[2])
        with self.fails("rank 1: send of 4 float32 with tag 5", "rank 0: recv of 3 float32 with tag 5"):
            dist.send(torch.ones(4), 0, groups[3], 5) if rank else dist.recv(torch.ones(3), 1, groups[3], 5)
            dist.barrier(groups[3])

    @on_ranks(3)
    def test_late_ranks(self, rank: int) -> None:
        pair, other = group_with_short_timeout([1, 2]), group_with_short_timeout()
        patient = dist.new_group()
        if rank == 2:
            dist.send(torch.ones(2), 1, other, tag=4)
        dist.barrier()
        if rank == 1:
            with self.fails("rank 1 of", "did not arrive within 300 ms", "all_reduce", "global ranks are 1 2"):
                dist.all_reduce(torch.ones(1), group=pair)
            with self.fails("300 ms", "recv of 2 float32 with tag 3 from rank 2", "rank 2 has sent .* tag 4"):
                dist.recv(torch.ones(2), 2, other, tag=3)
            with self.fails("ranks 0, ?2 of", "did not arrive within 300 ms", "barrier"):
                dist.barrier(patient, timeout=SHORT)
        dist.barrier()

    @on_ranks(2)
    def test_a_wait_that_times_out_leaves_the_call_running(self, rank: int) -> None:
        side, total, received = dist.new_group(), torch.ones(1), torch.zeros(1)
        if rank == 0:
            works = [dist.all_reduce(total, async_op=True), dist.irecv(received, 1)]
            for work in works:
                with self.fails("has not finished within 300 ms"):
                    work.wait(SHORT)
        dist.barrier(side)
        if rank == 1:
            works = [dist.all_reduce(total, async_op=True), dist.isend(received.fill_(5), 0)]
        for work in works:
            work.wait()
        self.assertEqual((total.item(), received.item()), (2, 5))

    @on_ranks(2, [0, -signal.SIGKILL])
    def test_a_dead_rank(self, rank: int) -> None:
        side = dist.new_group()
        dist.barrier()
        if rank == 1:
            dist.recv(torch.ones(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.send(torch.ones(1), 1)
        with self.fails("rank 1 of .* died", "last called", "barrier"):
            dist.all_reduce(torch.ones(1))
        with self.fails("rank 1 of .* died", "recv of 1 float32"):
            dist.recv(torch.ones(1), group=side)

    @on_ranks(2)
    def test_a_rank_that_has_left(self, rank: int) -> None:
        if rank == 1:
            return
        with self.fails("rank 1 left", "recv of 1 float32"):
            dist.recv(torch.ones(1), 1)
        with self.fails("every other rank left"):
            dist.recv(torch.ones(1))
        with self.fails("rank 1 left", "send of 1 float32"):
            dist.send(torch.ones(1), 1)
        with self.fails("rank 1 of .* left before", "barrier"):
            dist.barrier()

    @on_ranks(2)
    def test_ctrl_c_ends_a_wait_and_tells_the_peers(self, rank: int) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def wait_for_future(group: dist.ProcessGroup) -> None:
            with suppress(RuntimeError):  # the KeyboardInterrupt follows it
                group.barrier().get_future().wait()

        waits = [
            wait_for_future,
            lambda group: dist.all_reduce(torch.ones(1), group=group),
            lambda group: dist.all_reduce(torch.ones(1 << 20), group=group, async_op=True).wait(timedelta(seconds=90)),
            lambda group: (group.barrier(), dist.barrier(group)),
            lambda group: dist.recv(torch.ones(1), group=group),
        ]
        for wait in waits:
            group = dist.new_group()
            if rank == 0:
                with self.assertRaises(KeyboardInterrupt):
                    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                    wait(group)
            dist.barrier()
            with self.fails("rank 0 of .* aborted", "Ctrl-C"):
                dist.barrier(group)

    @on_ranks(2)
    def test_a_handler_that_does_not_raise_leaves_the_call_running(self, rank: int) -> None:
        handled, side = threading.Event(), dist.new_group()
        signal.signal(signal.SIGINT, lambda *_: handled.set())
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            threading.Thread(target=lambda: handled.wait() and dist.barrier(side)).start()
        else:
            dist.barrier(side)
        dist.all_reduce(total := torch.ones(1))
        self.assertEqual(total.item(), 2)

    @on_ranks(2)
    def test_a_signal_handler_may_destroy_the_group(self, rank: int) -> None:
        def handle(*_: object) -> None:
            with self.assertRaisesRegex(RuntimeError, "signal handler"):
                dist.barrier()
            dist.destroy_process_group()

        if rank == 0:
            signal.signal(signal.SIGALRM, handle)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
        with self.fails("left the process group"):
            dist.recv(torch.ones(1), 0) if rank else dist.barrier()

    @on_ranks(2)
    def test_bad_arguments_leave_the_group_usable(self, rank: int) -> None:
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        self.assertIn(torch.device("cuda"), dist.group.WORLD._device_types)
        ones = torch.ones(4)
        for message, call in {
            'on meta, .* use the back end "nccl"': lambda: backend.allreduce([ones.to("meta")]),
            "non-integral": lambda: dist.all_reduce(ones, dist.ReduceOp.BXOR),
            "bool has no average": lambda: dist.all_reduce(ones.bool(), dist.ReduceOp.AVG),
            "must have 8 elements": lambda: dist.all_gather_single(torch.ones(7), ones),
            "3 tensors for 2 ranks": lambda: dist.all_gather([ones] * 3, ones),
            "no rank 2 among 2": lambda: backend.broadcast(ones, 2),
            "do not divide 4 rows": lambda: dist.all_to_all_single(ones, ones, [1, 2], [2, 2]),
            "must be dense": lambda: backend.broadcast(ones.to_sparse(), 0),
            "cannot send to itself": lambda: backend.send([ones], rank, 0),
        }.items():
            with self.assertRaisesRegex(RuntimeError, message):
                call()
        dist.all_reduce(ones)
        self.assertEqual(ones.tolist(), [2] * 4)

    @on_ranks(2, joins=False)
    def test_a_group_that_spans_machines(self, rank: int, store: dist.Store) -> None:
        with mock.patch("tutti_torch._machines._machine", lambda: str(rank)), self.fails("spans machines", '"gloo"'):
            dist.init_process_group("tutti", store=store, rank=rank, world_size=2)

    @on_ranks(1, joins=False)
    def test_ranks_that_do_not_join(self, rank: int, store: dist.Store) -> None:
        with self.fails("ranks 1, 2 of 3 did not join"):
            dist.init_process_group("tutti", store=store, rank=rank, world_size=3, timeout=SHORT)

    def test_no_exit_hangs_or_aborts(self) -> None:
        script = Path(__file__).with_name("exits.py")
        ended = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, timeout=180, check=True)
        statuses = json.loads(ended.stdout)
        self.assertGreater(len(statuses), 0)
        self.assertEqual(statuses, {name: [0, 0] for name in statuses})
