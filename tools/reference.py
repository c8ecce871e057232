#!/usr/bin/env python3
"""Writes docs/reference/ from the headers' /// comments. Doxygen finds the public names.

usage: tools/reference.py [--check]

It fails if a public name has no comment. With --check it writes nothing, and also fails if the pages are out of date.
"""
import collections
import dataclasses
import itertools
import pathlib
import re
import subprocess
import sys
import tempfile
import textwrap
from xml.etree import ElementTree

TOP = pathlib.Path(__file__).resolve().parents[1]
DOXYFILE = """
INPUT = include/tutti
RECURSIVE = YES
FILE_PATTERNS = *.hpp *.cuh
EXTENSION_MAPPING = cuh=C++
EXCLUDE_SYMBOLS = tutti::detail tutti::detail::*
EXCLUDE_PATTERNS = *_impl.hpp
MACRO_EXPANSION = YES
EXPAND_ONLY_PREDEF = YES
PREDEFINED = DLPACK_MAJOR_VERSION TUTTI_INLINE= TUTTI_INSTANTIATE(x)= TUTTI_BEGIN_ROW_KERNELS= TUTTI_END_ROW_KERNELS=
EXTRACT_ALL = YES
GENERATE_HTML = NO
GENERATE_LATEX = NO
GENERATE_XML = YES
XML_PROGRAMLISTING = NO
"""
# Each page's name, title and the starts of its headers' paths. The last takes the rest.
PAGES = [
    ("collectives", "Collectives", ("collectives/",)),
    ("comm", "Communicators, groups and work", ("comm/",)),
    ("core", "Buffers, dtypes and errors", ("core/",)),
    ("dlpack", "DLPack tensors", ("memory/any_view.hpp", "dlpack.hpp")),
    ("memory", "Arrays and the pool", ("memory/",)),
    ("sharding", "Sharding", ("sharding/",)),
    ("launch", "Options, launching and testing", ("bootstrap/", "catch2.hpp")),
    ("parallel", "Model parallelism and batching", ("objects/", "parallel/", "parameters/")),
    ("layers", "Layers", ("layers/",)),
    ("training", "Training", ("training/",)),
    ("checkpoint", "Checkpoints", ("checkpoint",)),
    ("backends", "Back ends and the GPU fast path", ("",)),
]
NOTICE = "<!-- ./run docs writes this page from the headers' comments. -->\n"


@dataclasses.dataclass(order=True)
class Entry:
    header: str
    line: int
    name: str
    kind: str
    comment: str
    code: str
    members: list


def comment_at(lines, first, number):
    """The /// lines above a declaration, or the ///< beside it. Doxygen's own copy of them loses punctuation."""
    above = itertools.takewhile(lambda line: line.lstrip().startswith("//"), reversed(lines[:first]))
    words = [line.strip().removeprefix("///").strip() for line in reversed(list(above)) if "///" in line]
    return " ".join(words) or lines[number - 1].partition("///<")[2].strip()


def declaration_at(path, number, kind):
    """The comment, and the declaration as the header spells it, without a function's body or a class's members."""
    source = re.sub(r"TUTTI_INLINE ([^;{]*)", lambda match: match[1].replace("\n" + " " * 13, "\n"), (TOP / path).read_text()).splitlines()
    lines = [re.sub(r"\s*(?<!/)//(?!/<).*" if kind == "enum" else r"\s*//.*", "", line) for line in source]
    first = number - 1
    while not re.search(r"^\s*(public:|#.*)?$|[;{}]$", lines[first - 1]) or lines[first - 1].lstrip().startswith("requires"):
        first -= 1
    indent = len(lines[first]) - len(lines[first].lstrip())
    text = "\n".join(line.removeprefix(" " * indent) for line in lines[first:])
    ends = {"function": ("{", " : "), "friend": ("{",), "class": ("{",), "struct": ("{",)}.get(kind, ())
    depth = 0
    for token in re.finditer(r"requires requires\([^{]*\{[^}]*\}| : |[(){};]", text):
        if depth == 0 and token[0] in (";", *ends):
            text = text[: token.start()]
            break
        depth += {"(": 1, "{": 1, ")": -1, "}": -1}.get(token[0], 0)
    if kind in ("variable", "typedef", "concept"):
        text = re.sub(r" =\s[^;]*detail::.*", " = /* unspecified */", text, flags=re.DOTALL)
    return comment_at(source, first, number), re.sub(r"\[\[gnu::.*?\]\] | : detail::.*", "", text).rstrip() + ";"


def entry_of(element, name):
    location, kind = element.find("location"), element.get("kind")
    path, line = location.get("file"), int(location.get("line"))
    return Entry(path.removeprefix("include/tutti/"), line, name, kind, *declaration_at(path, line, kind), [])


def members_of(compound):
    for member in compound.iter("memberdef"):
        if member.get("prot") == "public" and (member.get("kind") != "friend" or "operator" in member.findtext("name")):
            entry = entry_of(member, member.findtext("name"))
            unusable = "= delete" in entry.code or "detail::" in entry.code.partition(f"{entry.name}(")[2].partition(")")[0]
            is_guide = re.search(rf"\) -> {re.escape(entry.name)}<", entry.code)
            if entry.comment or not (unusable or is_guide or entry.name.startswith("~") or "&&) noexcept" in entry.code):
                yield entry


def public_entries():
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.run(["doxygen", "-"], input=f"{DOXYFILE}OUTPUT_DIRECTORY = {folder}", cwd=TOP, text=True, capture_output=True)
        if run.returncode != 0:
            sys.exit(run.stderr)
        for path in pathlib.Path(folder, "xml").glob("*tutti*.xml"):
            compound = ElementTree.parse(path).find("compounddef")
            name = compound.findtext("compoundname")
            if name == "tutti":
                yield from members_of(compound)
            elif compound.get("kind") in ("class", "struct", "concept") and compound.get("prot", "public") == "public":
                entry = entry_of(compound, name.removeprefix("tutti::"))
                entry.members = sorted(members_of(compound))
                if "<" not in name:  # a specialisation adds no name
                    yield entry


def without_contract(entries, scope=""):
    """An overload may lean on an earlier one's comment, a constructor on its class's, and `end` on `begin`'s."""
    explained = {scope.split("::")[-2]} if scope else set()
    for entry in entries:
        if entry.comment:
            explained |= {entry.name, "end"} if entry.name == "begin" else {entry.name}
        elif entry.name not in explained and "= default" not in entry.code:
            yield f"include/tutti/{entry.header}:{entry.line}: {scope}{entry.name} has no /// contract"
        yield from without_contract(entry.members, f"{entry.name}::")


def name_antecedents(entries):
    """A comment may lean on the declaration before it, which the alphabet puts elsewhere if it has another name."""
    for earlier, entry in zip(entries, entries[1:]):
        if earlier.header == entry.header and earlier.name != entry.name:
            entry.comment = re.sub(r"^The same\b,?", f"Like `{earlier.name}`,", entry.comment)
            entry.comment = re.sub(r"^The reverse:", f"The reverse of `{earlier.name}`:", entry.comment)


def prose(comment):
    """Outside code, Markdown would take these for markup."""
    return re.sub(r"`[^`]*`|([<*\[])", lambda match: f"\\{match[1]}" if match[1] else match[0], comment)


def section_of(name, entries):
    headers = dict.fromkeys(entry.header for entry in entries)
    parts = [f"## {name}", ", ".join(f"[{header}](../../include/tutti/{header})" for header in headers)]
    for entry in entries:
        code = entry.code
        if entry.members:
            body = []
            for member in entry.members:
                body += [""] * bool(body and member.comment and member.kind != "variable")
                body += [f"/// {line}" for line in textwrap.wrap(member.comment, 104, break_on_hyphens=False)] + member.code.splitlines()
            opening = code.removesuffix(";") + (" {\n public:\n" if entry.kind == "class" else " {\n")
            code = opening + "".join(f"  {line}".rstrip() + "\n" for line in body) + "};"
        parts += [prose(entry.comment)] * bool(entry.comment) + [f"```c++\n{code}\n```"]
    return "\n\n".join(parts).replace("```\n\n```c++\n", "")


def pages_of(entries):
    grouped = {page: collections.defaultdict(list) for page, _, _ in PAGES}
    for entry in entries:
        grouped[next(page for page, _, starts in PAGES if entry.header.startswith(starts))][entry.name].append(entry)
    index = [
        "# API reference",
        "All names are in `tutti::`. A trailing `Site` is the caller's file and line, for error messages; leave it out.\n"
        "Whatever is in `tutti::detail` may change. The [manual](../../README.md#manual) shows the calls in use.",
    ]
    for page, title, _ in PAGES:
        names = sorted(grouped[page], key=str.lower)
        index += [f"## [{title}]({page}.md)", ",\n".join(f"[{name}]({page}.md#{re.sub('[^a-z0-9_]', '', name.lower())})" for name in names)]
        yield f"{page}.md", [f"# {title}", "[All names](README.md)", *(section_of(name, grouped[page][name]) for name in names)]
    yield "README.md", index


def main(arguments):
    if arguments not in ([], ["--check"]):
        return __doc__
    entries = sorted(public_entries())
    name_antecedents(entries)
    problems = list(without_contract(entries))
    for name, parts in pages_of(entries):
        path, text = TOP / "docs/reference" / name, NOTICE + "\n\n".join(parts) + "\n"
        if not arguments:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            problems.append(f"docs/reference/{name} is out of date; run ./run docs")
    return "\n".join(problems) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
