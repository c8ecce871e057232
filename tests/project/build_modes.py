#!/usr/bin/env python3
"""Checks that the two ways to build do not link together, and that src/ covers all that is compiled separately.

usage: build_modes.py COMPILER [FLAG...]
"""

import itertools
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
COMPILER = [*sys.argv[1:], "-std=c++20", f"-I{TOP}/include"]
MODES = {"header-only": [], "separate": ["-DTUTTI_SEPARATE_COMPILATION"]}
SOURCES = {"caller": "int callee(); int main() { return callee(); }", "callee": "int callee() { return 0; }"}


def compiler(*arguments: str | Path, source: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run([*COMPILER, *arguments], input=source, capture_output=True, text=True, check=False)


def headers_read_by(source: Path) -> set[Path]:
    """The closure of the file's includes, whatever their conditions."""
    found: set[Path] = set()
    pending = [source]
    while pending:
        names = re.findall(r"#include <(tutti/.*)>", pending.pop().read_text())
        new = {TOP / "include" / name for name in names} - found
        found |= new
        pending += new
    return found


class BuildModes(unittest.TestCase):
    def check_links(self, *flags: str) -> None:
        work = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, work)
        for (name, body), (mode, defines) in itertools.product(SOURCES.items(), MODES.items()):
            source = f"#include <tutti/core/config.hpp>\n{body}"
            built = compiler(*flags, *defines, "-c", "-xc++", "-", "-o", work / f"{name}-{mode}.o", source=source)
            self.assertEqual(built.returncode, 0, built.stderr)
        linkers = [linker for linker in ("bfd", "gold") if shutil.which(f"ld.{linker}")]
        self.assertTrue(linkers)
        for linker, caller, callee in itertools.product(linkers, MODES, MODES):
            with self.subTest(linker=linker, caller=caller, callee=callee):
                objects = [work / f"caller-{caller}.o", work / f"callee-{callee}.o"]
                linked = compiler(*flags, f"-fuse-ld={linker}", *objects, "-o", work / "program")
                self.assertEqual(linked.returncode == 0, caller == callee, linked.stderr)
                self.assertEqual("SEPARATE_COMPILATION_in_all_files_or_none" in linked.stderr, caller != callee)

    def test_only_files_of_one_mode_link(self) -> None:
        self.check_links()

    def test_the_same_where_unused_sections_are_dropped(self) -> None:
        self.check_links("-O2", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections")

    def test_the_same_with_link_time_optimisation(self) -> None:
        self.check_links("-O2", "-flto=thin" if "clang" in compiler("--version").stdout else "-flto")

    def test_an_implementation_file_needs_separate_compilation(self) -> None:
        refused = compiler("-E", "-DTUTTI_IMPLEMENTATION", "-xc++", TOP / "include/tutti/core/config.hpp")
        self.assertNotEqual(refused.returncode, 0)
        self.assertIn("needs TUTTI_SEPARATE_COMPILATION", refused.stderr)

    def test_the_implementation_files_read_every_header_with_a_separate_part(self) -> None:
        read = {header for source in TOP.glob("src/*.cpp") for header in headers_read_by(source)}
        marked = {header for header in TOP.glob("include/**/*.*") if "TUTTI_INLINE" in header.read_text()}
        self.assertTrue(marked)
        self.assertEqual(marked - read, set())


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
