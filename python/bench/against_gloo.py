"""Races the back end against Gloo on 2 ranks: all_reduce at several sizes, then tensor-parallel decoding."""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn import functional

import tutti_torch  # noqa: F401

RANKS = 2
BACKENDS = ("gloo", "tutti")
ROUND_SECONDS = 0.1
LAYERS, HIDDEN, HEADS, HEAD_SIZE, FEED_FORWARD, VOCABULARY, TOKENS = 6, 288, 6, 48, 768, 4096, 32


class Decoder:
    """One rank's shard of a Llama-like model with random weights. A token takes two all-reduces in each layer."""

    def __init__(self, rank: int) -> None:
        def weight(rows: int, columns: int) -> torch.Tensor:
            return torch.randn(rows, columns) / columns**0.5

        torch.manual_seed(0)
        self.embedding = torch.randn(VOCABULARY, HIDDEN)
        torch.manual_seed(1 + rank)
        attention, inner = HEADS * HEAD_SIZE // RANKS, FEED_FORWARD // RANKS
        shapes = [(3 * attention, HIDDEN), (HIDDEN, attention), (2 * inner, HIDDEN), (HIDDEN, inner)]
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.head = weight(VOCABULARY // RANKS, HIDDEN)
        self.cache = torch.zeros(LAYERS, 2, HEADS // RANKS, TOKENS, HEAD_SIZE)

    def step(self, token: int, position: int, group: dist.ProcessGroup) -> int:
        def summed(partial: torch.Tensor) -> torch.Tensor:
            dist.all_reduce(partial, group=group)
            return partial

        x = self.embedding[token]
        for (qkv, out, up, down), cache in zip(self.layers, self.cache, strict=True):
            projected = (qkv @ functional.rms_norm(x, [HIDDEN])).view(3, -1, HEAD_SIZE)
            cache[:, :, position] = projected[1:]
            keys, values = cache[:, :, : position + 1]
            attended = functional.scaled_dot_product_attention(projected[0, :, None], keys, values)
            x = x + summed(out @ attended.flatten())
            gate, value = (up @ functional.rms_norm(x, [HIDDEN])).chunk(2)
            x = x + summed(down @ (functional.silu(gate) * value))
        logits = torch.empty(VOCABULARY)
        dist.all_gather_single(logits, self.head @ functional.rms_norm(x, [HIDDEN]), group)
        return int(logits.argmax())

    def generate(self, group: dist.ProcessGroup) -> list[int]:
        tokens = [1]
        for position in range(TOKENS):
            tokens.append(self.step(tokens[-1], position, group))
        return tokens


def seconds_per_call(call: Callable[[], object], repeats: int) -> float:
    """The slower rank's mean, after one call that aligns the ranks."""
    call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def race(name: str, calls: list[Callable[[], object]], rounds: int, steps: int = 1) -> None:
    """The back ends take turns in each round, and each gets its median."""
    repeats = [max(1, int(ROUND_SECONDS / seconds_per_call(call, 3))) for call in calls]
    times = [[seconds_per_call(*case) for case in zip(calls, repeats, strict=True)] for _ in range(rounds)]
    gloo, tutti = (statistics.median(column) * 1e6 / steps for column in zip(*times, strict=True))
    if dist.get_rank() == 0:
        print(f"{name:24} {gloo:12.1f} {tutti:12.1f} {gloo / tutti:8.1f}", flush=True)


def run_rank(rank: int, path: str, sizes: list[int], rounds: int) -> None:
    dist.init_process_group("tutti", store=dist.FileStore(path, RANKS), rank=rank, world_size=RANKS)
    groups = [dist.new_group(backend=backend) for backend in BACKENDS]
    for size in sizes:
        tensor = torch.zeros(size // 4)
        race(f"all_reduce {size} B", [functools.partial(dist.all_reduce, tensor, group=g) for g in groups], rounds)
    decoder = Decoder(rank)
    if decoder.generate(groups[0]) != decoder.generate(groups[1]):
        sys.exit("The back ends decode different tokens.")
    race("decoding one token", [functools.partial(decoder.generate, group) for group in groups], rounds, TOKENS)
    dist.destroy_process_group()


def parse_sizes(text: str) -> list[int]:
    units = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
    return [int(size[:-1]) * units[size[-1]] if size[-1:] in units else int(size) for size in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=parse_sizes, default="8,16K,256K,4M,64M", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=15, help="how many to take the median of (default: 15)")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    print(f"{'case':24} {'Gloo us':>12} {'tutti us':>12} {'ratio':>8}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"{folder}/store", options.sizes, options.rounds)
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, *arguments)) for rank in range(RANKS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
