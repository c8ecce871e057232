"""The steps, the most informative first. Each is a list of cases, and a case is one command."""

import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import machine

LISTING = "listing the tests"
SKIP_STATUS = 77  # the simulator's, with a library that it cannot use
CONTACT = ["[#graphs_test]", "[first-contact]"]
NOT_CONTACT = "".join(f"~{tag}" for tag in CONTACT)
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "symmetric"]


@dataclass(frozen=True)
class Kit:
    folder: Path
    gpus: int
    simulated: bool
    environment: dict[str, str]

    def program(self, name: str) -> str:
        return str(self.folder / name)

    def launch(self, ranks: int, name: str) -> list[str]:
        return [self.program("tutti-run"), "--no-label", "-n", str(ranks), self.program(name)]


@dataclass(frozen=True)
class Case:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    skip: str = ""  # why it cannot run here
    skip_if_it_says: str = ""  # in a failure, this shows that the machine cannot run it
    fails_if_it_says: str = ""  # Catch2 2 succeeds when it has run nothing


@dataclass(frozen=True)
class Step:
    name: str
    seconds: int
    what: str
    cases: Callable[[Kit], list[Case]]
    concurrent: bool = False  # whether its cases may run at the same time


def list_tests(kit: Kit, spec: str) -> subprocess.CompletedProcess[str]:
    def run(*options: str) -> subprocess.CompletedProcess[str]:
        command = [kit.program("nccl_tests"), "--filenames-as-tags", spec, *options]
        return subprocess.run(command, env=kit.environment, capture_output=True, text=True, timeout=20, check=False)

    listed = run("--list-test-names-only")
    is_catch2_3 = "Unrecognised token" in listed.stderr
    return run("--list-tests", "--verbosity", "quiet") if is_catch2_3 else listed


def suite_cases(kit: Kit, *specs: str) -> list[Case]:
    """The suite's tests that match any of Catch2's specs. For a spec that lists none, a case that fails."""
    cases: dict[str, Case] = {}
    for spec in specs:
        try:
            listed = list_tests(kit, spec + "~[.]")
        except (OSError, subprocess.TimeoutExpired) as error:
            return [failing_case(str(error))]
        if not listed.stdout:
            if kit.simulated and listed.returncode == SKIP_STATUS:
                return [Case(LISTING, [], skip=" ".join(listed.stderr.split()))]
            cases[LISTING] = failing_case(f"No test was listed for {spec}.\n{listed.stderr}")
        for name in listed.stdout.splitlines():
            command = [kit.program("nccl_tests"), re.sub(r'([\\,\[\]~"*])', r"\\\1", name)]
            cases[name] = Case(name, command, fails_if_it_says="No test cases matched")
    return list(cases.values())


def failing_case(message: str) -> Case:
    return Case(LISTING, ["sh", "-c", 'echo "$0"; exit 1', message])


def spread(cases: list[Case]) -> list[Case]:
    """Neighbouring tests are alike, so a step that runs out of time has learnt more from every fourth."""
    return [case for first in range(4) for case in cases[first::4]]


def unless_simulated(kit: Kit, reason: str) -> str:
    return reason if kit.simulated else ""


def smoke(kit: Kit) -> list[Case]:
    no_driver = unless_simulated(kit, "it needs NVIDIA's driver")
    return [
        Case("the GPUs", ["nvidia-smi"], skip=no_driver),
        Case("the libraries", ["ldd", kit.program("nccl_tests")]),
        Case("the demo", kit.launch(kit.gpus, "mlp_gpu"), {"NCCL_DEBUG": "INFO"}),
        Case("tutti-run --check", [kit.program("tutti-run"), "--check"], skip=no_driver),
    ]


def fast_path(kit: Kit) -> list[Case]:
    command = [kit.program("fast_path_test"), str(kit.gpus)]
    return [Case("the kernel and its calls", command, skip=unless_simulated(kit, "the simulated GPU runs no kernels"))]


def llama(kit: Kit) -> list[Case]:
    compare = 'xargs -a "$0/arguments" "$@" "$0" | grep -x "[0-9]*" | diff "$0/tokens" -'
    command = ["sh", "-c", compare, kit.program("seeded-llama"), *kit.launch(min(kit.gpus, 9), "llama_gpu")]
    return [Case("its tokens are Host's", command, skip=unless_simulated(kit, "the simulated GPU has no cuBLAS"))]


def sanitize(kit: Kit) -> list[Case]:
    sanitizer = machine.find_sanitizer()
    if kit.simulated or not sanitizer:
        reason = unless_simulated(kit, "the simulated GPU runs no kernels") or "it is not installed"
        return [Case("compute-sanitizer", [], skip=reason)]
    prefix = [sanitizer, "--target-processes", "all", "--report-api-errors", "no", "--error-exitcode", "1"]
    cases = [Case("the demo", kit.launch(kit.gpus, "mlp_gpu")), *suite_cases(kit, "[stream-order]", "[layers]")]
    return [replace(case, command=prefix + case.command, skip_if_it_says="Device not supported") for case in cases]


def bench(kit: Kit) -> list[Case]:
    """Ranks that share a card take turns on it and talk over loopback, so long runs would measure nothing more."""
    options = [] if kit.gpus > 1 else ["--sizes", "8,64K,1M", "--rounds", "1" if kit.simulated else "3"]
    command = [*kit.launch(max(kit.gpus, 2), "nccl_bench"), *options, "--collectives"]
    return [Case(name, [*command, name]) for name in COLLECTIVES]


STEPS = [
    Step("smoke", 60, "the machine, and the demo", smoke),
    Step(
        "contact",
        180,
        "graph capture, and the first contact between ranks",
        lambda kit: suite_cases(kit, *CONTACT),
        concurrent=True,
    ),
    Step("fast", 120, "the fast path", fast_path),
    Step("llama", 40, "a seeded Llama, with cuBLAS", llama),
    Step(
        "core",
        480,
        "the suite without faults",
        lambda kit: spread(suite_cases(kit, "~[faults]" + NOT_CONTACT)),
        concurrent=True,
    ),
    Step("sanitize", 150, "the demo, and the tests of stream order and layers, under compute-sanitizer", sanitize),
    Step("bench", 120, "the benchmark", bench),
    Step(
        "faults",
        330,
        "the suite's faults",
        lambda kit: spread(suite_cases(kit, "[faults]" + NOT_CONTACT)),
        concurrent=True,
    ),
]
