"""Refuses a process group whose ranks cannot share memory."""

import socket
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist


def _machine() -> str:
    """Differs between kernels, and between the network namespaces of one."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/net').stat().st_ino}"
    except OSError:
        return "unknown"


def expect_one_machine(store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    """Waits for all ranks. Each raises the same error, unless they are on one machine."""
    keys = [f"tutti.machine.{member}" for member in range(size)]
    store.set(keys[rank], f"{_machine()} {socket.gethostname()}")
    deadline = time.monotonic() + timeout.total_seconds()
    pause = 0.0002
    while not store.check(keys):
        if time.monotonic() > deadline and (late := [str(r) for r, key in enumerate(keys) if not store.check([key])]):
            raise dist.DistBackendError(
                f"rank{'s' * (len(late) > 1)} {', '.join(late)} of {size} did not join the process group within its "
                f"timeout of {timeout.total_seconds():g} s"
            )
        time.sleep(pause)
        pause = min(1.5 * pause, 0.05)

    places = [store.get(key).decode().split(" ", 1) for key in keys]
    known = [(member, machine, host) for member, (machine, host) in enumerate(places) if machine != "unknown"]
    for member, machine, host in known:
        if machine != known[0][1]:
            raise dist.DistBackendError(
                f"this process group spans machines or network namespaces: rank {known[0][0]} is on {known[0][2]}, "
                f"and rank {member} on {host}. tutti shares memory on one machine, so use the back end "
                '"gloo" for this group, and new_group(ranks, backend="tutti") for the ranks of each machine'
            )
