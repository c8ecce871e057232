#!/usr/bin/env python3
"""Trains a small transformer on dp = 2, pp = 2 and tp = 2, and checks every run against one rank.

With --mesh, it makes one run of your choice instead.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOLERANCE = 1e-3  # of a loss; the meshes differ in the order of their float32 sums
SCHEDULES = {
    "gpipe": ("gpipe", 1),
    "one_f_one_b": ("one_f_one_b", 1),
    "interleaved": ("one_f_one_b", 2),
    "zero_bubble": ("zero_bubble", 1),
}
Losses = dict[int, float]


@dataclass
class Mesh:
    dp: int = 1
    pp: int = 1
    tp: int = 1

    def __str__(self) -> str:
        return f"dp = {self.dp}, pp = {self.pp}, tp = {self.tp}"


def parse_mesh(text: str) -> Mesh:
    extents = text.split(",")
    choices = (("1", "2", "4", "8"), ("1", "2", "3", "4"), ("1", "2", "4"))
    if len(extents) != len(choices) or any(e.strip() not in c for e, c in zip(extents, choices, strict=True)):
        raise argparse.ArgumentTypeError("dp must divide 8, pp be at most 4, and tp divide 4, as in 2,2,2")
    return Mesh(*map(int, extents))


@dataclass
class Trainer:
    build: Path
    steps: int
    lines_between_reports: int = 10

    def run(self, mesh: Mesh, schedule: str, *more: object, is_killed: bool = False) -> Losses:
        print(f"\n{mesh}, {schedule}", flush=True)
        command = [
            *(self.build / "tools/tutti-run", "--no-label", "-n", mesh.dp * mesh.pp * mesh.tp),
            *(self.build / "examples/training/train", HERE / "text.txt", mesh.pp, mesh.tp),
            *(*SCHEDULES[schedule], self.steps, *more),
        ]
        losses: Losses = {}
        errors = subprocess.DEVNULL if is_killed else None
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True) as job:
            for line in job.stdout or ():
                _, step, _, loss, *_ = line.split()
                losses[int(step)] = float(loss)
                if len(losses) == 1 or int(step) % self.lines_between_reports == 0:
                    print(f"  {line}", end="", flush=True)
        if (job.returncode != 0) != is_killed:
            sys.exit(f"The run ended with status {job.returncode}.")
        return losses


def compare(losses: Losses, expected: Losses, tolerance: float, peer: str) -> None:
    if not losses or max(losses) != max(expected):
        sys.exit("The run did not reach the last step.")
    differences = [abs(loss - expected[step]) for step, loss in losses.items()]
    print(f"  Its losses differ from {peer} by at most {max(differences):.1e}; the tolerance is {tolerance:g}.")
    if not all(difference <= tolerance for difference in differences):
        sys.exit("They do not match.")


def check_all(trainer: Trainer) -> None:
    if subprocess.call([trainer.build / "examples/training/check_gradients"]):
        sys.exit(1)
    alone = trainer.run(Mesh(), "one_f_one_b")
    if not alone[trainer.steps] < 0.75 * alone[1]:
        sys.exit("The loss has not fallen by a quarter.")
    mesh = Mesh(2, 2, 2)
    for schedule in SCHEDULES:
        compare(trainer.run(mesh, schedule), alone, TOLERANCE, "one rank's")

    with tempfile.TemporaryDirectory() as folder:
        reached = max(trainer.run(mesh, "one_f_one_b", folder, trainer.steps // 2, is_killed=True))
        print(f"  A rank was killed after step {reached}. The run resumes on another mesh.")
        resumed = trainer.run(Mesh(1, 3, 4), "zero_bubble", folder)
    if min(resumed, default=1) == 1:
        sys.exit("The run did not resume from a checkpoint.")
    compare(resumed, alone, TOLERANCE, "one rank's")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run train", description=__doc__)
    parser.add_argument("--mesh", type=parse_mesh, metavar="DP,PP,TP", help="the ranks along each axis")
    parser.add_argument("--schedule", choices=SCHEDULES, help="with --mesh (default: one_f_one_b)")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="with --mesh: save there, and resume from there")
    parser.add_argument("--steps", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--build", type=Path, default=HERE.parents[1] / "build", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.mesh:
        folder = [options.checkpoint] if options.checkpoint else []
        Trainer(options.build, options.steps, 1).run(options.mesh, options.schedule or "one_f_one_b", *folder)
    elif options.schedule or options.checkpoint:
        parser.error("--schedule and --checkpoint need --mesh")
    elif options.steps < 40:
        parser.error("the checks need at least 40 steps, so that a save has ended before the kill")
    else:
        check_all(Trainer(options.build, options.steps))


if __name__ == "__main__":
    main()
