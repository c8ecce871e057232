#!/usr/bin/env python3
"""Checks which folder includes which, and that the code in the docs is compiled somewhere."""
import pathlib
import re
import sys

LAYERS = ["core", "os", "sharding", "bootstrap", "comm", "memory", "collectives", "objects", "parallel", "parameters", "layers", "training", "checkpoint"]
# A back end runs validated Ops. It knows nothing of shapes, sharding or parameters.
FOR_BACK_ENDS = ("core/", "os/", "bootstrap/", "comm/backend.hpp", "comm/holds.hpp", "comm/trace.hpp")
BACK_ENDS = {
    "backend/cpu/": (),
    "backend/shm/": ("backend/cpu/",),
    "backend/mpi/": ("backend/cpu/", "backend/shm/"),
    "backend/nccl/watchdog/": (),
    "backend/nccl/kernels/": ("backend/nccl/",),
    "backend/nccl/fast_path/": ("backend/nccl/", "comm/"),  # it is built on a communicator
    "backend/nccl/": ("backend/nccl/watchdog/",),
}
headers = pathlib.Path("include/tutti")
problems = []


def folder_of(header):
    return f"{header.parent}/"


def may_include(header, included):
    if folder_of(included) == "backend/nccl/fast_path/":
        return header.parent == included.parent or header.name == "nccl.cuh"
    if len(header.parts) == 1:
        return header.stem != "nccl" or folder_of(included) not in ("backend/cpu/", "backend/shm/")
    if header.parts[0] == "backend":
        return header.parent == included.parent or str(included).startswith(FOR_BACK_ENDS + BACK_ENDS[folder_of(header)])
    return included.parts[0] in LAYERS[: LAYERS.index(header.parts[0]) + 1]


for header in [*headers.rglob("*.hpp"), *headers.rglob("*.cuh")]:
    for included in re.findall(r"#include <tutti/(.*)>", header.read_text()):
        needs_nvcc = included.endswith(".cuh") and header.suffix != ".cuh"
        if needs_nvcc or not may_include(header.relative_to(headers), pathlib.Path(included)):
            problems.append(f"{header} may not include {included}")


def without_indentation(text):
    return "\n".join(line.strip() for line in text.strip().splitlines())


sources = [path for top in ("examples", "tests") for name in ("*.[ch]pp", "*.cu") for path in pathlib.Path(top).rglob(name)]
compiled = [without_indentation(path.read_text()) for path in sources]
for page in [pathlib.Path("README.md"), *pathlib.Path("docs").glob("*.md")]:
    text = page.read_text()
    for block in re.findall(r"```cpp\n(.*?)```", text, re.DOTALL):
        if not any(without_indentation(block) in source for source in compiled):
            problems.append(f"{page} shows code that no example or test has:\n{block}")
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
        if not (page.parent / link).exists():
            problems.append(f"{page} links to {link}, which does not exist")

sys.exit("\n".join(problems) or 0)
