#!/usr/bin/env python3
"""Fetches a language model, and turns text into tokens and back for a program that driver.hpp runs.

usage: driver.py FAMILY PROMPT [OPTION...]
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILD = Path(__file__).resolve().parents[1] / "build"


@dataclass(frozen=True)
class Family:
    """The models that one program runs."""

    name: str  # of the program, and of the command
    title: str
    default_model: str
    # Keys of config.json, each with its default.
    heads: tuple[str, int]
    positions: tuple[str, int]
    first_token: tuple[str, int]

    @property
    def program(self) -> Path:
        return BUILD / "examples" / self.name / self.name

    def config_in(self, folder: Path) -> Any:
        """Exits unless the program computes this model."""
        config = json.loads((folder / "config.json").read_bytes())
        if subprocess.call([self.program, folder]) != 0:
            sys.exit(1)
        return config

    def run(self, folder: Path, tokens: list[int], count: int, ranks: int, threads: int = 1) -> Iterator[str]:
        """Yields a line for each new token, and then one with the speed."""
        command = [BUILD / "tools/tutti-run", "--no-label", "-n", ranks, self.program, folder, count, *tokens]
        # Decoding is bound by memory, and a shard under 2 MiB would otherwise get no huge pages.
        huge_pages = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432"
        environment = {"GLIBC_TUNABLES": huge_pages, **os.environ, "OPENBLAS_NUM_THREADS": str(threads)}
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as job:
            yield from map(str.strip, job.stdout or [])
        if job.returncode != 0:
            sys.exit(1)


GPT2 = Family(
    name="gpt2",
    title="GPT-2",
    default_model="distilbert/distilgpt2",
    heads=("n_head", 12),
    positions=("n_positions", 1024),
    first_token=("bos_token_id", 50256),
)
LLAMA = Family(
    name="llama",
    title="Llama",
    default_model="HuggingFaceTB/SmolLM2-135M-Instruct",
    heads=("num_attention_heads", 32),
    positions=("max_position_embeddings", 2048),
    first_token=("bos_token_id", 1),
)
FAMILIES = {family.name: family for family in (GPT2, LLAMA)}


def folder_of(model: str, weights: bool = True) -> Path:
    if Path(model).is_dir():
        return Path(model)
    import huggingface_hub as hub  # type: ignore[import-not-found]

    if not weights:
        return Path(hub.hf_hub_download(model, "config.json")).parent
    files = ["config.json", "generation_config.json", "tokenizer.json", "model*.safetensors*"]
    return Path(hub.snapshot_download(model, allow_patterns=files))


def tokenizer_in(folder: Path) -> Any:
    import tokenizers  # type: ignore[import-not-found]

    if (folder / "vocab.json").exists() and not (folder / "tokenizer.json").exists():
        return tokenizers.ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
    return tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))


def stream(tokenizer: Any, prompt: list[int], lines: Iterator[str]) -> None:
    tokens, shown = list(prompt), 0
    for line in lines:
        if not line.isdigit():
            print(tokenizer.decode(tokens)[shown:], flush=True)
            print(f"\n{line}", file=sys.stderr)
            continue
        tokens.append(int(line))
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # a token may end within a character
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))  # such a token can hide the characters before it too


def main(family: Family, arguments: list[str]) -> None:
    description = f"Continues a prompt with {family.title}, tensor-parallel on this machine's cores."
    parser = argparse.ArgumentParser(prog=f"./run {family.name}", description=description)
    parser.add_argument("prompt")
    parser.add_argument("-n", "--ranks", type=int, help="one for each core, up to 4")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to generate (%(default)s)")
    parser.add_argument(
        "--model", default=family.default_model, help="a folder, or a name on Hugging Face (%(default)s)"
    )
    options = parser.parse_args(arguments)

    try:
        config = family.config_in(folder_of(options.model, weights=False))
        folder = folder_of(options.model)
        tokenizer = tokenizer_in(folder)
    except Exception as error:
        sys.exit(f"{options.model} is neither a model's folder nor a model that can be fetched: {error}")
    heads, positions = config.get(*family.heads), config.get(*family.positions)
    ranks = min(len(os.sched_getaffinity(0)), 4, heads) if options.ranks is None else options.ranks
    text = os.fsencode(options.prompt).decode(errors="replace")
    prompt = tokenizer.encode(text).ids or [config.get(*family.first_token)]
    if not 1 <= ranks <= heads:
        parser.error(f"--ranks must be from 1 to {heads}, the number of attention heads")
    if not 1 <= options.tokens <= positions - len(prompt):
        parser.error(
            f"--tokens must be positive, and fit beside the prompt's {len(prompt)} in the model's {positions} positions"
        )
    stream(tokenizer, prompt, family.run(folder, prompt, options.tokens, ranks))


if __name__ == "__main__":
    try:
        main(FAMILIES[sys.argv[1]], sys.argv[2:])
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit(1)
