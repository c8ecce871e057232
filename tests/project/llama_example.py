#!/usr/bin/env python3
"""Checks the Llama example on a seeded model. usage: llama_example.py TUTTI_RUN LLAMA"""

import contextlib
import io
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import types
import unittest
from pathlib import Path

from seeded_llama import CONFIG, PROMPT, greedy, write

DRIVER = Path(__file__).resolve().parents[2] / "examples/driver.py"
TUTTI_RUN, LLAMA = sys.argv[1:]


class Llama(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="seeded llama "))
        self.addCleanup(shutil.rmtree, self.folder)

    def run_on(self, ranks: int, config: dict, prompt: list[int] = PROMPT) -> subprocess.CompletedProcess:
        write(self.folder, CONFIG | config)
        command = map(str, [TUTTI_RUN, "--no-label", "-n", ranks, LLAMA, self.folder, 16, *prompt])
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        return subprocess.run(list(command), env=environment, capture_output=True, text=True, check=False)

    def tokens(self, ranks: int, config: dict, prompt: list[int] = PROMPT) -> list[int]:
        result = self.run_on(ranks, config, prompt)
        self.assertEqual(result.returncode, 0, result.stderr)
        return [int(line) for line in result.stdout.splitlines()[:-1]]

    def test_any_number_of_ranks_gives_the_tokens_of_plain_loops(self) -> None:
        expected = greedy(PROMPT, 16)
        self.assertGreater(len(set(expected)), 8)
        for ranks in (1, 2, 3, 4, 5, 9):
            self.assertEqual(self.tokens(ranks, {}), expected, f"{ranks} ranks")

    def test_tied_embeddings(self) -> None:
        self.assertEqual(self.tokens(2, {"tie_word_embeddings": True}), greedy(PROMPT, 16, "model.embed_tokens"))

    def test_a_prompt_of_several_passes(self) -> None:
        prompt = [index * index % 101 for index in range(260)]
        self.assertEqual(self.tokens(2, {}, prompt), greedy(prompt, 16))

    def test_theta_among_the_rope_parameters(self) -> None:
        config = {"rope_theta": 3.0, "rope_parameters": {"rope_theta": CONFIG["rope_theta"]}}
        self.assertEqual(self.tokens(1, config), greedy(PROMPT, 16))

    def test_any_stop_token_ends_the_text(self) -> None:
        expected = greedy(PROMPT, 16)
        found = self.tokens(2, {"eos_token_id": [999, expected[5]]})
        self.assertEqual(found, expected[: expected.index(expected[5]) + 1])

    def test_bad_input_names_its_cause(self) -> None:
        self.assertIn("has the id 101", self.run_on(2, {}, [101]).stderr)
        self.assertIn("more than the 9 query heads", self.run_on(10, {}).stderr)
        self.assertIn("k_proj", self.run_on(2, {"num_key_value_heads": 1}).stderr)

    def test_a_configuration_that_it_does_not_compute_is_refused_by_name(self) -> None:
        for key, value in {
            "model_type": "qwen2",
            "hidden_act": "gelu",
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"rope_type": "llama3", "factor": 8},
            "rope_parameters": {"rope_type": "yarn"},
            "quantization_config": {"bits": 4},
        }.items():
            result = self.run_on(1, {key: value})
            self.assertEqual(result.returncode, 1)
            self.assertIn(f"has {key}", result.stderr)

    def test_text_is_streamed_once_when_tokens_end_within_characters(self) -> None:
        def decode(tokens: list[int]) -> str:
            """As tokenizers with byte fallback do, it replaces a whole run of bytes if its end is missing."""
            text = bytes(tokens).decode(errors="replace")
            return "\ufffd" * len(tokens) if "\ufffd" in text else text

        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
            stream = runpy.run_path(str(DRIVER))["stream"]
            stream(types.SimpleNamespace(decode=decode), [], [*map(str, "東京都".encode()), "the speed"])
        self.assertEqual(printed.getvalue(), "東京都\n")


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
