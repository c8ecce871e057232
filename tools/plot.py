#!/usr/bin/env python3
"""Draws the table that ./run bench writes: one panel for each case, of its bus bandwidth and its limit.

usage: plot.py TABLE.csv PICTURE.svg [CASE...]    It needs Matplotlib (Debian's python3-matplotlib).
"""
import collections
import csv
import sys

import matplotlib.pyplot as plt

if len(sys.argv) < 3:
    sys.exit(__doc__)
table, picture, *wanted = sys.argv[1:]
panels = collections.defaultdict(list)
with open(table, newline="", encoding="utf-8-sig") as file:
    for row in csv.DictReader(file):
        rival = "best tuned MPI" if "MPI" in row["rival"] else row["rival"]
        if row["case"] in wanted or not wanted:
            panels[f"{row['case']}, {row['dtype']}, {row['ranks']} ranks", rival].append(row)
if not panels:
    sys.exit(f"{table} has no such case.")


def size_label(size):
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size >> 10 * power} {['B', 'KiB', 'MiB', 'GiB'][power]}"


plt.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})
columns = min(len(panels), 2)
lines = -(-len(panels) // columns)
figure, axes = plt.subplots(lines, columns, figsize=(4 + 4 * columns, 3.2 * lines), squeeze=False, layout="constrained")
for unused in axes.flat[len(panels):]:
    unused.remove()
for axis, ((title, rival), rows) in zip(axes.flat, panels.items()):
    sizes = [size_label(int(row["bytes"])) for row in rows]
    ours = [float(row["bus_gb_s"]) for row in rows]
    axis.plot(sizes, ours, "o-", color="#0b6e99", label="tutti")
    axis.plot(sizes, [speed / float(row["ratio"]) for speed, row in zip(ours, rows)], "s-", color="#888888", label=rival)
    if all(row.get("limit_us") for row in rows):
        limits = [speed * float(row["tutti_us"]) / float(row["limit_us"]) for speed, row in zip(ours, rows)]
        axis.plot(sizes, limits, ":", color="#444444", label="limit")
    for size, speed, row in zip(sizes, ours, rows):
        axis.annotate(f"{float(row['ratio']):.1f}×", (size, speed), xytext=(0, 7), textcoords="offset points", ha="center")
    axis.set(title=title, ylabel="bus bandwidth, GB/s", ylim=(0, axis.get_ylim()[1] * 1.1))
    axis.legend(frameon=False, loc="upper left")
figure.savefig(picture)
