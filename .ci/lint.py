#!/usr/bin/env python3
"""Compiles each header alone, and runs clang-tidy over all code.

Most of clang-tidy's time goes to the headers that every file includes, so a folder's files are linted as one.
"""
import collections
import concurrent.futures
import os
import pathlib
import shutil
import subprocess
import sys


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


CUDA = pathlib.Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").parents[1]
SYSTEM = ["build-catch3/include", CUDA / "include", CUDA / "include/cccl", *(flag[2:] for flag in output_of("pkg-config", "--cflags-only-I", "ompi-c"))]
FLAGS = ["-std=c++20", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror", "-Itests/support/variants/host-kernel", "-Iinclude", "-Itests", "-DOMPI_SKIP_MPICXX"]
FLAGS += [f"-isystem{folder}" for folder in SYSTEM]
NOT_LINTED = {"tests/support/catch2_main.cpp"}  # two lines, for the other version of Catch2


def units():
    """Lists of files that can be one translation unit, and whether it is for Nccl."""
    batches = collections.defaultdict(list)
    for name in set(output_of("git", "ls-files", "*.cpp")) - NOT_LINTED:
        path = pathlib.Path(name)
        text = path.read_text()
        if '_test.cpp"' in text:
            continue  # it only includes others
        alone = "main(" in text or "LLVMFuzzerTestOneInput" in text
        on_nccl = "nccl" in name or "double/control.hpp" in text
        batches[path if alone or name.endswith("double/nccl_test.cpp") else path.parent, on_nccl and path.parent.name != "double"].append(path)
    return [(sorted(paths), on_nccl) for (_, on_nccl), paths in batches.items()]


def tidy(number, paths, on_nccl):
    unit = pathlib.Path(f"build-asan/lint-{number}.cpp")
    unit.write_text("".join(f'#include "../{path}"  // NOLINT(bugprone-suspicious-include)\n' for path in paths))
    return ["clang-tidy-19", "--quiet", paths[0] if len(paths) == 1 else unit, "--", *FLAGS, *(["-DSUITE_ON_NCCL"] * on_nccl)]


def precompile_standard_headers():
    """The heaviest few, which would otherwise take most of the time of compiling each header alone."""
    source = pathlib.Path("build-asan/standard.hpp")
    source.write_text("".join(f"#include <{name}>\n" for name in ("algorithm", "chrono", "memory", "mutex", "string", "thread", "vector")))
    subprocess.run(["clang++-19", *FLAGS, "-fpch-instantiate-templates", "-xc++-header", source, "-o", f"{source}.pch"], check=True)
    return f"{source}.pch"


def passes(command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


commands = [tidy(number, *unit) for number, unit in enumerate(sorted(units(), key=lambda unit: -len(unit[0])))]
headers = output_of("git", "ls-files", "include/*.hpp")
precompiled = precompile_standard_headers()
commands += [["clang++-19", *FLAGS, "-fsyntax-only", "-include-pch", precompiled, "-include", header, "-xc++", os.devnull] for header in headers]
with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    results = list(pool.map(passes, commands))
print(f"{results.count(True)} passed, {results.count(False)} failed")
sys.exit(not all(results))
