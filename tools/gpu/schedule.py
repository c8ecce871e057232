"""Runs a step's cases within their time limits."""

import re
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from log import Log, Outcome, Result
from steps import SKIP_STATUS, Case, Kit

SUPERVISE = [sys.executable, str(Path(__file__).with_name("supervise.py"))]
CATCH2_SKIP = re.compile(r"SKIPPED:\s+(?:explicitly with message:\s+)?(.*(?:\n  .*)*)")
CATCH2_3_SKIP_STATUS = 4


class RunningCase:
    def __init__(self, case: Case, kit: Kit) -> None:
        self.case = case
        self.simulated = kit.simulated
        self.start = time.monotonic()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 (finish closes it)
        self.process = subprocess.Popen(
            SUPERVISE + case.command,
            env=kit.environment | case.environment,
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def seconds(self) -> float:
        return time.monotonic() - self.start

    def judge(self, status: int, output: str) -> Result:
        if self.simulated and status == SKIP_STATUS:
            return Result(Outcome.SKIPPED, " ".join(output.split())[:300])
        if status != 0 and self.case.skip_if_it_says and self.case.skip_if_it_says in output:
            return Result(Outcome.SKIPPED, self.case.skip_if_it_says)
        if self.case.fails_if_it_says and self.case.fails_if_it_says in output:
            return Result(Outcome.FAILED, self.case.fails_if_it_says)
        if status in (0, CATCH2_3_SKIP_STATUS) and "FAILED" not in output and (skip := CATCH2_SKIP.search(output)):
            return Result(Outcome.SKIPPED, " ".join(skip[1].split()))
        return Result(Outcome.FAILED, f"status {status}") if status else Result(Outcome.PASSED)

    def finish(self, log: Log, stopped_as: Outcome | None = None) -> None:
        """Waits for its end, and logs it."""
        status = self.process.wait()
        with self.output:
            self.output.seek(0)
            output = self.output.read()
        result = Result(stopped_as) if stopped_as else self.judge(status, output.decode(errors="replace"))
        log.add(self.case.name, result, shlex.join(self.case.command), output)
        print(f"  {result.outcome.value:12}{self.seconds():6.1f} s  {self.case.name}", flush=True)


def run_cases(
    cases: list[Case], kit: Kit, log: Log, *, jobs: int, case_seconds: float, seconds: float, stop: threading.Event
) -> None:
    """Runs `jobs` cases at a time, until all have ended, `seconds` have passed or `stop` is set."""
    start, earlier = time.monotonic(), log.seconds
    waiting = list(cases)
    running: list[RunningCase] = []
    while waiting or running:
        elapsed = time.monotonic() - start
        log.seconds = earlier + elapsed
        for active in list(running):
            if active.process.poll() is not None:
                active.finish(log)
            elif active.seconds() >= case_seconds:
                active.process.terminate()
                active.finish(log, Outcome.TIMED_OUT)
            else:
                continue
            running.remove(active)
        if elapsed >= seconds or stop.is_set():
            break
        while waiting and len(running) < jobs:
            case = waiting.pop(0)
            if case.skip:
                log.add(case.name, Result(Outcome.SKIPPED, case.skip))
            else:
                running.append(RunningCase(case, kit))
        time.sleep(0.02)
    for active in running:
        active.process.terminate()
    for active in running:
        active.finish(log, Outcome.INTERRUPTED)
