#!/usr/bin/env python3
"""Draws the manual's pictures of the collectives into docs/pictures/.

usage: tools/draw.py [--check]

The background is transparent, and every colour can be read on white and on black. With --check it writes nothing, and
fails if the pictures are out of date.
"""
import pathlib
import sys

FOLDER = pathlib.Path(__file__).resolve().parents[1] / "docs/pictures"
FILLS = {"a": "#8ec5f5", "b": "#f7b964", "c": "#8fd9b6", "+": "#d3bdf2"}  # by the rank that a value comes from
INK, GREY = "#1b1f24", "#737d89"
RANKS = "abc"
CELL, ROW, LEFT, ARROW = 27, 24, 50, 30


def label(x, y, words, colour, anchor="middle"):
    return f'<text x="{x:g}" y="{y:g}" fill="{colour}" text-anchor="{anchor}">{words}</text>'


def width_of(cell):
    return CELL * (1 if "+" not in cell else 2 if len(cell) <= 5 else 3)


def cells(x, y, row):
    for cell in row:
        fill = FILLS["+" if "+" in cell else cell[0]]
        yield f'<rect x="{x}" y="{y}" width="{width_of(cell) - 2}" height="{ROW - 3}" rx="3" fill="{fill}"/>'
        yield label(x + width_of(cell) / 2 - 1, y + 15, cell, INK)
        x += width_of(cell)


def arrow(x, y):
    return f'<path d="M{x} {y:g}h18m-6 -5l6 5l-6 5" fill="none" stroke="{GREY}" stroke-width="1.8"/>'


def svg(width, height, shapes):
    head = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *shapes, "</svg>\n"])


def collective(before, after):
    """A row for each rank: its input, then its output."""
    middle = LEFT + CELL * max(3, *map(len, before))
    shapes = [arrow(middle + 5, ROW * 1.5 - 1)]
    for rank, (given, received) in enumerate(zip(before, after)):
        y = rank * ROW + 1
        shapes += [label(2, y + 15, f"rank {rank}", GREY, "start"), *cells(LEFT, y, given), *cells(middle + ARROW, y, received)]
    return svg(middle + ARROW + CELL * max(3, *map(len, after)), 3 * ROW, shapes)


def along_dimensions():
    """Two ranks' matrices of 2 by 2, joined along each dimension."""
    a, b = ([[f"{rank}{2 * row + column}" for column in range(2)] for row in range(2)] for rank in "ab")
    matrices = [(0, "rank 0", a), (62, "rank 1", b), (150, "Dim{0}", a + b), (222, "Dim{1}", [x + y for x, y in zip(a, b)])]
    shapes = [arrow(122, 18 + ROW - 1)]
    for x, title, rows in matrices:
        shapes.append(label(x + len(rows[0]) * CELL / 2, 12, title, GREY))
        shapes += [shape for number, row in enumerate(rows) for shape in cells(x, 18 + number * ROW, row)]
    return svg(222 + 4 * CELL, 18 + 4 * ROW, shapes)


def pictures():
    one_each = [[rank] for rank in RANKS]
    parts = [[f"{rank}{part}" for part in range(3)] for rank in RANKS]
    columns = [list(column) for column in zip(*parts)]
    uneven = [["a0"], ["b0", "b1", "b2"], ["c0", "c1"]]
    total, joined = ["+".join(RANKS)], list(RANKS)
    return {
        "all_reduce": collective(one_each, [total] * 3),
        "reduce": collective(one_each, [total, [], []]),
        "broadcast": collective([["a"], [], []], [["a"]] * 3),
        "all_gather": collective(one_each, [joined] * 3),
        "gather": collective(one_each, [joined, [], []]),
        "reduce_scatter": collective(parts, [["+".join(column)] for column in columns]),
        "scatter": collective([parts[0], [], []], [[part] for part in parts[0]]),
        "all_to_all": collective(parts, columns),
        "send_recv": collective([["a"], [], []], [[], [], ["a"]]),
        "all_gather_v": collective(uneven, [sum(uneven, [])] * 3),
        "along": along_dimensions(),
    }


def main(arguments):
    if arguments not in ([], ["--check"]):
        return __doc__
    stale = []
    for name, picture in pictures().items():
        path = FOLDER / f"{name}.svg"
        if not arguments:
            path.write_text(picture)
        elif not path.exists() or path.read_text() != picture:
            stale.append(f"docs/pictures/{path.name} is out of date; run ./run docs")
    return "\n".join(stale) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
