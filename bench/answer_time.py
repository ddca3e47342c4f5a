#!/usr/bin/env python3
"""Times whole commands beside the time that the same Python takes only to import torch.

usage: PYTHON_WITH_TORCH bench/answer_time.py
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time

from common import BINARY

COMMANDS = [
    "align",
    "leak",
    "topk",
    "roialign",
    "pin --size 1MiB",
    "pin --batch f32:2x3",
    "roialign --shape 1x1x8x8 --box 1,0,0,4,4",
    "check --level quick",
    "check",
]


def seconds(command: list[str], runs: int, **more_environment: str) -> float:
    environment = {**os.environ, "MEMPROBE_TORCH": sys.executable, **more_environment}
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        finished = subprocess.run(command, capture_output=True, text=True, env=environment)
        times.append(time.perf_counter() - started)
        if finished.returncode > 1:
            raise SystemExit(finished.stdout + finished.stderr)
    return statistics.median(times)


def main() -> None:
    importing = seconds([sys.executable, "-c", "import torch"], 5)

    def show(label: str, taken: float) -> None:
        print(f"{label:45} {taken:7.3f} s {taken / importing:6.2f}x")

    show("import torch", importing)
    for command in COMMANDS:
        show(command, seconds([BINARY, *command.split()], 5))
    with tempfile.TemporaryDirectory() as cache:
        show("topk, building the adapter first", seconds([BINARY, "topk"], 1, XDG_CACHE_HOME=cache))


if __name__ == "__main__":
    main()
