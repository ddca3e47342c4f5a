#!/usr/bin/env python3
"""What `memprobe run` costs, beside the program alone and under `memray run --native`. The three take turns."""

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


class Cost(NamedTuple):
    seconds: float
    peak_mib: float


def workload(title: str, name: str, steps: int, threads: int, most_time: float = 1.15) -> Work:
    arguments = [str(ROOT / "bench/workloads.py"), name, str(steps), str(threads)]
    return Work(f"{title}, {steps:,} steps, {threads} thread{'s' * (threads > 1)}", arguments, most_time)


WORK = [
    *(workload("ResNet-18 inference", "resnet_inference", 10, threads) for threads in (1, 2)),
    *(workload("ResNet-18 training", "resnet_training", 4, threads) for threads in (1, 2)),
    *(workload("A small transformer's training", "transformer_training", 10, threads) for threads in (1, 2)),
    workload("A small transformer's training", "transformer_training", 100, 1),
    *(workload("A tiny MLP's training", "tiny_mlp", steps, 1, 2) for steps in (5_000, 50_000)),
    Work("`python -c 'import torch'`", ["-c", "import torch"], 1.2),
]


def cost(command: list[str], folder: str) -> Cost:
    """A workload times its own steps. GNU time gives the resident size of the largest process."""
    started = time.perf_counter()
    finished = subprocess.run(["time", "--format=%M", *command], capture_output=True, text=True, cwd=folder)
    whole = time.perf_counter() - started
    if finished.returncode != 0:
        raise SystemExit(finished.stderr)
    return Cost(float(finished.stdout or whole), int(finished.stderr.split()[-1]) / 1024)


def measure(work: Work, folder: str) -> bool:
    memray = [sys.executable, "-m", "memray", "run", "--native", "--quiet", "--force", "-o", str(Path(folder, "out"))]
    prefixes = [sys.executable], [BINARY, "run", "--", sys.executable], memray
    turns = [[cost([*prefix, *work.arguments], folder) for prefix in prefixes] for _ in range(TURNS)]
    native_seconds, native_mib = (statistics.median(turn[0][field] for turn in turns) for field in (0, 1))
    (time_ratio, memory_ratio), (memray_time, memray_memory) = (
        [statistics.median(turn[tool][field] / turn[0][field] for turn in turns) for field in (0, 1)] for tool in (1, 2)
    )
    met = time_ratio <= work.most_time and memory_ratio <= MOST_MEMORY
    ours, theirs = f"{time_ratio:.2f}x, {memory_ratio:.2f}x", f"{memray_time:.2f}x, {memray_memory:.2f}x"
    target = f"{work.most_time}x, {MOST_MEMORY}x" + " MISSED" * (not met)
    print_row(work.title, f"{native_seconds:.2f} s, {native_mib:.0f} MiB", ours, theirs, target)
    return met


def main() -> int:
    print_header("Program", "Alone: time, peak memory", "`memprobe run`", "`memray run --native`", "Target")
    with tempfile.TemporaryDirectory() as folder:
        met = [measure(work, folder) for work in WORK]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
