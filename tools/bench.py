#!/usr/bin/env python3
"""Races Host against each MPI that is installed, tuned, and reports each case against the one that did best."""
import argparse
import contextlib
import csv
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

BUILD = pathlib.Path("build")
PROGRAMS = BUILD / "tests/bench"
CORES = len(os.sched_getaffinity(0))
SKIPPED = 77  # the status of a program for which this NCCL cannot be simulated
LAYERS = ("rms_norm", "experts")  # their rivals are tutti's plain collectives
# Without these, MPI's temporary buffers are mapped and faulted in anew for every call.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def rivals(ranks):
    """Each MPI's name, and the command that starts the benchmark with it."""
    crowded = ranks > CORES
    open_mpi = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", str(ranks), "--mca", "oob_tcp_if_include", "lo"]
    open_mpi += ["--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"] if crowded else ["--bind-to", "core"]
    yield "Open MPI ob1", [*open_mpi, "--mca", "pml", "ob1", "--mca", "btl", "self,vader", PROGRAMS / "host_bench_openmpi"]
    if crowded:
        return  # the others spin, and take milliseconds
    ucx = ["--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any", "-x", "UCX_TLS=self,sm"]
    yield "Open MPI ucx", [*open_mpi, *ucx, PROGRAMS / "host_bench_openmpi"]
    if shutil.which("mpirun.mpich") and (PROGRAMS / "host_bench_mpich").exists():
        yield "MPICH", ["mpirun.mpich", "-np", str(ranks), "-bind-to", "core", "-genv", "UCX_TLS", "self,sm", PROGRAMS / "host_bench_mpich"]


def race(command, choices):
    """Runs one benchmark, whose rows show as progress, and returns them."""
    with tempfile.NamedTemporaryFile("r") as rows:
        subprocess.run([*command, *choices, "--csv", rows.name], env={**os.environ, **TUNED_MALLOC}, stdout=sys.stderr, check=True)
        return list(csv.DictReader(rows))


@contextlib.contextmanager
def busy_processes(count):
    """Keeps this many processes spinning. Each ends by itself if this one is killed."""
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def print_table(rows):
    columns = [("case", "case", "<25"), ("dtype", "dtype", "<9"), ("ranks", "ranks", ">5"), ("bytes", "bytes", ">10"),
               ("limit_us", "limit us", ">11"), ("tutti_us", "tutti us", ">11"), ("bus_gb_s", "bus GB/s", ">9"),
               ("rival", "best rival", "<24"), ("rival_us", "rival us", ">11"), ("ratio", "ratio", ">6"),
               ("fast_us", "fast path us", ">12"), ("fast_ratio", "ratio", ">6")]
    columns = [column for column in columns if any(row[column[0]] for row in rows)]
    print(*(format(title, layout) for _, title, layout in columns))
    for row in rows:
        figures = {key: f"{float(value):.2f}" for key, value in row.items() if value and key.endswith(("_us", "_s", "ratio"))}
        print(*(format(figures.get(key, row[key]), layout) for key, _, layout in columns))


def main():
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--sizes", help="such as 8,16K,64M (default: 8 B to 64 MiB)")
    parser.add_argument("--dtypes", help="float32 (the default), bfloat16, float16, or all")
    parser.add_argument("--collectives", default="all_reduce", help="all_reduce (the default), symmetric, reduce_scatter, broadcast, all_gather; "
                        "on Host also all_to_all, send, unaligned, group, last_dim, waiting, rms_norm, experts; or all")
    parser.add_argument("--ranks", default=[2], type=lambda text: [int(number) for number in text.split(",")], help="such as 2,4,8 (default: 2)")
    parser.add_argument("--rounds", help="how many rounds to take the median of (default: 15)")
    parser.add_argument("--busy", type=int, default=0, help="how many spinning processes to run beside the races with MPI (default: 0)")
    parser.add_argument("--csv", default=BUILD / "bench.csv", help="where to write the table (default: %(default)s)")
    parser.add_argument("--gpus", type=int, default=0, help="how many GPUs to race NCCL on (default: all)")
    parser.add_argument("--torch", action="store_true", help="race the torch.distributed back end against Gloo instead; takes --sizes and --rounds")
    options = parser.parse_args()
    common = [word for name in ("sizes", "dtypes", "rounds") if (value := getattr(options, name)) for word in (f"--{name}", value)]
    if options.torch:
        subprocess.run([".ci/check-torch", "--install-only"], check=True)
        subprocess.run(["build-torch-venv/bin/python", "python/bench/against_gloo.py", *common], check=True)
        return
    names = options.collectives.replace(" ", "").split(",")
    layers = ",".join(name for name in names if name in (*LAYERS, "all"))
    collectives = ",".join(name for name in names if name not in LAYERS)
    choices = [*common, "--collectives", collectives]

    best = {}
    for ranks in options.ranks:
        for name, command in rivals(ranks) if collectives else []:
            with busy_processes(options.busy):
                results = race([*command, "--rival", name], choices)
            for row in results:
                case = (row["case"], row["dtype"], row["ranks"], row["bytes"])
                best[case] = min(best.get(case, row), row, key=lambda result: float(result["ratio"]))
    rows = list(best.values())
    launch = [BUILD / "tools/tutti-run", "--no-label", "-n"]
    for ranks in options.ranks if layers else []:
        rows += race([*launch, str(ranks), PROGRAMS / "layers_bench"], [*common, "--collectives", layers])
    if options.gpus and collectives and (PROGRAMS / "nccl_bench").exists():
        rows += race([*launch, str(max(options.gpus, 2)), PROGRAMS / "nccl_bench"], choices)
    if not rows:
        sys.exit("No case has these options.")

    print("\nThe ratio is the rival's time over tutti's: above 1, tutti is faster.")
    print("The limit is one cache line from core to core below 4 KiB, and else one memcpy of the output.")
    print_table(rows)
    with open(options.csv, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys(), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {options.csv}.", flush=True)
    for program in (PROGRAMS / "overhead_bench", PROGRAMS / "overhead_bench_simulated"):
        if program.exists() and (result := subprocess.run([*launch, "2", program])).returncode != SKIPPED:
            result.check_returncode()


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:
        sys.exit(f"{failure.cmd[0]} failed with status {failure.returncode}.")
