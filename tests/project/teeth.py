#!/usr/bin/env python3
"""Removes each stream wait of the Nccl back end in turn, and checks that the suite on the double notices.

usage: teeth.py TESTS, where TESTS was built with support/variants/drop_wait.hpp
"""
import os
import pathlib
import subprocess
import sys


def passes(**environment):
    return subprocess.run([sys.argv[1], "[stream-order]"], env={**os.environ, **environment}, capture_output=True).returncode == 0


waits = [
    f"{header.name}:{number}"
    for header in pathlib.Path("include/tutti/backend/nccl").glob("*.hpp")
    for number, line in enumerate(header.read_text().splitlines(), 1)
    if "cudaStreamWaitEvent(" in line
]
assert waits, "found no stream wait"
assert passes(), "the tests fail with every wait in place"
unnoticed = [wait for wait in waits if passes(DROP_WAIT=wait)]
assert not unnoticed, f"no test needs the wait at {unnoticed}"
print("each of these waits is needed:", *waits)
