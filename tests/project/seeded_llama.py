#!/usr/bin/env python3
"""A small Llama with seeded weights, and its forward pass as plain loops in double precision.

usage: seeded_llama.py FOLDER  Writes the model there, and prints a prompt.
"""

import array
import json
import math
import random
import sys
from pathlib import Path

# Nothing here divides among 2, 4 or 5 ranks, and the heads are not as wide as the model.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 101,
    "hidden_size": 20,
    "intermediate_size": 31,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "tie_word_embeddings": False,
}
PROMPT = [100, 0, 51, 50, 7, 7, 33]


def shapes() -> dict[str, list[int]]:
    hidden, inner, dim = CONFIG["hidden_size"], CONFIG["intermediate_size"], CONFIG["head_dim"]
    query, key_value = CONFIG["num_attention_heads"] * dim, CONFIG["num_key_value_heads"] * dim
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [query, hidden],
        "self_attn.k_proj": [key_value, hidden],
        "self_attn.v_proj": [key_value, hidden],
        "self_attn.o_proj": [hidden, query],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    table = [CONFIG["vocab_size"], hidden]
    layers = {f"model.layers.{i}.{name}": layer[name] for i in range(CONFIG["num_hidden_layers"]) for name in layer}
    return {"model.embed_tokens": table, "lm_head": table, "model.norm": [hidden], **layers}


GENERATOR = random.Random(1)
WEIGHTS = {
    name: array.array("f", [(len(shape) == 1) + GENERATOR.random() - 0.5 for _ in range(math.prod(shape))])
    for name, shape in shapes().items()
}


def write(folder: Path, config: dict) -> None:
    header, data = {}, b""
    for name, shape in shapes().items():
        start, data = len(data), data + WEIGHTS[name].tobytes()
        header[name + ".weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))


def dot(left: list, right: list) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))


def rows(values: list, width: int) -> list[list]:
    return [values[first : first + width] for first in range(0, len(values), width)]


def linear(name: str, x: list) -> list:
    return [dot(row, x) for row in rows(WEIGHTS[name], len(x))]


def norm(name: str, x: list) -> list:
    root = math.sqrt(dot(x, x) / len(x) + CONFIG["rms_norm_eps"])
    return [value / root * weight for value, weight in zip(x, WEIGHTS[name], strict=True)]


def add(left: list, right: list) -> list:
    return [a + b for a, b in zip(left, right, strict=True)]


def rotated(head: list, position: int) -> list:
    half = len(head) // 2
    angles = [position * CONFIG["rope_theta"] ** (-i / half) for i in range(half)]
    turned = [complex(head[i], head[half + i]) * math.e ** (1j * angles[i]) for i in range(half)]
    return [value.real for value in turned] + [value.imag for value in turned]


def attention(at: str, x: list, cache: list) -> list:
    dim = CONFIG["head_dim"]
    queries, keys, values = (rows(linear(f"{at}{part}_proj", x), dim) for part in "qkv")
    position = len(cache)
    cache.append(([rotated(key, position) for key in keys], values))
    mixed = []
    for head, query in enumerate(rotated(query, position) for query in queries):
        shared = head * len(keys) // len(queries)
        scores = [math.exp(dot(query, old[shared]) / math.sqrt(dim)) for old, _ in cache]
        mixed += [dot(scores, [old[shared][i] for _, old in cache]) / sum(scores) for i in range(dim)]
    return linear(at + "o_proj", mixed)


def greedy(prompt: list[int], count: int, head: str = "lm_head") -> list[int]:
    caches = [[] for _ in range(CONFIG["num_hidden_layers"])]
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        x = rows(WEIGHTS["model.embed_tokens"], CONFIG["hidden_size"])[tokens[position]]
        for index, cache in enumerate(caches):
            at = f"model.layers.{index}."
            x = add(x, attention(at + "self_attn.", norm(at + "input_layernorm", x), cache))
            gate, up = (
                linear(f"{at}mlp.{part}_proj", norm(at + "post_attention_layernorm", x)) for part in ("gate", "up")
            )
            gated = [g / (1 + math.exp(-g)) * u for g, u in zip(gate, up, strict=True)]
            x = add(x, linear(at + "mlp.down_proj", gated))
        if position == len(tokens) - 1:
            logits = linear(head, norm("model.norm", x))
            second, best = sorted(logits)[-2:]
            assert best - second > 1e-3, "rounding could decide this token"
            tokens.append(logits.index(best))
    return tokens[len(prompt) :]


if __name__ == "__main__":
    write(Path(sys.argv[1]), CONFIG)
    print(*PROMPT)
