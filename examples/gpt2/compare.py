#!/usr/bin/env python3
"""Times the loading of GPT-2's shards beside safetensors' get_slice. It needs torch and safetensors."""
import pathlib
import statistics
import subprocess
import sys
import time

import safetensors
import torch

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1]))
from driver import BUILD, GPT2, folder_of


def pieces(name, shape, rank, ranks):
    """The axis along which a tensor is cut, and the ranges of it that a rank holds."""
    if "c_attn" in name or "c_fc" in name:
        chunk = shape[-1] // (3 if "c_attn" in name else 1)
        each = chunk // ranks
        return len(shape) - 1, [(start + rank * each, start + (rank + 1) * each) for start in range(0, shape[-1], chunk)]
    if "c_proj.weight" in name or "wte" in name:
        each = -(-shape[0] // ranks)
        return 0, [(rank * each, min((rank + 1) * each, shape[0]))]
    return 0, [(0, shape[0])]


def load_with_get_slice(path, rank, ranks):
    copies = []
    with safetensors.safe_open(path, "pt") as file:
        for name in file.keys():
            if name.endswith((".attn.bias", "masked_bias")):
                continue
            shape = file.get_slice(name).get_shape()
            axis, ranges = pieces(name, shape, rank, ranks)
            shape[axis] = sum(stop - start for start, stop in ranges)
            parts = torch.zeros(shape).split([stop - start for start, stop in ranges], axis)
            copies += [(name, (slice(None),) * axis + (slice(*own),), part) for own, part in zip(ranges, parts)]
    start = time.perf_counter()
    with safetensors.safe_open(path, "pt") as file:
        for name, index, part in copies:
            part.copy_(file.get_slice(name)[index])
    del file
    seconds = time.perf_counter() - start
    return seconds, sum(int(part.numpy().view("uint32").sum(dtype="uint64")) for _, _, part in copies)


def load(folder):
    torch.set_num_threads(1)
    path = folder / "model.safetensors"
    for ranks in (1, 2, 4):
        ours, theirs = [], []
        for _ in range(7):
            words = subprocess.check_output([BUILD / "examples/gpt2/load_shards", path, str(ranks - 1), str(ranks)]).split()
            seconds, checksum = load_with_get_slice(path, ranks - 1, ranks)
            if checksum != int(words[1]):
                sys.exit(f"the shards of the last of {ranks} ranks differ")
            ours.append(1000 * float(words[0]))
            theirs.append(1000 * seconds)
        print(f"the last of {ranks} ranks: tutti {statistics.median(ours):.1f} ms, get_slice {statistics.median(theirs):.1f} ms")


if __name__ == "__main__":
    load(folder_of(sys.argv[1] if sys.argv[1:] else GPT2.default_model))
