#!/usr/bin/env python3
"""The targets for speed and memory, each as a ratio of two things that take turns within this run."""

from __future__ import annotations

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable

from common import BINARY, ROOT, compile_against_torch, print_header, print_row, report

Measure = Callable[[], float]

BIG_TOPK = "topk --shape 256x100000 --k 100"
SMALL_TOPK = "topk --shape 8x64 --k 4"
GIBIBYTE_TOPK = "topk --shape 1024x262144 --k 100"
LEAK = "leak --shape 16x16 --iterations"
PYTHON_TOPK = "import torch; torch.topk(torch.rand(256, 100000), 100)"
PYTHON_LOOP = """import torch
for _ in range(1000):
    torch.rand(16, 16) + torch.sparse_coo_tensor(torch.arange(16).view(2, 8), torch.rand(8), (16, 16))"""
KERNELS = {
    "`topk`, 64x100000": "aten::topk f32:64x100000 100",
    "`roi_align`, 200 boxes": "torchvision::roi_align f32:1x64x64x64 f32:200x5=0..0.99 60 7 7 2 false",
    "Sparse addition, 500,000 entries": "aten::add.Tensor f32:2000x2000 f32:2000x2000:sparse:nnz500000",
}
CALLS_IN_A_ROW = 10
FLAT = 1.1


def memprobe(line: str) -> list[str]:
    return [BINARY, *shlex.split(line)]


def seconds(command: list[str]) -> Measure:
    """hyperfine starts the command with no shell, and fails unless it exits with 0."""

    def measure() -> float:
        with tempfile.TemporaryDirectory() as folder:
            options = ["--shell=none", "--style=none", "--runs=1", "--export-json=times"]
            subprocess.run(["hyperfine", *options, shlex.join(command)], cwd=folder, check=True, capture_output=True)
            return float(json.loads(Path(folder, "times").read_text())["results"][0]["median"])

    return measure


def call_seconds(call: str, sanitizer: str) -> Measure:
    """Several calls in a row, so that the first one's set-up weighs little."""
    words = " --then ".join([call] * CALLS_IN_A_ROW).split()

    def measure() -> float:
        (result,) = report("op", *words, "--sanitizer", sanitizer)["results"]
        if result["status"] != "pass":
            raise SystemExit(json.dumps(result))
        return float(result["metrics"]["call_seconds"]) / CALLS_IN_A_ROW

    return measure


def proportional_kib(pid: int) -> int:
    """Of a process and all below it. A page that several share counts once in all."""
    try:
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss:")[2].split()[0])
        children = [word for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()]
    except (OSError, IndexError):  # it has ended
        return 0
    return own + sum(proportional_kib(int(child)) for child in children)


def peak_mib(line: str) -> Measure:
    def measure() -> float:
        peak = 0
        with subprocess.Popen(memprobe(line), stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, proportional_kib(process.pid))
                time.sleep(0.002)
        if process.returncode != 0:
            raise SystemExit(f"{line} exited with {process.returncode}")
        return peak / 1024

    return measure


def largest_process_mib(line: str) -> Measure:
    """A process starts with its parent's figure, so GNU time, which is small, stands in between."""

    def measure() -> float:
        finished = subprocess.run(["time", "--format=%M", *memprobe(line)], check=True, capture_output=True)
        return int(finished.stderr.split()[-1]) / 1024

    return measure


def medians(ours: Measure, theirs: Measure, turns: int) -> tuple[float, float]:
    ours()
    pairs = [(ours(), theirs()) for _ in range(turns)]
    return statistics.median(pair[0] for pair in pairs), statistics.median(pair[1] for pair in pairs)


def duration(value: float) -> str:
    return f"{value * 1000:.3g} ms" if value < 0.1 else f"{value:.3g} s"


def size(value: float) -> str:
    return f"{value:,.0f} MiB"


def faster(work: str, beside: str, ours: Measure, theirs: Measure, least: float, turns: int = 5) -> bool:
    a, b = medians(ours, theirs, turns)
    print_row(work, duration(a), beside, duration(b), f"{b / a:.1f}x faster", f"{least}x" + " MISSED" * (b < least * a))
    return b >= least * a


def within(
    work: str, beside: str, ours: Measure, theirs: Measure, most: float, show: Callable[[float], str] = duration
) -> bool:
    a, b = medians(ours, theirs, 7 if show is duration else 3)
    print_row(work, show(a), beside, show(b), f"{a / b:.2f}x", f"at most {most}x" + " MISSED" * (a > most * b))
    return a <= most * b


def beside_other_tools(folder: Path) -> list[bool]:
    def command(line: str) -> Measure:
        return seconds(memprobe(line))

    loop = compile_against_torch(ROOT / "bench/sparse_add_loop.cpp", folder / "loop", "-O1")
    big, leak = command(BIG_TOPK), command(f"{LEAK} 1000")
    python = [sys.executable, "-c"]
    return [
        faster(f"`{BIG_TOPK}`", "`--sanitizer valgrind`", big, command(f"{BIG_TOPK} --sanitizer valgrind"), 50, 3),
        faster("The same", "`python -c`, one unchecked call", big, seconds([*python, PYTHON_TOPK]), 1),
        faster(f"`{LEAK} 1000`", "heaptrack, the loop in C++", leak, seconds(["heaptrack", loop]), 5, 3),
        faster("The same", "heaptrack, the loop in Python", leak, seconds(["heaptrack", *python, PYTHON_LOOP]), 5, 3),
        within(
            f"`{SMALL_TOPK} --sweep 1000`",
            "That one case",
            command(f"{SMALL_TOPK} --sweep 1000"),
            command(SMALL_TOPK),
            3,
        ),
    ]


def cost_of_guarding() -> list[bool]:
    beside = "`--sanitizer none`"
    met = [
        within(f"One call: {name}", beside, call_seconds(call, "guard"), call_seconds(call, "none"), 1.2)
        for name, call in KERNELS.items()
    ]
    unguarded = peak_mib(f"{GIBIBYTE_TOPK} --sanitizer none")
    return [*met, within("Peak memory: `topk` of 1 GiB", beside, peak_mib(GIBIBYTE_TOPK), unguarded, 1.3, size)]


def growth() -> list[bool]:
    met = []
    for what, line, usual, flat in (
        ("rows of `topk`", "topk --k 100 --shape {}x100000", 256, False),
        ("boxes of `roialign`", "roialign --shape 1x16x50x50 --output-size 7x7 --rois {}", 1000, False),
        ("cases of a sweep", SMALL_TOPK + " --sweep {}", 1000, True),
        ("cases of a hunt", "hunt aten::add.Tensor --cases {}", 2000, True),
        ("iterations of `leak`", LEAK + " {}", 1000, True),
    ):
        more, few = line.format(10 * usual), line.format(usual)
        met.append(within(f"{10 * usual:,} {what}", f"{usual:,}", seconds(memprobe(more)), seconds(memprobe(few)), 11))
        if flat:
            for which, peak in (("the largest process", largest_process_mib), ("all processes", peak_mib)):
                met.append(within(f"Their peak memory: {which}", f"{usual:,}", peak(more), peak(few), FLAT, size))
    return met


def main() -> int:
    os.environ["OMP_NUM_THREADS"] = "1"  # as memprobe runs its kernels
    print_header("Work", "Takes", "Beside", "Which takes", "Ratio", "Target")
    with tempfile.TemporaryDirectory() as folder:
        met = beside_other_tools(Path(folder)) + cost_of_guarding() + growth()
    print(f"\n{sum(met)} of {len(met)} targets met")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
