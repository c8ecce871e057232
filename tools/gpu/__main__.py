"""Runs the kit on this machine's GPUs, in steps that each have a time limit.

Each step writes a log to the output folder, beside summary.txt. A second run with the same folder and kit
goes on where the first stopped. Once every step has had its time, a further run gives the unfinished ones as
much again.

The status is 0 if all passed or was skipped, 1 if anything failed or timed out, and else 3: run it again.
"""

import argparse
import collections
import hashlib
import math
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import machine
from log import FAILURES, UNFINISHED, Log, Outcome, Result
from schedule import run_cases
from steps import STEPS, Case, Kit, Step

# A test's first call, in which NCCL connects over loopback, must fit in it.
TEST_TIMEOUT_SECONDS = {"real": 10, "simulated": 5}


@dataclass
class Progress:
    step: Step
    cases: list[Case]
    log: Log

    def having(self, outcomes: set[Outcome]) -> list[Case]:
        return [case for case in self.cases if self.log.result(case.name).outcome in outcomes]

    def status(self) -> str:
        if self.having(FAILURES):
            return "FAILED"
        if self.having(UNFINISHED):
            return "unfinished"
        return "passed" if self.having({Outcome.PASSED}) else "skipped"


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    table = "\n".join(f"  {step.name:10}{step.seconds:4} s  {step.what}" for step in STEPS)
    parser = argparse.ArgumentParser(
        prog="./run gpu", description=__doc__, epilog=f"steps:\n{table}", formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help="only these steps")
    add("--out", type=Path, default=Path("build-gpu"), metavar="FOLDER", help="the output folder; by default build-gpu")
    add("--limit", type=positive, default=math.inf, metavar="SECONDS", help="stop after this long; 540 fits 10 minutes")
    add("--step-limit", type=positive, metavar="SECONDS", help="in place of each step's own limit")
    add("--case-limit", type=positive, default=110, metavar="SECONDS", help="for one test or program; by default 110")
    add("--jobs", type=int, help="tests at a time; by default one for each 5 cores, and at most 3")
    add("--retry", action="store_true", help="run again what failed, timed out or was skipped")
    add("--kit", type=Path, default=Path(__file__).parents[1], metavar="FOLDER", help="what ./run kit built")
    add("--simulate", action="store_true", help="on one simulated GPU, with the kit of ./run kit --simulate")
    return parser


def digest(folder: Path) -> str:
    programs = sorted(path for path in folder.iterdir() if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in programs)).hexdigest()[:12]


def open_kit(folder: Path, gpus: int, simulated: bool) -> Kit:
    defaults = {
        "NCCL_DEBUG": "WARN",
        "TUTTI_TEST_TIMEOUT": str(TEST_TIMEOUT_SECONDS["simulated" if simulated else "real"]),
    }
    own = {"TUTTI_DOUBLE_DEVICES": str(gpus)} if simulated else {"LD_LIBRARY_PATH": machine.library_path()}
    return Kit(folder.resolve(), gpus, simulated, defaults | dict(os.environ) | own)


def summary(kit: Kit, steps: list[Progress]) -> str:
    where = f"{kit.gpus} {'simulated ' * kit.simulated}GPU{'s' * (kit.gpus > 1)}"
    lines = [f"Kit {steps[0].log.kit} on {where}", ""]
    for progress in steps:
        results = {case.name: progress.log.result(case.name) for case in progress.cases}
        counts = collections.Counter(result.outcome for result in results.values())
        totals = ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome if counts[outcome])
        lines.append(f"{progress.step.name:10}{progress.status():11}{progress.log.seconds:5.0f} s  {totals}")
        for name, result in results.items():
            if result.outcome not in (Outcome.PASSED, Outcome.NOT_RUN):
                lines.append(f"    {result.outcome.value}: {name}" + (f" ({result.reason})" if result.reason else ""))
    return "\n".join(lines) + "\n"


def run_steps(steps: list[Progress], kit: Kit, options: argparse.Namespace, deadline: float) -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())

    def limit(progress: Progress) -> float:
        return float(options.step_limit or progress.step.seconds)

    chosen = [progress for progress in steps if not options.steps or progress.step.name in options.steps]
    if options.retry:
        for progress in chosen:
            for case in progress.having(FAILURES | {Outcome.SKIPPED}):
                progress.log.add(case.name, Result(Outcome.NOT_RUN))
    unfinished = [progress for progress in chosen if progress.having(UNFINISHED)]
    # No step gets its time a second time before every unfinished one has had it once.
    rounds = 1 + min((progress.log.seconds // limit(progress) for progress in unfinished), default=0)
    for progress in unfinished:
        seconds = min(rounds * limit(progress) - progress.log.seconds, deadline - time.monotonic())
        if seconds <= 0 or stop.is_set():
            continue
        print(f"{progress.step.name}: {progress.step.what}", flush=True)
        run_cases(
            # An interrupted case may be one that hangs.
            progress.having({Outcome.NOT_RUN}) + progress.having({Outcome.INTERRUPTED}),
            kit,
            progress.log,
            jobs=options.jobs if progress.step.concurrent else 1,
            case_seconds=min(options.case_limit, 0.9 * limit(progress)),
            seconds=seconds,
            stop=stop,
        )
        (options.out / "summary.txt").write_text(summary(kit, steps))


def main() -> int:
    start = time.monotonic()
    parser = make_parser()
    options = parser.parse_intermixed_args()
    names = [step.name for step in STEPS]
    for name in set(options.steps) - set(names):
        parser.error(f"there is no step {name}, only {', '.join(names)}")
    if options.jobs is None:
        options.jobs = max(1, min(3, len(os.sched_getaffinity(0)) // 5))
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not (options.kit / "nccl_tests").is_file():
        parser.error(f"there is no kit in {options.kit}. Make it with ./run kit, and bring it here")
    gpus = 1 if options.simulate else machine.count_gpus()
    if gpus == 0:
        parser.error("nvidia-smi shows no GPU. --simulate needs none")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "summary.txt").touch()
    except OSError as error:
        parser.error(f"cannot write to {options.out}: {error.strerror}")

    kit = open_kit(options.kit, gpus, options.simulate)
    version = digest(kit.folder)
    steps = [Progress(step, step.cases(kit), Log(options.out / f"{step.name}.log", version)) for step in STEPS]
    run_steps(steps, kit, options, start + options.limit)

    text = summary(kit, steps)
    (options.out / "summary.txt").write_text(text)
    print(f"\n{text}\nThe logs are in {options.out}.")
    statuses = {progress.status() for progress in steps if not options.steps or progress.step.name in options.steps}
    return 1 if "FAILED" in statuses else 3 if "unfinished" in statuses else 0


if __name__ == "__main__":
    sys.exit(main())
