"""Runs a command, and leaves none of its processes behind, whatever session they have moved to.

usage: supervise.py COMMAND...

It returns the command's status. SIGTERM, or the end of its parent, kills the command.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
KILL_SECONDS = 5  # a process inside the GPU's driver may never end
SIGNALS = {signal.SIGCHLD, signal.SIGTERM}


def children() -> list[int]:
    found = []
    me = os.getpid()
    # Path.glob would raise ProcessLookupError for any process that ends meanwhile.
    for process in Path("/proc").iterdir():
        with contextlib.suppress(OSError, IndexError):
            if process.name.isdigit() and int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == me:
                found.append(int(process.name))
    return found


def reap() -> dict[int, int]:
    """The children that have ended, each with its status as a shell gives it."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = 128 + os.WTERMSIG(child[1]) if os.WIFSIGNALED(child[1]) else os.WEXITSTATUS(child[1])
    return ended


def kill_descendants() -> None:
    """Each killed child's own children become this process's, and are killed next."""
    deadline = time.monotonic() + KILL_SECONDS
    while (left := children()) and time.monotonic() < deadline:
        for child in left:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.01)
        reap()
    if left:
        print(f"Processes {left} did not end on SIGKILL.", file=sys.stderr)


def main(command: list[str]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    libc.prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
    try:
        first = os.posix_spawnp(command[0], command, os.environ, setsigmask=[], setsigdef=[signal.SIGPIPE])
    except OSError as error:
        print(error, file=sys.stderr)
        return 127
    status = None
    while status is None:
        status = reap().get(first) if signal.sigwait(SIGNALS) == signal.SIGCHLD else 128 + signal.SIGTERM
    kill_descendants()
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
