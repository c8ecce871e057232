"""Runs the distributed tests that ship inside PyTorch on Gloo and on tutti, and compares the outcomes.

It fails if a test passes on Gloo but not on tutti, unless EXCEPTIONS has it.
"""

import argparse
import collections
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from pathlib import Path

import ranks  # noqa: F401

EXCEPTIONS = {
    "test_monitored_barrier_": "they expect Gloo's messages, and dist.monitored_barrier refuses any other back end",
    "test_ddp_logging_data_cpu": "it expects the back end's name in a log, where PyTorch calls every plug-in 'custom'",
}


class TreatedAsGloo(str):
    """A back end's name for the tests that choose their steps by comparing it with the names that they know."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in ("gloo", str(self))


def load_suite(size: int) -> type[unittest.TestCase]:
    """Its decorators read the back end's name at import. They see Gloo's, so both back ends get the same tests."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(size), INIT_METHOD="file://")
    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self) -> None:
            super().setUp()
            distributed_test.INIT_METHOD = f"file://{os.environ['TEMP_DIR']}/init_dir/again"
            self._start_processes(multiprocessing.get_context("fork").Process)

    distributed_test.PROFILING_SUPPORTED_BACKENDS.append("tutti")
    distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("tutti")
    return Suite


def run(suite: type[unittest.TestCase], name: str, backend: str) -> tuple[str, str]:
    """Returns the outcome, and what the test printed or why it was skipped."""
    os.environ["BACKEND"] = backend
    sys.modules["torch.testing._internal.distributed.distributed_test"].BACKEND = TreatedAsGloo(backend)
    result = unittest.TestResult()
    with tempfile.NamedTemporaryFile() as log:
        saved = [os.dup(stream) for stream in (1, 2)]
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        try:
            unittest.TestSuite([suite(name)]).run(result)
        finally:
            sys.stdout.flush()
            for stream, original in enumerate(saved, 1):
                os.dup2(original, stream)
                os.close(original)
        output = Path(log.name).read_text() + "".join(text for _, text in result.errors + result.failures)
    if result.skipped:
        return "skipped", result.skipped[0][1]
    return "passed" if result.wasSuccessful() else "failed", output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tests' names")
    parser.add_argument("--ranks", type=int, default=8, help="with fewer than 8, some tests are skipped")
    options = parser.parse_args()
    suite = load_suite(options.ranks)
    counts = collections.Counter()
    has_failed = False
    for name in filter(re.compile(options.pattern).search, unittest.TestLoader().getTestCaseNames(suite)):
        (gloo, _), (tutti, output) = run(suite, name, "gloo"), run(suite, name, "tutti")
        counts[gloo, tutti] += 1
        reason = next((why for start, why in EXCEPTIONS.items() if name.startswith(start)), "")
        differs = gloo == "passed" and tutti != "passed"
        note = output if tutti == "skipped" else reason if differs else ""
        print(f"{name}: {gloo} on Gloo, {tutti} on tutti{f' ({note})' if note else ''}", flush=True)
        if differs and not reason:
            has_failed = True
            print(output, flush=True)
    for (gloo, tutti), count in sorted(counts.items()):
        print(f"{count} {gloo} on Gloo and {tutti} on tutti")
    sys.exit(has_failed or counts["passed", "passed"] == 0)


if __name__ == "__main__":
    main()
