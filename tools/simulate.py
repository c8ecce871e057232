#!/usr/bin/env python3
"""Builds a tutti::Nccl program with a host compiler, and runs it on real NCCL's host code over simulated GPUs.

It returns the program's status, or the compiler's. CXX, CPPFLAGS, CXXFLAGS and LDFLAGS apply, and
TUTTI_SIMULATE is defined. The program is built again when it, a header of it or those variables change.
"""

import argparse
import contextlib
import fcntl
import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

TOP = Path(__file__).resolve().parents[1]
BUILD = TOP / "build"
SIMULATOR = BUILD / "tests/support/simulator/libsimulator.a"
GROUP_NAMES = SIMULATOR.with_name("libsimulator_group_names.a")


def ranks(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a number of ranks")
    return int(text)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run simulate",
        usage="%(prog)s FILE.cpp [-n RANKS] [-- ARGUMENT...]",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("source", type=Path, metavar="FILE.cpp")
    parser.add_argument("-n", type=ranks, metavar="RANKS", help="start it under tutti-run; else it is one process")
    parser.add_argument("--no-label", action="store_true", help="with -n, do not put the rank before each line")
    parser.add_argument("--check-usage", action="store_true", help=argparse.SUPPRESS)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options, unknown = parser.parse_known_args(arguments[:end])
    if unknown:
        parser.error(f"unknown arguments: {shlex.join(unknown)}. The program's own go after --")
    if not options.source.is_file():
        parser.error(f"there is no file {options.source}")
    options.arguments = arguments[end + 1 :]
    try:
        for name in ("CXX", "CPPFLAGS", "CXXFLAGS", "LDFLAGS"):
            setattr(options, name, shlex.split(os.environ.get(name, "")))
    except ValueError as error:
        parser.error(f"{name}: {error}")
    return options


def include_flags() -> list[str]:
    """For tutti with its kernels on host threads, for the simulator's CUDA and NCCL, and for JSON."""
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    simulator = next(entry for entry in commands if f"{SIMULATOR.name}.p" in entry["output"])
    cuda = [flag for flag in shlex.split(simulator["command"]) if flag.startswith("-isystem")]
    found = subprocess.run(["pkg-config", "--cflags", "nlohmann_json"], capture_output=True, text=True, check=False)
    folders = [TOP / "tests/support/variants/host-kernel", TOP / "include", BUILD / "nccl-include"]
    return [*(f"-I{folder}" for folder in folders), f"-idirafter{TOP / 'tests'}", *cuda, *shlex.split(found.stdout)]


def build_command(options: argparse.Namespace) -> list[str]:
    compiler = [*(options.CXX or ["c++"]), "-std=c++20", "-O1", "-pthread", "-DTUTTI_SIMULATE", *include_flags()]
    libraries = ["-Wl,--whole-archive", str(SIMULATOR), "-Wl,--no-whole-archive", str(GROUP_NAMES), "-ldl"]
    source = ["-xc++", str(options.source), "-xnone"]
    return [*compiler, *options.CPPFLAGS, *options.CXXFLAGS, *source, *libraries, *options.LDFLAGS]


def prerequisites(rule: str) -> list[Path]:
    """The files that a rule for make lists."""
    words = re.findall(r"(?:\\[ #]|\S)+", rule.replace("\\\n", " ").partition(":")[2])
    return [Path(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")) for word in words]


def fingerprint(depfile: Path) -> str:
    inputs = [*prerequisites(depfile.read_text()), SIMULATOR, GROUP_NAMES]
    return repr([(str(path), path.stat().st_mtime_ns, path.stat().st_size) for path in inputs])


def build(options: argparse.Namespace) -> Path:
    command = build_command(options)
    folder = BUILD / "simulate" / hashlib.sha256(repr([Path.cwd(), command]).encode()).hexdigest()[:16]
    program, depfile, stamp = folder / "bin" / str(options.source.stem), folder / "depfile", folder / "stamp"
    program.parent.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.suppress(FileNotFoundError):
            if program.exists() and stamp.read_text() == fingerprint(depfile):
                return program
        stamp.unlink(missing_ok=True)
        print(f"Compiling {options.source}", file=sys.stderr)
        try:
            status = subprocess.call([*command, "-MD", "-MT", "program", "-MF", depfile, "-o", program])
        except OSError as error:
            sys.exit(f"Cannot run the compiler {command[0]}: {error.strerror}.")
        if status:
            sys.exit(status)
        stamp.write_text(fingerprint(depfile))
    return program


def main() -> None:
    options = parse(sys.argv[1:])
    if options.check_usage:
        return
    command = [str(build(options)), *options.arguments]
    if options.n:
        command = [str(BUILD / "tools/tutti-run"), *["--no-label"] * options.no_label, "-n", str(options.n), *command]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
