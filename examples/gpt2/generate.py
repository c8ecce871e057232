#!/usr/bin/env python3
"""Continues a prompt with GPT-2, tensor-parallel on this machine's cores."""
import argparse
import json
import os
import pathlib
import subprocess
import sys

BUILD = pathlib.Path(__file__).resolve().parents[2] / "build"
DEFAULT_MODEL = "distilbert/distilgpt2"
# What gpt2.cpp computes. With another value it would run, and print the wrong text.
ARCHITECTURE = {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True}


def config_in(folder):
    path = folder / "config.json"
    config = json.loads(path.read_bytes())
    if not isinstance(config, dict) or config.get("model_type") != "gpt2":
        sys.exit(f"{path} does not describe a GPT-2")
    for key, value in ARCHITECTURE.items():
        if config.get(key, value) != value:
            sys.exit(f"{path} has {key} {json.dumps(config[key])}, but this example runs only {json.dumps(value)}")
    return config


def folder_of(model):
    if os.path.isdir(model):
        return pathlib.Path(model)
    from huggingface_hub import snapshot_download

    return pathlib.Path(snapshot_download(model, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors*"]))


def tokenizer_in(folder):
    import tokenizers

    if (folder / "vocab.json").exists() and not (folder / "tokenizer.json").exists():
        return tokenizers.ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
    return tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))


def run(folder, tokens, count, ranks, threads=1):
    """Yields a line for each new token, and then one with the speed."""
    command = [BUILD / "tools/tutti-run", "--no-label", "-n", ranks, BUILD / "examples/gpt2/gpt2", folder, count, *tokens]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": str(threads)}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as job:
        yield from map(str.strip, job.stdout)
    if job.returncode != 0:
        sys.exit(1)


def main():
    parser = argparse.ArgumentParser(prog="./run gpt2", description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("-n", "--ranks", type=int, default=min(len(os.sched_getaffinity(0)), 4), help="one for each core, up to 4")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to generate (%(default)s)")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on Hugging Face (%(default)s)")
    options = parser.parse_args()

    try:
        folder = folder_of(options.model)
        config = config_in(folder)
        tokenizer = tokenizer_in(folder)
    except Exception as error:
        sys.exit(f"{options.model} is neither a model's folder nor a model that can be fetched: {error}")
    heads, positions = config.get("n_head", 12), config.get("n_positions", 1024)
    prompt = tokenizer.encode(os.fsencode(options.prompt).decode(errors="replace")).ids or [config.get("bos_token_id", 50256)]
    if not 1 <= options.ranks <= heads:
        parser.error(f"--ranks must be from 1 to {heads}, the number of attention heads")
    if not 1 <= options.tokens <= positions - len(prompt):
        parser.error(f"--tokens must be positive, and fit beside the prompt's {len(prompt)} in the model's {positions} positions")

    tokens, shown = list(prompt), 0
    for line in run(folder, prompt, options.tokens, options.ranks):
        if not line.isdigit():
            print(tokenizer.decode(tokens)[shown:], flush=True)
            print(f"\n{line}", file=sys.stderr)
            continue
        tokens.append(int(line))
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # a token may end within a character
        print(text[shown:], end="", flush=True)
        shown = len(text)


if __name__ == "__main__":
    try:
        main()
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit(1)
