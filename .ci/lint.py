#!/usr/bin/env python3
"""Compiles each header alone, and runs clang-tidy over all code.

usage: lint.py [FILE...]  With files, it only lints those.

Most of clang-tidy's time goes to the headers that every file includes, so all files with the same flags are linted as
one. Their text is copied into it, since some checks and warnings look only at the main file.
"""
import bisect
import collections
import concurrent.futures
import functools
import os
import pathlib
import re
import shutil
import subprocess
import sys

sys.path.insert(0, "tests/support")
import batch


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


SCRATCH = pathlib.Path("build-lint")
CUDA = pathlib.Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").parents[1]
SYSTEM = ["build-catch3/include", CUDA / "include", CUDA / "include/cccl", *(flag[2:] for flag in output_of("pkg-config", "--cflags-only-I", "ompi-c"))]
STANDARD = "-std=c++20"
FLAGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror", "-Iinclude", "-Itests", "-Itools", "-DOMPI_SKIP_MPICXX"]
FLAGS += [f"-isystem{folder}" for folder in SYSTEM]
# clang 19 is older than CUDA 13: it wants a header that has gone, and takes __grid_constant__ only on the device.
AS_CUDA = ["-xcuda", "--cuda-host-only", "-nocudalib", f"--cuda-path={CUDA}", "--cuda-gpu-arch=sm_80", f"-idirafter{SCRATCH}/stubs"]
AS_CUDA += ["-Wno-unknown-cuda-version", "-Wno-unknown-attributes"]
UNIT_FLAGS = {
    "nccl": ["-DSUITE_ON_NCCL", "-Itests/support/variants/host-kernel"],
    "mpi": ["-DSUITE_ON_MPI"],
    "cuda": AS_CUDA,
    "standard_mdspan": ["-std=c++23", "-stdlib=libc++"],
    "module": [f"-isystem{folder}" for folder in ("build-torch/include", *pathlib.Path("build-torch/include").glob("python3*"))],
}
ALONE = {"threads_under_tsan", "standard_mdspan", "module"}  # the first defines macros for the headers, and the last needs PyTorch's
# Many headers include these, so they are precompiled. The largest comes first.
COMMON_HEADERS = [f"include/tutti/{name}.hpp" for name in ("backend/nccl/monitored_comm", "backend/nccl/cuda", "comm/submit", "bootstrap/rendezvous", "core/op")]
NOT_LINTED = {"tests/support/catch2_main.cpp"}  # two lines, for the other version of Catch2


def unit_of(path):
    if path.stem in ALONE:
        return path.stem
    if path.suffix == ".cu":
        return "cuda"
    if path.parent.name == "double" and not path.stem.endswith("_test"):
        return "double"
    if path.parent.name == "simulator" and path.stem != "catch2_listener":
        return "simulator"
    if "simula" in str(path):
        return "nccl"
    if "mpi" in re.split(r"[/_.]", str(path)):
        return "mpi"
    return "nccl" if "nccl" in str(path) or re.search(r'#include "(.*/)?(control|scenarios?|nccl/fixtures)\.hpp"', path.read_text()) else "host"


def as_part(number, path):
    """The file's text, line for line, with its entry point made an ordinary function."""
    text = batch.source(path).replace('extern "C" int LLVMFuzzer', "int LLVMFuzzer")
    return re.sub(r"^int main\(", rf'_Pragma("clang diagnostic ignored \\"-Wreturn-type\\"") int main_{number}(', text, flags=re.MULTILINE)


def tidy(name, paths):
    """Returns clang-tidy's complaints, at their places in the original files."""
    flags = ["--", STANDARD, *UNIT_FLAGS.get(name, []), *FLAGS]
    if name in ALONE:
        return complaints("clang-tidy-19", "--quiet", *paths, *flags)

    unit = SCRATCH / f"{name}.cpp"
    unit.with_suffix(".hpp").write_text(f"// NOLINTBEGIN\n{batch.headers(paths)}// NOLINTEND\n")
    text, starts = f'#include "{name}.hpp"\n', []
    for number, (before, path, after) in enumerate(batch.scoped(paths)):
        # At a macro, the check for duplicate includes starts afresh.
        text += f"#define NEXT_FILE\n#undef NEXT_FILE\n#pragma clang diagnostic push\n{before}\n"
        starts.append((text.count("\n"), path))
        text += f"{as_part(number, path)}{after}\n#pragma clang diagnostic pop\n"
    unit.write_text(text)

    def original(place):
        start, path = starts[max(bisect.bisect_left(starts, (int(place[1]),)) - 1, 0)]
        return f"{path}:{int(place[1]) - start}"

    return re.sub(rf"\S*{unit}:(\d+)", original, complaints("clang-tidy-19", "--quiet", unit, *flags))


@functools.cache
def included_first(header):
    """The library's headers that `header` includes before its own code, directly or not."""
    direct = re.findall(r"#include <(tutti/.*)>", pathlib.Path(header).read_text().split("\nnamespace ")[0])
    return frozenset(found for name in direct for found in {f"include/{name}", *included_first(f"include/{name}")})


def precompile(header):
    """The heaviest few standard headers, and `header` unless it is None."""
    source = SCRATCH / f"precompiled_{pathlib.Path(header or 'standard').stem}.hpp"
    names = ["algorithm", "chrono", "memory", "mutex", "string", "thread", "vector", *([header.removeprefix("include/")] if header else [])]
    source.write_text("".join(f"#include <{name}>\n" for name in names))
    subprocess.run(["clang++-19", STANDARD, *FLAGS, "-Wno-undefined-inline", "-fpch-instantiate-templates", "-xc++-header", source, "-o", f"{source}.pch"], check=True)
    return f"{source}.pch"


def compile_alone(header, precompiled):
    # A precompiled header hides no missing include from one that includes it anyway.
    start = next((common for common in COMMON_HEADERS if common in included_first(header)), None)
    language = AS_CUDA if header.endswith(".cuh") else ["-include-pch", precompiled[start], "-xc++"]
    # Only a header at the top must bring the definitions of all that it declares.
    if pathlib.Path(header).parent.name != "tutti":
        language = [*language, "-Wno-undefined-inline"]
    return complaints("clang++-19", STANDARD, *FLAGS, "-fsyntax-only", "-include", header, *language, os.devnull)


def complaints(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    return "" if result.returncode == 0 else result.stdout or result.stderr or f"{command[0]} ended with {result.returncode}"


(SCRATCH / "stubs").mkdir(parents=True, exist_ok=True)
(SCRATCH / "stubs/texture_fetch_functions.h").touch()
units = collections.defaultdict(list)
for path in map(pathlib.Path, sys.argv[1:] or sorted(set(output_of("git", "ls-files", "*.cpp", "*.cu")) - NOT_LINTED)):
    units[unit_of(path)].append(path)

with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    jobs = [pool.submit(tidy, *unit) for unit in sorted(units.items(), key=lambda unit: -len(unit[1]))]
    if not sys.argv[1:]:
        precompiled = {header: precompile(header) for header in [*COMMON_HEADERS, None]}
        jobs += [pool.submit(compile_alone, header, precompiled) for header in output_of("git", "ls-files", "include/*.hpp", "include/*.cuh")]
failures = [job.result() for job in jobs if job.result()]
print(*failures, f"{len(jobs) - len(failures)} passed, {len(failures)} failed", sep="\n")
sys.exit(bool(failures))
