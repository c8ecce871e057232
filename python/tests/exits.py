"""Ends the interpreter of two ranks in each untidy way, and prints their statuses as JSON."""

import json
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import ranks  # noqa: F401


def without_destroying(_rank: int) -> None:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: time.sleep(0.2))


def with_calls_that_never_match(rank: int) -> None:
    groups = [dist.new_group(), dist.new_group()]
    dist.irecv(torch.ones(1), tag=1)
    dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True).get_future().then(lambda _: None)


def with_daemon_threads_in_calls(rank: int) -> None:
    side = dist.new_group()
    threading.excepthook = lambda _: None  # rank 0's exit fails rank 1's call
    threading.Thread(target=dist.recv, args=(torch.ones(1), 1 - rank), daemon=True).start()
    if rank == 0:
        threading.Thread(target=dist.barrier, daemon=True).start()
        time.sleep(0.2)
    else:
        try:
            dist.recv(torch.ones(1), 0, side)
        except dist.DistBackendError:
            return
        sys.exit("received what was never sent")


def after_a_forked_child(_rank: int) -> None:
    dist.barrier(async_op=True).get_future().wait()
    warnings.filterwarnings("ignore", ".*multi-threaded")
    if (child := os.fork()) == 0:
        try:
            dist.barrier(async_op=True)
        except RuntimeError as error:
            sys.exit(0 if "forked child" in str(error) else 1)
        sys.exit(1)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


def start(scenario: Callable[[int], None], rank: int, path: str) -> int:
    if child := os.fork():
        return child
    signal.alarm(120)
    dist.init_process_group("tutti", store=dist.FileStore(path), rank=rank, world_size=2)
    scenario(rank)
    sys.exit(0)


def main() -> None:
    statuses = {}
    for scenario in (
        without_destroying,
        with_calls_that_never_match,
        with_daemon_threads_in_calls,
        after_a_forked_child,
    ):
        descriptor, path = tempfile.mkstemp()  # a context manager would also run in the children
        os.close(descriptor)
        children = [start(scenario, rank, path) for rank in range(2)]
        statuses[scenario.__name__] = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        Path(path).unlink(missing_ok=True)
    print(json.dumps(statuses))


main()
