#!/usr/bin/env python3
"""Checks `./run simulate` and `./run demo --simulate`, called from a user's folder."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

RUN = Path(__file__).resolve().parents[3] / "run"

SUM = """
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <tutti/checkpoint.hpp>
#include <tutti/nccl.hpp>

int main(int argc, char** argv) {
  const auto world = tutti::init<tutti::Nccl>();
  const int sum = tutti::all_reduce_value(world, world.rank() + 1);
  if (world.rank() == 0) std::printf("%d ranks sum to %d, with %s\\n", world.size(), sum, argv[1]);
  std::fflush(stdout);
  tutti::barrier(world);
  return argc > 2 ? std::atoi(argv[2]) : 0;
}
"""
STATUS = '#include "the status.hpp"\nint main() { return status + MORE; }\n'


class Simulate(unittest.TestCase):
    def setUp(self) -> None:
        self.work = Path(tempfile.mkdtemp(prefix="my project "))
        self.addCleanup(shutil.rmtree, self.work)

    def command(self, status: int, *arguments: str, **variables: str) -> str:
        environment = os.environ | variables
        result = subprocess.run(
            [RUN, *arguments], cwd=self.work, env=environment, capture_output=True, text=True, check=False
        )
        if result.returncode == 77:
            print(result.stderr, file=sys.stderr, flush=True)
            os._exit(77)  # unittest would catch SystemExit
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return result.stdout + result.stderr

    def test_the_demo_matches_the_unsharded_block(self) -> None:
        output = self.command(0, "demo", "--simulate")
        self.assertIn("on 4 ranks of Nccl", output)
        self.assertIn("matches the unsharded block", output)
        self.assertNotIn("NCCL WARN", output)
        self.assertIn("on 3 ranks of Nccl", self.command(0, "demo", "--simulate", "3"))

    def test_a_program_runs_on_real_nccl_with_its_ranks_arguments_and_status(self) -> None:
        (self.work / "my sum.cpp").write_text(SUM)
        output = self.command(0, "simulate", "my sum.cpp", "-n", "3", "--", "a b", NCCL_DEBUG="INFO")
        self.assertIn("3 ranks sum to 6, with a b", output)
        self.assertRegex(output, r"NCCL INFO .*nranks 3 .*Init COMPLETE")
        self.assertIn("1 ranks sum to 1, with -n", self.command(5, "simulate", "my sum.cpp", "--", "-n", "5"))
        self.command(6, "simulate", "-n", "2", "my sum.cpp", "--", "x", "6")

    def test_a_program_is_built_again_only_after_a_change(self) -> None:
        (self.work / "my headers").mkdir()
        header, source = self.work / "my headers/the status.hpp", self.work / "status.cpp"
        header.write_text("constexpr int status = 10;")
        source.write_text(STATUS)
        flags = "-I'my headers' -DMORE="
        self.assertIn("Compiling", self.command(11, "simulate", "status.cpp", CXXFLAGS=flags + "1"))
        self.assertNotIn("Compiling", self.command(11, "simulate", "status.cpp", CXXFLAGS=flags + "1"))
        header.write_text("constexpr int status = 20;")
        self.command(21, "simulate", "status.cpp", CXXFLAGS=flags + "1")
        self.command(22, "simulate", "status.cpp", CXXFLAGS=flags + "2")
        self.command(23, "simulate", "status.cpp", CXX=f"g++ {flags}3")
        source.write_text("int main() { return undeclared; }")
        for _ in range(2):
            self.assertIn("status.cpp:1", self.command(1, "simulate", "status.cpp", CXXFLAGS=flags + "1"))

    def test_bad_usage(self) -> None:
        (self.work / "a.cpp").write_text("int main() {}")
        self.assertIn("FILE.cpp", self.command(2, "simulate"))
        self.assertIn("no file b.cpp", self.command(2, "simulate", "b.cpp"))
        self.assertIn("0 is not a number of ranks", self.command(2, "simulate", "a.cpp", "-n", "0"))
        self.assertIn("go after --", self.command(2, "simulate", "a.cpp", "word"))
        self.assertIn("compiler no-such-compiler", self.command(1, "simulate", "a.cpp", CXX="no-such-compiler"))
        self.assertIn("RANKS", self.command(2, "demo", "--simulate", "four"))


if __name__ == "__main__":
    unittest.main()
