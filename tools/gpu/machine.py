"""What the kit needs from the machine that it runs on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


def count_gpus() -> int:
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    count = sum(line.startswith("GPU") for line in listed.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if visible is None else min(count, len([name for name in visible.split(",") if name]))


def library_path() -> str:
    """The caller's folders, then those of NVIDIA's Python wheels with a library that it uses, then the toolkit's."""
    wheels = (
        str(library.parent)
        for top in sys.path
        for name in ("libnccl.so*", "libcudart.so*", "libcublas.so*")
        for library in sorted(Path(top).glob(f"nvidia/*/lib/{name}"))
    )
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *wheels, str(TOOLKIT / "lib64")]
    return ":".join(dict.fromkeys(filter(None, folders)))


def find_sanitizer() -> str | None:
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=TOOLKIT / "bin")
