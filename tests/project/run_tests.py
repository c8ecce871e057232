#!/usr/bin/env python3
"""Checks what `./run test` builds and runs for a name, in a small project of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import ClassVar

TOOL = Path(__file__).resolve().parents[2] / "tools/run_tests.py"
PROJECT = """
project('small')
add_test_setup('any')
foreach name, suite : {
  'quick': [], 'slow': 'world',
  'faults/mismatches@host': 'file', 'faults/mismatches@nccl-double': 'file', 'faults/mismatches@nccl-simulated': 'file',
}
  made = custom_target(output: name.underscorify() + '.made', command: ['touch', '@OUTPUT@'])
  test(name, find_program('sh'), args: ['-c', 'exit ${1:-0}', made], suite: suite)
endforeach
made = custom_target(output: 'long.made', command: ['touch', '@OUTPUT@'])
test('long', find_program('sh'), args: ['-c', 'cat ../report; exit ${LONG_STATUS:-0}', made], priority: 1)
custom_target(output: 'example', command: ['sh', '-c', 'test -z "$BREAK_EXAMPLE"'], build_by_default: true)
test('unusable', find_program('sh'), args: ['-c', 'echo it is stripped >&2; exit 77'], suite: 'simulated')
"""
# A skipped case, as Catch2 2 and Catch2 3 print it.
RULE = "-" * 79
HEADING = f"{RULE}\nranks shrink\n{RULE}\nshrink_test.cpp:7\n{'.' * 79}\n\n"
SKIPS = [
    "shrink_test.cpp:8: warning:\n  SKIPPED: Mpi cannot\n  shrink\n\n",
    "shrink_test.cpp:8: SKIPPED:\nexplicitly with message:\n  Mpi cannot\n  shrink\n\n",
]


class RunTests(unittest.TestCase):
    work: ClassVar[Path]

    @classmethod
    def setUpClass(cls) -> None:
        cls.work = Path(tempfile.mkdtemp())
        cls.addClassCleanup(shutil.rmtree, cls.work)
        (cls.work / "meson.build").write_text(PROJECT)
        subprocess.run(["meson", "setup", "build"], cwd=cls.work, check=True, capture_output=True)

    def tool(self, status: int, *arguments: str, **variables: str) -> str:
        for made in self.work.glob("build/*.made"):
            made.unlink()
        command = [sys.executable, str(TOOL), *arguments]
        environment = os.environ | variables
        result = subprocess.run(command, cwd=self.work, env=environment, capture_output=True, text=True, check=False)
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return result.stdout + result.stderr

    def built_for(self, *arguments: str) -> list[str]:
        self.tool(0, *arguments)
        return sorted(made.stem.removeprefix("faults_mismatches_") for made in self.work.glob("build/*.made"))

    def test_only_what_is_chosen_is_built(self) -> None:
        self.assertEqual(self.built_for(), ["long", "quick"])
        self.assertEqual(self.built_for("slow"), ["slow"])
        self.assertEqual(self.built_for("--suite", "world"), ["slow"])
        self.assertEqual(self.built_for("tests/faults/mismatches_test.cpp"), ["host", "nccl_double"])
        self.assertEqual(self.built_for("mismatches@simulated", "quick"), ["nccl_simulated", "quick"])

    def test_arguments_reach_the_test_and_its_failure_the_caller(self) -> None:
        self.tool(1, "quick", "--", "9")

    def test_a_full_run_fails_with_a_long_test_or_with_the_build_beside_it(self) -> None:
        self.assertIn("A long test has failed", self.tool(1, LONG_STATUS="9"))
        self.assertIn("FAILED: example", self.tool(1, BREAK_EXAMPLE="1"))

    def test_a_skipped_case_shows_its_name_and_reason(self) -> None:
        for skip in SKIPS:
            (self.work / "report").write_text(HEADING + skip)
            self.assertIn('Skipped in long: "ranks shrink": Mpi cannot shrink\n', self.tool(0))

    def test_an_unknown_name_is_refused(self) -> None:
        self.assertIn("Did you mean mismatches", self.tool(2, "mismatch"))
        self.assertIn("only on host, nccl-double", self.tool(2, "mismatches@mpi"))
        self.assertIn("no suite word", self.tool(2, "--suite", "word"))

    def test_a_skip_shows_its_reason_and_fails_where_the_suite_is_required(self) -> None:
        self.assertIn("it is stripped", self.tool(0, "--suite", "simulated"))
        self.assertIn("unusable may not be skipped", self.tool(1, "--require", "simulated"))


if __name__ == "__main__":
    unittest.main()
