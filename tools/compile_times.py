#!/usr/bin/env python3
"""Prints the CPU seconds that `$CXX -O2 -c` takes for two examples, header-only and with separate compilation."""

import argparse
import os
import resource
import shlex
import subprocess
import sys
from pathlib import Path

TOP = Path(__file__).resolve().parents[1]
SEPARATE = ["-DTUTTI_SEPARATE_COMPILATION"]
CASES = [
    ("examples/hello.cpp", []),
    ("examples/hello.cpp", SEPARATE),
    ("examples/checkpoint.cpp", []),
    ("examples/checkpoint.cpp", SEPARATE),
    ("src/host.cpp", SEPARATE),
]


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds_to_compile(source: str, flags: list[str]) -> float:
    compiler = shlex.split(os.environ.get("CXX", "g++"))
    start = children_seconds()
    command = [*compiler, "-std=c++20", "-O2", "-Iinclude", *flags, "-c", source, "-o", os.devnull]
    if status := subprocess.call(command, cwd=TOP):
        sys.exit(status)
    return children_seconds() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench compile", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="take the least of this many (default: %(default)s)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    for source, flags in CASES:
        seconds = min(seconds_to_compile(source, flags) for _ in range(rounds))
        print(f"{source:25} {'separate' if flags else 'header-only':12} {seconds:5.1f} s", flush=True)


if __name__ == "__main__":
    main()
