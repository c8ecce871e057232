#!/usr/bin/env python3
"""Joins C++ files into one translation unit, which instantiates the templates that they share only once.

usage: batch.py OUTPUT FILE...

Each file gets a namespace of its own, so that its names clash with no other's. The headers therefore come first. A file
that must be at global scope comes last: one that opens a named namespace, specialises another's template, defines an
operator new or has a line that starts with `extern`, other than `extern "C"`.
"""
import os
import pathlib
import re
import sys

NEEDS_GLOBAL_SCOPE = re.compile(r'^(namespace [\w:]+ \{|struct \w+::|inline constexpr \S+ \w+::|extern (?!"C")|\S.*operator new)', re.MULTILINE)


def source(path):
    """The file's text, fit to be compiled from another folder."""

    def located(match):
        header = path.parent / match[1]
        return f'#include "{header.resolve()}"' if header.exists() else match[0]

    return re.sub(r'^#include "(.*)"', located, path.read_text(), flags=re.MULTILINE)


def headers(paths):
    """The files' #include lines, under their conditions."""
    lines = (line for path in paths for line in source(path).splitlines())
    return "".join(f"{line}\n" for line in lines if re.match(r"#(include|if|el|endif)", line))


def scoped(paths):
    """Each file in its order, with the line to put before it and the line to put after."""
    last = [path for path in paths if NEEDS_GLOBAL_SCOPE.search(path.read_text())]
    first = [path for path in paths if path not in last]
    return [(f"namespace file_{number} {{", path, "}") for number, path in enumerate(first)] + [("", path, "") for path in last]


if __name__ == "__main__":
    output, *files = (pathlib.Path(name).resolve() for name in sys.argv[1:])
    bodies = (f'{before}\n#include "{path}"\n{after}\n' for before, path, after in scoped(files))
    text = headers(files) + "".join(bodies)
    # With relative paths a compiler cache serves every checkout.
    output.write_text(re.sub(r'(?<=#include ")/.*(?=")', lambda path: os.path.relpath(path[0], output.parent), text))
