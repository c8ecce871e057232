#!/usr/bin/env python3
"""Checks where tools/package/find-nccl.sh finds NCCL, in folders of the layouts that NCCL comes in.

usage: find_nccl.py COMPILER
"""
import os
import pathlib
import platform
import subprocess
import sys
import tempfile

SCRIPT = pathlib.Path("tools/package/find-nccl.sh").resolve()
temporary = tempfile.TemporaryDirectory(prefix="find nccl ")
top = pathlib.Path(temporary.name)
forward = top / "forward"


def install(root, library):
    """Returns the header and the library."""
    paths = (top / root / "include/nccl.h", top / root / library)
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths


# From the strongest to the weakest.
places = {
    "option": install("option", "lib64/libnccl.so"),
    "NCCL_ROOT": install("NCCL_ROOT/nvidia/nccl", "lib/libnccl.so.2"),
    "NCCL_HOME": install("NCCL_HOME", "lib/libnccl.a"),
    "chosen_toolkit": install(f"chosen_toolkit/targets/{platform.machine()}-linux", "lib/libnccl.so"),
    "VIRTUAL_ENV": install("VIRTUAL_ENV/lib/python3.12/site-packages/nvidia/nccl", "lib/libnccl.so.2"),
    "CONDA_PREFIX": install("CONDA_PREFIX", "lib/libnccl.so"),
    "toolkit": install("toolkit", "lib64/libnccl.so"),
    "system": install("system/usr", f"lib/{platform.machine()}-linux-gnu/libnccl.so"),
    "PYTHONPATH": install("PYTHONPATH/nvidia/nccl", "lib/libnccl.so.2"),
}
(top / "bin").mkdir()
(top / "bin/python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')  # blind to this machine's wheels
(top / "bin/python3").chmod(0o755)


def search(*present):
    folder = {name: str(top / name) if name in present else "" for name in places}
    variables = {name: path for name, path in folder.items() if name.isupper()}
    compiler = [*sys.argv[1:], f"--sysroot={folder['system'] or top}"]
    command = ["sh", SCRIPT, forward, "the option", folder["option"], folder["chosen_toolkit"], folder["toolkit"], *compiler]
    return subprocess.run(command, env={"PATH": f"{top}/bin:{os.environ['PATH']}", **variables}, capture_output=True, text=True)


def check_finds(name, result):
    header, library = places[name]
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{library}\n", ""), (name, result)
    assert f'#include "{header}"' in (forward / "nccl.h").read_text(), name


def check_fails(result, status, *parts):
    assert result.returncode == status and not result.stdout and all(part in result.stderr for part in parts), result


names = list(places)
for index, name in enumerate(names):
    check_finds(name, search(*names[index:]))

# A header of an earlier choice goes, and the same choice touches nothing.
(top / "option/include/nccl_device.h").touch()
search("option")
assert (forward / "nccl_device.h").exists()
search("toolkit")
assert not (forward / "nccl_device.h").exists()
os.utime(forward / "nccl.h", (1, 1))
search("toolkit")
assert (forward / "nccl.h").stat().st_mtime == 1

check_fails(search(), 1, "NCCL was not found", "finds no nccl.h", "no package nvidia.nccl", "with the option")

# Half an NCCL is passed over, unless the option asks for it.
places["CONDA_PREFIX"][1].unlink()
places["toolkit"][0].unlink()
check_finds("system", search("CONDA_PREFIX", "toolkit", "system"))
check_fails(search("CONDA_PREFIX", "toolkit"), 1, f"{top}/CONDA_PREFIX has nccl.h, but no libnccl", f"{top}/toolkit has no include/nccl.h")
places["option"][1].unlink()
check_fails(search(*names), 2, f"the option: {top}/option has nccl.h, but no libnccl")
places["NCCL_ROOT"][0].unlink()
stale = f"NCCL_ROOT: {top}/NCCL_ROOT has no include/nccl.h"
check_fails(search("NCCL_ROOT"), 1, stale)
for name in ("NCCL_HOME", "system"):
    result = search("NCCL_ROOT", name)
    assert (result.returncode, result.stdout) == (0, f"{places[name][1]}\n") and stale in result.stderr, result

# So is one that is too old, such as the wheel that an old PyTorch brings.
for code in (2804, 21705):
    places["VIRTUAL_ENV"][0].write_text(f"#define NCCL_VERSION_CODE {code}\n")
    check_finds("system", search("VIRTUAL_ENV", "system"))
check_fails(search("VIRTUAL_ENV"), 1, f"{top}/VIRTUAL_ENV has an NCCL older than 2.18")
places["VIRTUAL_ENV"][0].write_text("#define NCCL_VERSION_CODE 21800\n")
check_finds("VIRTUAL_ENV", search("VIRTUAL_ENV", "system"))
temporary.cleanup()
