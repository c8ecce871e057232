"""Runs a function on forked ranks, which spares each the seconds that importing PyTorch takes."""

import functools
import multiprocessing
import os
import tempfile
import time
import unittest
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

import tutti_torch  # noqa: F401

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["TUTTI_TOKEN"] = os.urandom(16).hex()
torch.set_num_threads(1)  # OpenMP's threads do not survive a fork

Test = Callable[[unittest.TestCase], None]


def on_ranks(size: int, statuses: list[int] | None = None, *, joins: bool = True) -> Callable[..., Test]:
    """Makes a test of `body(self, rank)`. Unless the ranks `joins` a default group, they get a store too."""

    def decorate(body: Callable[..., None]) -> Test:
        def run_rank(test: unittest.TestCase, rank: int, path: str) -> None:
            store = dist.FileStore(path)
            if not joins:
                body(test, rank, store)
                return
            dist.init_process_group("tutti", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=100))
            body(test, rank)
            if dist.is_initialized():
                dist.destroy_process_group()

        @functools.wraps(body)
        def test(self: unittest.TestCase) -> None:
            with tempfile.TemporaryDirectory() as folder:
                fork = multiprocessing.get_context("fork")
                ranks = [fork.Process(target=run_rank, args=(self, rank, f"{folder}/store")) for rank in range(size)]
                for rank in ranks:
                    rank.start()
                deadline = time.monotonic() + 180
                for rank in ranks:
                    rank.join(max(deadline - time.monotonic(), 0))
                ended = [rank.exitcode for rank in ranks]
                for rank in ranks:
                    rank.kill()
                    rank.join()
            self.assertEqual(ended, statuses or [0] * size)

        return test

    return decorate


def assert_equal(actual: object, expected: object, what: object = "") -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: f"{what}: {text}")
