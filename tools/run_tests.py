#!/usr/bin/env python3
"""Builds what the chosen tests need, and nothing else, and runs them.

A NAME is a test that --list shows, or a test file: mismatches, faults/mismatches or
tests/faults/mismatches_test.cpp. A file runs on Host, the double of NCCL and Open MPI. To choose, add @ and
part of a leg's name: mismatches@host, @double, @simulated, @nccl or @mpi.

Arguments after -- go to the test programs, as in: mismatches@host -- '*root*'. Other options go to
`meson test`, and take their values after =, as in --repeat=10.
"""

import argparse
import difflib
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILD = Path("build")
RESULTS = BUILD / "meson-logs/testlog-any.json"
ONLY_WHEN_ASKED = {"world", "simulated", "file"}


@dataclass(frozen=True)
class Test:
    name: str
    suites: frozenset[str]
    targets: tuple[str, ...]


class UnknownNameError(Exception):
    pass


def introspect(what: str) -> Any:
    return json.loads((BUILD / f"meson-info/intro-{what}.json").read_text())


def output_of(target: dict[str, Any]) -> str:
    return os.path.relpath(target["filename"][0], BUILD.resolve())


def read_tests() -> list[Test]:
    outputs = {target["id"]: output_of(target) for target in introspect("targets")}
    return [
        Test(
            test["name"],
            frozenset(suite.partition(":")[2] for suite in test["suite"]),
            tuple(outputs[target] for target in test["depends"]),
        )
        for test in introspect("tests")
    ]


def near(name: str, known: set[str]) -> str:
    """A sentence that offers the known names which are like `name`."""
    alike = difflib.get_close_matches(name, sorted(known), n=4) + sorted(n for n in known if name and name in n)
    offer = f"Did you mean {', '.join(list(dict.fromkeys(alike))[:8])}? " if alike else ""
    return offer + "./run test --list shows all."


def named(name: str, tests: list[Test]) -> list[Test]:
    if exact := [test for test in tests if test.name == name]:
        return exact
    path, _, leg = name.partition("@")
    file = "/".join(re.sub(r"(_test)?(\.cpp)?$", "", path).split("/")[-2:])
    found = [test for test in tests if "file" in test.suites and f"/{file}@" in f"/{test.name}"]
    if not found:
        known = {test.name.partition("@")[0].rpartition("/")[2] for test in tests}
        raise UnknownNameError(f"There is no test or test file {path}. {near(file.rpartition('/')[2], known)}")
    legs = {test: test.name.partition("@")[2] for test in found}
    if not leg:
        return [test for test in found if "simulated" not in legs[test]] or found
    if chosen := [test for test in found if leg.lower() in legs[test]]:
        return chosen
    raise UnknownNameError(f"{path} does not run on {leg}, only on {', '.join(sorted(set(legs.values())))}.")


def choose(names: list[str], suites: list[str], tests: list[Test]) -> list[Test]:
    known = {suite for test in tests for suite in test.suites if suite}
    for suite in set(suites) - known:
        raise UnknownNameError(f"There is no suite {suite}, only {', '.join(sorted(known))}.")
    if not names and not suites:
        return [test for test in tests if not test.suites & ONLY_WHEN_ASKED]
    in_suites = [test for test in tests if test.suites & set(suites)]
    return list(dict.fromkeys(in_suites + [test for name in names for test in named(name, tests)]))


def show(tests: list[Test]) -> None:
    legs: dict[str, list[str]] = {}
    for test in tests:
        name, _, leg = test.name.partition("@")
        legs.setdefault(name, []).extend([f"@{leg}"] if leg else [f"({suite})" for suite in test.suites if suite])
    for name, notes in legs.items():
        print(f"{name:32} {' '.join(notes)}".rstrip())


def report_skips(tests: list[Test]) -> set[Test]:
    """Prints why tests of the last run, or cases in them, were skipped, and returns the former."""
    skipped = set()
    for line in RESULTS.read_text().splitlines() if RESULTS.exists() else []:
        result = json.loads(line)
        name = result["name"].rpartition(" / ")[2]
        output = result["stdout"] + result.get("stderr", "")
        if result["result"] == "SKIP":
            skipped |= {test for test in tests if test.name == name}
            print(f"Skipped {name}:", *output.strip().splitlines()[-3:], sep="\n  ")
        for reason in dict.fromkeys(re.findall(r"SKIPPED: (.*(?:\n  .*)*)", output)):
            print(f"Skipped part of {name}:", *reason.split())
    return skipped


def main(arguments: list[str]) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        prog="./run test", description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--suite", action="append", default=[], help="a suite's tests: world has the slow ones")
    parser.add_argument("--require", action="append", default=[], metavar="SUITE", help="the same, and a skip fails")
    parser.add_argument("--list", action="store_true", help="show the names")
    parser.add_argument("--jobs", default="1", help="compilers and tests at a time; by default one for each core")
    options, for_meson = parser.parse_known_intermixed_args(arguments[:end])
    options.suite += options.require
    if for_tests := arguments[end + 1 :]:
        for_meson.append(f"--test-args={shlex.join(for_tests)}")

    tests = read_tests()
    if options.list:
        show(tests)
        return 0
    try:
        chosen = choose(options.names, options.suite, tests)
    except UnknownNameError as error:
        print(error, file=sys.stderr)
        return 2

    targets = {target for test in chosen for target in test.targets}
    if not options.names and not options.suite:
        targets |= {output_of(target) for target in introspect("targets") if target["build_by_default"]}
    if status := subprocess.call(["ninja", "-C", BUILD, "-j", options.jobs, "build.ninja", *sorted(targets)]):
        return status
    meson = ["meson", "test", "-C", str(BUILD), "--no-rebuild", "--print-errorlogs", "--setup=any"]
    RESULTS.unlink(missing_ok=True)
    status = subprocess.call([*meson, "--num-processes", options.jobs, *for_meson, *(test.name for test in chosen)])
    for test in report_skips(chosen):
        if test.suites & set(options.require):
            print(f"{test.name} may not be skipped.", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
