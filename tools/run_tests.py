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
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILD = Path("build")
ONLY_WHEN_ASKED = {"world", "simulated", "file"}
IDLE = Path(__file__).with_name("idle")
# Catch2 prints a case's name between two rules. Version 2 has the reason after "SKIPPED:", and 3 two lines further.
CATCH2_CASE = re.compile(r"^-{79}\n(.*?)\n-{79}$", re.MULTILINE | re.DOTALL)
CATCH2_SKIP = re.compile(r"SKIPPED:\s+(?:explicitly with messages?:\s+)?(.*(?:\n  .*)*)")


@dataclass(frozen=True)
class Test:
    name: str
    suites: frozenset[str]
    targets: tuple[str, ...]
    is_long: bool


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
            is_long=test["priority"] > 0,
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


def result_files() -> list[Path]:
    return sorted(BUILD.glob("meson-logs/*-any.json"))


def report_skips(tests: list[Test]) -> set[Test]:
    """Prints why tests of the last run, or cases in them, were skipped, and returns the former."""
    skipped = set()
    for line in (line for file in result_files() for line in file.read_text().splitlines()):
        result = json.loads(line)
        name = result["name"].rpartition(" / ")[2]
        output = result["stdout"] + result.get("stderr", "")
        if result["result"] == "SKIP":
            skipped |= {test for test in tests if test.name == name}
            print(f"Skipped {name}:", *output.strip().splitlines()[-3:], sep="\n  ")
        _, *sections = CATCH2_CASE.split(output)
        cases = zip(sections[::2], sections[1::2], strict=True)
        for case, reason in dict.fromkeys((case, why) for case, text in cases for why in CATCH2_SKIP.findall(text)):
            print(f'Skipped in {name}: "{" ".join(case.split())}":', *reason.split())
    return skipped


def ninja(targets: set[str], jobs: str) -> list[str]:
    return ["ninja", "-C", str(BUILD), "-j", jobs, "build.ninja", *sorted(targets)]


def targets_of(tests: list[Test]) -> set[str]:
    return {target for test in tests for target in test.targets}


def run(tests: list[Test], options: list[str]) -> int:
    meson = ["meson", "test", "-C", str(BUILD), "--no-rebuild", "--print-errorlogs", "--setup=any"]
    return subprocess.call([*meson, *options, *(test.name for test in tests)]) if tests else 0


def run_all(tests: list[Test], jobs: str, options: list[str]) -> int:
    """The long tests mostly wait, so they start first, and all else is built on the CPU time that they leave."""
    long = [test for test in tests if test.is_long]
    if status := subprocess.call(ninja(targets_of(long), jobs)):
        return status
    by_default = {output_of(target) for target in introspect("targets") if target["build_by_default"]}
    build_the_rest = ninja(targets_of(tests) | by_default, jobs)
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen([IDLE, *build_the_rest], stdout=log, stderr=subprocess.STDOUT) as builder:
            try:
                long_status = run(long, ["--logbase=long-testlog", *options])
                builder.wait()
            except KeyboardInterrupt:
                builder.send_signal(signal.SIGINT)
                raise
        log.seek(0)
        print(log.read(), end="", flush=True)
    status = builder.returncode or run([test for test in tests if not test.is_long], options)
    if long_status:
        print(f"A long test has failed: see above, or {BUILD}/meson-logs/long-testlog-any.txt.", file=sys.stderr)
    return status or long_status


def main(arguments: list[str]) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        prog="./run test", description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--suite", action="append", default=[], help="a suite's tests: world has the slow ones")
    parser.add_argument("--require", action="append", default=[], metavar="SUITE", help="the same, and a skip fails")
    parser.add_argument("--list", action="store_true", help="show the names")
    parser.add_argument("--jobs", default="1", help="compilers at a time; by default one for each core")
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

    for file in result_files():
        file.unlink()
    for_meson = ["--num-processes", str(int(options.jobs) + 1), *for_meson]  # one more, as many tests mostly wait
    if options.names or options.suite:
        status = subprocess.call(ninja(targets_of(chosen), options.jobs)) or run(chosen, for_meson)
    else:
        status = run_all(chosen, options.jobs, for_meson)
    for test in report_skips(chosen):
        if test.suites & set(options.require):
            print(f"{test.name} may not be skipped.", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
