#!/usr/bin/env python3
"""Checks which folder includes which, and that the code in the docs is compiled somewhere."""
import pathlib
import re
import sys

LAYERS = ["core", "sharding", "launch", "comm", "memory", "collectives", "parallel", "checkpoint"]
headers = pathlib.Path("include/tutti")
problems = []


def may_include(header, included):
    folder, target = header.parts[0], included.parts[0]
    if len(header.parts) == 1:
        if included.parts[:2] == ("backend", "peer"):
            return header.name == "nccl.cuh"
        return header.stem != "nccl" or included.parts[:2] != ("backend", "host")
    # The fast path is built on a communicator of the Nccl back end.
    if header.parts[:2] == ("backend", "peer") and (target == "comm" or included.parts[:2] == ("backend", "nccl")):
        return True
    # The two back ends for host memory share their arithmetic, copies and worker.
    if included.parts[:2] == ("backend", "cpu") and header.parts[:2] in (("backend", "host"), ("backend", "mpi")):
        return True
    if folder == "backend":
        return target in ("core", "launch") or included.parent == header.parent or str(included) == "comm/backend.hpp"
    return target in LAYERS[: LAYERS.index(folder) + 1] and (folder, target) != ("launch", "sharding")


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
