#!/usr/bin/env python3
"""What `memprobe run` costs, with `--leaks` and with `--overhead`, beside the program alone and under memray.

With the argument `overhead`, it prints only that table.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import BINARY, ROOT, print_header, print_row

TURNS = 5
MOST_MEMORY = 1.4


class Work(NamedTuple):
    title: str
    arguments: list[str]
    most_time: float
    most_leaks_time: float
    most_peak_time: float


class Cost(NamedTuple):
    seconds: float
    peak_mib: float


def workload(
    title: str, name: str, steps: int, threads: int, most_times: tuple[float, ...] = (1.15, 1.05, 1.05)
) -> Work:
    arguments = [str(ROOT / "bench/workloads.py"), name, str(steps), str(threads)]
    return Work(f"{title}, {steps:,} steps, {threads} thread{'s' * (threads > 1)}", arguments, *most_times)


WORK = [
    *(workload("ResNet-18 inference", "resnet_inference", 10, threads) for threads in (1, 2)),
    *(workload("ResNet-18 training", "resnet_training", 4, threads) for threads in (1, 2)),
    *(workload("A small transformer's training", "transformer_training", 10, threads) for threads in (1, 2)),
    workload("A small transformer's training", "transformer_training", 100, 1),
    *(workload("A tiny MLP's training", "tiny_mlp", steps, 1, (2, 2, 1.6)) for steps in (5_000, 50_000)),
    Work("`python -c 'import torch'`", ["-c", "import torch"], 1.2, 1.3, 1.3),
]


def library(title: str, name: str, steps: int) -> tuple[str, list[str], float]:
    return (
        title,
        [str(ROOT / "bench/library_workloads.py"), name, str(steps)],
        1.25 if name.startswith(("numba", "opencv")) else 1.5,
    )


OFTEN_ALLOCATING = [
    ("A tiny MLP's training", [str(ROOT / "bench/workloads.py"), "tiny_mlp", "5000", "1"], 1.25),
    library("numba: compiling and running a loop", "numba_compiling", 3),
    library("OpenCV: contours and ORB features", "opencv_features", 15),
    library("scikit-learn: DBSCAN and k-means", "sklearn_clustering", 15),
    library("polars: 2,000 groups", "polars_grouping", 10),
    library("pandas: CSV and groups", "pandas_csv", 8),
]


def cost(command: list[str], folder: str) -> Cost:
    """A workload times its own steps. GNU time gives the resident size of the largest process."""
    started = time.perf_counter()
    finished = subprocess.run(["time", "--format=%M", *command], capture_output=True, text=True, cwd=folder)
    whole = time.perf_counter() - started
    # A run that is too short to judge costs the same.
    if finished.returncode != 0 and "too short to tell" not in finished.stderr:
        raise SystemExit(finished.stderr)
    return Cost(float(finished.stdout or whole), int(finished.stderr.split()[-1]) / 1024)


def under_memray(folder: str) -> list[str]:
    return [sys.executable, "-m", "memray", "run", "--native", "--quiet", "--force", "-o", str(Path(folder, "out"))]


def measure(work: Work, folder: str) -> bool:
    prefixes = (
        [sys.executable],
        *([BINARY, "run", *more, "--", sys.executable] for more in ([], ["--leaks"])),
        under_memray(folder),
    )
    turns = [[cost([*prefix, *work.arguments], folder) for prefix in prefixes] for _ in range(TURNS)]
    native_seconds, native_mib = (statistics.median(turn[0][field] for turn in turns) for field in (0, 1))
    ratios = [
        [statistics.median(turn[tool][field] / turn[0][field] for turn in turns) for field in (0, 1)]
        for tool in (1, 2, 3)
    ]
    (guard_time, guard_memory), (leaks_time, _), (memray_time, _) = ratios
    met = [
        guard_time <= work.most_time and guard_memory <= MOST_MEMORY,
        leaks_time <= min(work.most_leaks_time, memray_time),
    ]
    targets = (
        f"{work.most_time}x, {MOST_MEMORY}x",
        f"{work.most_leaks_time}x, under memray",
    )
    print_row(
        work.title,
        f"{native_seconds:.2f} s, {native_mib:.0f} MiB",
        *(f"{seconds:.2f}x, {memory:.2f}x" for seconds, memory in ratios),
        *(target + " MISSED" * (not one) for target, one in zip(targets, met)),
    )
    return all(met)


def measure_overhead(title: str, arguments: list[str], most_time: float, folder: str) -> bool:
    prefixes = [[], [BINARY, "run", "--"], [BINARY, "run", "--overhead", "10", "--"]]
    turns = [[cost([*prefix, sys.executable, *arguments], folder).seconds for prefix in prefixes] for _ in range(TURNS)]
    default, limited = (statistics.median(turn[tool] / turn[0] for turn in turns) for tool in (1, 2))
    alone = statistics.median(turn[0] for turn in turns)
    target = f"{most_time}x" + " MISSED" * (limited > most_time)
    print_row(title, f"{alone:.2f} s", f"{default:.2f}x", f"{limited:.2f}x", target)
    return limited <= most_time


def main() -> int:
    met: list[bool] = []
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[1:] != ["overhead"]:
            tools = "`run`", "`run --leaks`", "`memray run --native`"
            print_header("Program", "Alone: time, peak memory", *tools, "Target of `run`", "Of `--leaks`")
            met += [measure(work, folder) for work in WORK]
        print_header("Program", "Alone", "`run`", "`run --overhead 10`", "Target")
        met += [measure_overhead(*work, folder) for work in OFTEN_ALLOCATING]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
