#!/usr/bin/env python3
"""Checks how `./run gpu` limits, resumes and reports its steps, on a kit of shell scripts."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

TOP = Path(__file__).resolve().parents[2]
STEPS = ["smoke", "contact", "fast", "llama", "core", "sanitize", "bench", "faults"]

# Each program notes its call, and then does what the file of that name in $WORK/does says.
ACT = 'echo "$name" >>"$WORK/calls"; [ ! -f "$WORK/does/$name" ] || . "$WORK/does/$name"'
SUITE = f"""
if [ "$1" = --filenames-as-tags ]; then
  case $2 in
    '~[faults]'*) printf 'core a\\ncore b\\n' ;;
    '[faults]'*) echo fault ;;
    '[stream-order]'* | '[layers]'*) echo stream-order ;;
    *) echo contact ;;
  esac
  exit 1
fi
name=$1; {ACT}
"""
# Its grandchild leaves the session and loses its parent.
HANG = """(setsid sh -c 'echo $$ >"$WORK/pid.new"; mv "$WORK/pid.new" "$WORK/pid"; exec sleep 600' &); sleep 600"""


class GpuSteps(unittest.TestCase):
    def setUp(self) -> None:
        self.work = Path(tempfile.mkdtemp(prefix="gpu steps "))
        self.addCleanup(shutil.rmtree, self.work)
        (self.work / "does").mkdir()
        self.write("bin/nvidia-smi", "echo 'GPU 0: Mock'")
        self.write("bin/ldd", 'echo "path $LD_LIBRARY_PATH"')
        self.write("bin/compute-sanitizer", f'name=sanitizer; {ACT}; shift 6; exec "$@"')
        self.write("kit/tutti-run", '[ "$1" = --check ] || { shift 3; exec "$@"; }')
        self.write("kit/nccl_tests", SUITE)
        for name in ("mlp_gpu", "fast_path_test", "nccl_bench"):
            self.write(f"kit/{name}", f"name={name}; {ACT}")
        self.write("kit/llama_gpu", f'name=llama_gpu; {ACT}; shift; printf "%s\\n" "$@" "2 tokens on 1 rank"')
        (self.work / "kit/seeded-llama").mkdir()
        (self.work / "kit/seeded-llama/arguments").write_text("2 7\n")
        (self.work / "kit/seeded-llama/tokens").write_text("2\n7\n")
        self.environment = {"PATH": f"{self.work}/bin:{os.environ['PATH']}", "WORK": str(self.work)}
        self.command = [sys.executable, str(TOP / "tools/gpu"), "--kit", "kit", "--out", "out/put", "--jobs", "1"]

    def write(self, name: str, script: str) -> None:
        path = self.work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def gpu(self, status: int, *arguments: str) -> str:
        (self.work / "calls").write_text("")
        result = subprocess.run(
            [*self.command, *arguments],
            cwd=self.work,
            env=self.environment,
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return result.stdout + result.stderr

    def calls(self) -> list[str]:
        return (self.work / "calls").read_text().splitlines()

    def output(self, name: str) -> str:
        return (self.work / "out/put" / name).read_text()

    def statuses(self) -> dict[str, str]:
        return dict(re.findall(r"^([a-z]+) +(\w+) +\d+ s", self.output("summary.txt"), re.MULTILINE))

    def check_nothing_is_left(self) -> None:
        self.assertFalse(Path("/proc", (self.work / "pid").read_text().strip()).exists())

    def test_the_limits_fit_one_card(self) -> None:
        limits = dict(re.findall(r"^  (\w+) +(\d+) s ", self.gpu(0, "--help"), re.MULTILINE))
        self.assertEqual(list(limits), STEPS)
        self.assertLess(max(map(int, limits.values())), 10 * 60)
        self.assertLess(sum(map(int, limits.values())), 25 * 60)

    def test_a_finished_run_is_not_repeated_until_the_kit_changes(self) -> None:
        self.write("does/fault", 'echo "timeout $TUTTI_TEST_TIMEOUT"')
        self.gpu(0)
        first = self.calls()
        self.assertEqual(first[:6], ["mlp_gpu", "contact", "fast_path_test", "llama_gpu", "core a", "core b"])
        self.assertEqual(self.statuses(), dict.fromkeys(STEPS, "passed"))
        self.assertIn("timeout 10\n", self.output("faults.log"))
        self.gpu(0)
        self.assertEqual(self.calls(), [])
        self.write("kit/mlp_gpu", f"name=mlp_gpu; {ACT} # rebuilt")
        self.gpu(0)
        self.assertEqual(self.calls(), first)

    def test_a_failure_is_kept_until_it_is_retried(self) -> None:
        self.write("does/core a", "echo the sums differ; exit 4")
        self.assertIn("failed: core a (status 4)", self.gpu(1))
        self.assertEqual(self.statuses(), dict.fromkeys(STEPS, "passed") | {"core": "FAILED"})
        self.assertIn("the sums differ", self.output("core.log"))
        self.write("does/core a", "")
        self.gpu(1)
        self.gpu(0, "--retry")
        self.assertEqual(self.calls(), ["core a"])

    def test_a_llama_whose_tokens_differ_is_a_failure(self) -> None:
        self.write("does/llama_gpu", "set -- model 2 8")
        self.gpu(1, "llama")
        self.assertIn("< 7\n---\n> 8", self.output("llama.log"))

    def test_a_filter_that_matches_nothing_is_a_failure(self) -> None:
        self.write("does/fault", "echo No test cases matched")
        self.gpu(1, "faults")

    def test_a_step_with_no_tests_is_a_failure(self) -> None:
        self.write("kit/nccl_tests", "")
        self.gpu(1, "contact")
        self.assertIn("No test was listed for [first-contact]", self.output("contact.log"))

    def test_a_skip_of_either_version_of_catch2_shows_its_reason(self) -> None:
        self.write("does/core a", r"printf 'warning:\n  SKIPPED: it needs\n  two cards\n\n'")
        self.write("does/core b", r"printf 'SKIPPED:\nexplicitly with message:\n  no FP8\n\n'; exit 4")
        self.assertIn("core a (it needs two cards)\n    skipped: core b (no FP8)", self.gpu(0, "core"))

    def test_a_hang_is_killed_with_its_processes_and_the_rest_report(self) -> None:
        self.write("does/core a", HANG)
        self.assertIn("timed out: core a", self.gpu(1, "--case-limit", "3"))
        self.check_nothing_is_left()
        self.assertIn("core b", self.calls())
        self.assertEqual(self.statuses(), dict.fromkeys(STEPS, "passed") | {"core": "FAILED"})

    def test_a_process_that_ends_during_the_search_for_children_is_passed_over(self) -> None:
        children = runpy.run_path(str(TOP / "tools/gpu/supervise.py"))["children"]
        gone = mock.Mock(side_effect=ProcessLookupError)
        with mock.patch("os.stat", gone), mock.patch("io.open", gone):
            self.assertEqual(children(), [])

    def test_a_limited_run_is_resumed(self) -> None:
        self.write("does/core a", HANG)
        self.gpu(3, "core", "faults", "--limit", "3")
        self.check_nothing_is_left()
        self.assertEqual(self.calls(), ["core a"])
        self.write("does/core a", "")
        self.gpu(0, "core", "faults")
        self.assertEqual(self.calls(), ["core b", "core a", "fault"])

    def test_a_step_that_used_its_time_waits_for_the_others(self) -> None:
        self.write("does/core a", HANG)
        self.write("does/core b", HANG)
        self.gpu(1, "core", "--step-limit", "3")
        self.write("does/core b", "")
        self.gpu(1, "core", "faults", "--step-limit", "3")
        self.assertEqual(self.calls(), ["fault"])
        self.gpu(1, "core", "faults", "--step-limit", "3")
        self.assertEqual(self.calls(), ["core b"])

    def test_a_signal_leaves_a_summary_and_no_process(self) -> None:
        self.write("does/core b", HANG)
        with subprocess.Popen(self.command, cwd=self.work, env=self.environment, stdout=subprocess.DEVNULL) as run:
            while not (self.work / "pid").exists() and run.poll() is None:
                time.sleep(0.05)
            run.send_signal(signal.SIGTERM)
        self.assertEqual(run.returncode, 3)
        self.check_nothing_is_left()
        self.assertIn("interrupted: core b", self.output("summary.txt"))

    def test_a_sanitizer_that_refuses_the_card_is_a_skip(self) -> None:
        self.write("does/sanitizer", "echo Error: Device not supported; exit 1")
        self.assertIn("skipped: stream-order (Device not supported)", self.gpu(0, "sanitize"))
        self.assertEqual(self.statuses()["sanitize"], "skipped")

    def test_a_missing_sanitizer_is_a_skip(self) -> None:
        (self.work / "bin/compute-sanitizer").unlink()
        self.environment |= {"PATH": f"{self.work}/bin", "CUDA_HOME": str(self.work)}
        self.assertIn("skipped: compute-sanitizer (it is not installed)", self.gpu(0, "sanitize"))

    def test_the_libraries_of_python_wheels_come_before_the_toolkit(self) -> None:
        for library in ("nccl/lib/libnccl.so.2", "cu13/lib/libcudart.so.13", "cudnn/lib/libcudnn.so.9"):
            self.write(f"site/nvidia/{library}", "")
        self.environment |= {"PYTHONPATH": f"{self.work}/site", "LD_LIBRARY_PATH": "/own"}
        self.gpu(0, "smoke")
        wheels = f"{self.work}/site/nvidia"
        self.assertIn(f"path /own:{wheels}/nccl/lib:{wheels}/cu13/lib:", self.output("smoke.log"))

    def test_a_suite_that_cannot_start_fails_with_the_reason(self) -> None:
        self.write("kit/nccl_tests", "echo libnccl.so.2: cannot open >&2; exit 127")
        self.gpu(1, "core")
        self.assertIn("libnccl.so.2: cannot open", self.output("core.log"))

    def test_bad_usage(self) -> None:
        self.assertIn("no step fats, only smoke", self.gpu(2, "fats"))
        self.assertIn("--limit", self.gpu(2, "--limit", "0"))
        self.assertIn("./run kit", self.gpu(2, "--kit", "bin"))
        self.assertIn("cannot write", self.gpu(2, "--out", "kit/mlp_gpu"))
        self.write("bin/nvidia-smi", "exit 9")
        self.assertIn("no GPU", self.gpu(2))


if __name__ == "__main__":
    unittest.main()
