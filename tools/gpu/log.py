"""A step's log. It is only appended to, and its marked lines are all that a later run resumes from."""

import enum
import re
from dataclasses import dataclass
from pathlib import Path

MARK = "=== "
OUTPUT_BYTES = 100_000  # kept from each end of a case's output


class Outcome(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    SKIPPED = "skipped"
    INTERRUPTED = "interrupted"  # by the step's limit, the run's limit or a signal, so it is run again
    NOT_RUN = "not run"


FAILURES = {Outcome.FAILED, Outcome.TIMED_OUT}
UNFINISHED = {Outcome.INTERRUPTED, Outcome.NOT_RUN}


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    reason: str = ""


class Log:
    """Lines that another kit wrote stay in the file, but do not count."""

    def __init__(self, path: Path, kit: str) -> None:
        self.path = path
        self.kit = kit
        self.results: dict[str, Result] = {}
        self.seconds = 0.0  # that the step has run, in all runs
        text = path.read_text(errors="replace") if path.exists() else ""
        for outcome, seconds, case, reason in re.findall(rf"^{MARK}(.*)\t{kit}\t([\d.]+)\t(.*)\t(.*)\n", text, re.M):
            self.results[case] = Result(Outcome(outcome), reason)
            self.seconds = float(seconds)

    def result(self, case: str) -> Result:
        return self.results.get(case, Result(Outcome.NOT_RUN))

    def add(self, case: str, result: Result, command: str = "", output: bytes = b"") -> None:
        if len(output) > 2 * OUTPUT_BYTES:
            output = output[:OUTPUT_BYTES] + b"\n[...]\n" + output[-OUTPUT_BYTES:]
        self.results[case] = result
        fields = [result.outcome.value, self.kit, f"{self.seconds:.3f}", case, result.reason]
        with self.path.open("ab") as file:
            if command:
                file.write(f"\n$ {command}\n".encode() + output)
            file.write(("\n" + MARK + "\t".join(fields) + "\n").encode())
