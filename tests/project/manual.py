#!/usr/bin/env python3
"""Checks the manual against the source: its variables, limits and pictures, its index, and its links to headings."""
import pathlib
import re
import subprocess
import sys

HEADERS = pathlib.Path("include/tutti")
SETTINGS = pathlib.Path("docs/variables-and-limits.md")
UNITS = {"": 1, "bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def variables():
    """Any string in capitals that the headers hold counts as one, apart from safetensors' dtypes and MPI's functions."""
    sources = (path.read_text() for top in (HEADERS, pathlib.Path("tools/tutti-run")) for path in top.rglob("*.*") if path.name != "stored_type.hpp")
    read = {name for text in sources for name in re.findall(r'"(RANK|(?!MPI_[A-Z][a-z])[A-Z]{2,}_\w+)"', text)}
    section = SETTINGS.read_text().partition("## Limits")[0]
    listed = set(re.findall(r"`([A-Z]{3,}\w*)`", section))
    yield from (f"{SETTINGS} lacks the variable {name}" for name in sorted(read - listed))
    yield from (f"{SETTINGS} lists {name}, which no header reads" for name in sorted(listed - read))


def limits():
    for row in re.findall(r"^\| (?!What).*", SETTINGS.read_text().partition("## Limits")[2], re.MULTILINE):
        stated = re.search(r"\| ([\d,]+) (\w*) ?<!-- (\S+) (\w+) -->", row)
        defined = stated and re.search(rf"\b{stated[4]} = (?:\S+\{{)?([\d']+)\}}?(?: << (\d+))?;", (HEADERS / stated[3]).read_text())
        if not defined:
            yield f"{SETTINGS} has a limit that names no constant: {row}"
        elif int(stated[1].replace(",", "")) * UNITS[stated[2]] != int(defined[1].replace("'", "")) << int(defined[2] or 0):
            yield f"{SETTINGS} says {stated[1]} {stated[2]}, but {stated[3]} has {defined[0]}"


def index():
    manual = pathlib.Path("README.md").read_text().partition("## Manual")[2]
    yield from (f"The README's index lacks {page}" for page in pathlib.Path("docs").glob("*.md") if f"({page})" not in manual)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links_to_headings():
    for page in [pathlib.Path("README.md"), *pathlib.Path("docs").rglob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#([^)]+)\)", prose_of(page)):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE) if target.exists() else []
            if anchor not in (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings):
                yield f"{page} links to {name}#{anchor}, which is no heading"


def pictures():
    drawn = subprocess.run([sys.executable, "tools/draw.py", "--check"], capture_output=True, text=True)
    yield from drawn.stderr.splitlines()


sys.exit("\n".join([*variables(), *limits(), *index(), *links_to_headings(), *pictures()]) or 0)
