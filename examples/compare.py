#!/usr/bin/env python3
"""Checks a model's greedy tokens against those of transformers in float32, and times it on 1, 2 and 4 ranks."""

import argparse
import re
import statistics
import sys

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

from driver import FAMILIES, folder_of, tokenizer_in

PROMPTS = ["The capital of France is", "def main():\n", "Grüße aus 東京 🙂", "A", "One, two, three, four. " * 40]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("family", choices=FAMILIES)
parser.add_argument("--model")
options = parser.parse_args()
family = FAMILIES[options.family]
folder = folder_of(options.model or family.default_model)
encode = tokenizer_in(folder).encode

model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
for prompt in PROMPTS:
    ids = encode(prompt).ids
    expected = model.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)[0, len(ids) :].tolist()
    for ranks in range(1, 6):
        if (found := [int(line) for line in family.run(folder, ids, 40, ranks) if line.isdigit()]) != expected:
            sys.exit(f"{prompt!r} on {ranks} ranks gives {found}, but transformers {expected}")
    print(f"after {len(ids)} tokens, {len(expected)} equal those of transformers on 1 to 5 ranks")

runs: dict[tuple[int, int], list[tuple[float, str]]] = {(1, 1): [], (1, 2): [], (2, 1): [], (4, 1): []}
for _ in range(9):
    for (ranks, threads), results in runs.items():
        *_tokens, speed = family.run(folder, encode(PROMPTS[1]).ids, 64, ranks, threads)
        results.append((float(re.findall(r"([\d.]+) tokens/s", speed)[0]), speed))
for (_ranks, threads), results in runs.items():
    ratio = statistics.median(own[0] / alone[0] for own, alone in zip(results, runs[1, 1], strict=True))
    print(f"{sorted(results)[4][1]}; {threads} BLAS threads each; {ratio:.2f} times the speed of one thread")
