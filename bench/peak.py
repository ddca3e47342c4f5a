#!/usr/bin/env python3
"""What `run --peak` costs in time and memory, and how close its figures are to arithmetic."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile

from common import BINARY, ROOT, print_header, print_row, report
from run_speed import WORK, Work, cost, under_memray

TURNS = 3
MOST_OWN_MEMORY = 0.05
MOST_ERROR = 0.02
MIB = 2**20
PEAK = [BINARY, "run", "--peak", "--"]
WORKLOADS = str(ROOT / "bench/workloads.py")

# It prints its own highest resident size and that of its parent's first child, the supervisor, in KiB.
WITH_SIZES = """import os, runpy, sys
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
for pid in "self", open("/proc/{0}/task/{0}/children".format(os.getppid())).read().split()[0]:
    print(next(line.split()[1] for line in open(f"/proc/{pid}/status") if "VmHWM" in line))"""

# Its peak is the brief tensor at the end, with a whole graph, gradients and state alive.
STEPS = """import sys, torch
layers = [layer for _ in range(8) for layer in (torch.nn.Linear(1024, 1024, bias=False), torch.nn.ReLU())]
model = torch.nn.Sequential(*layers)
optimizer = eval("torch.optim." + sys.argv[1])
model(torch.ones(1024, 1024)).sum().backward()
optimizer.step()
output = model(torch.ones(1024, 1024))
torch.ones(int(sys.argv[2]), 2**18)"""
STATE_MIB = {"SGD(model.parameters(), 0.1)": 0, "RMSprop(model.parameters())": 32, "AdamW(model.parameters())": 64}


def time_row(work: Work, folder: str) -> bool:
    prefixes = [sys.executable], [*PEAK, sys.executable], under_memray(folder)
    turns = [[cost([*prefix, *work.arguments], folder).seconds for prefix in prefixes] for _ in range(TURNS)]
    peak, memray = (statistics.median(turn[tool] / turn[0] for turn in turns) for tool in (1, 2))
    met = peak <= work.most_peak_time and ("MLP" not in work.title or peak < memray)
    alone = statistics.median(turn[0] for turn in turns)
    target = f"{work.most_peak_time}x" + " MISSED" * (not met)
    print_row(work.title, f"{alone:.2f} s", f"{peak:.2f}x", f"{memray:.2f}x", target)
    return met


def own_memory_row(steps: int) -> bool:
    command = [sys.executable, "-c", WITH_SIZES, WORKLOADS, "tiny_mlp", str(steps), "1"]
    (alone, _), (inside, beside) = (
        [int(kib) / 1024 for kib in subprocess.check_output(words, stderr=subprocess.DEVNULL).split()[1:]]
        for words in (command, PEAK + command)
    )
    share = (inside - alone + beside) / alone
    verdict = f"{share:.1%}" + " MISSED" * (share > MOST_OWN_MEMORY)
    print_row(f"{steps:,}", f"{alone:.0f} MiB", f"{inside - alone:.1f} MiB", f"{beside:.1f} MiB", verdict)
    return share <= MOST_OWN_MEMORY


def accuracy_row(optimizer: str, state_mib: int) -> bool:
    """The rest of a peak is what imports take, so arithmetic gives only the difference of two."""
    low, high = (
        report("run", "--peak", "--", sys.executable, "-c", STEPS, optimizer, str(mib))["results"][0]["peak"]
        for mib in (100, 200)
    )
    expected = {"parameters": 32, "gradients": 32, "optimizer": state_mib, "activations": 36, "tensors": 200}
    errors = [abs(high["roles"][role] / MIB - mib) for role, mib in expected.items()]
    of_roles, of_peak = (
        error / sum(expected.values())
        for error in (max(errors), abs((high["live_bytes"] - low["live_bytes"]) / MIB - 100))
    )
    print_row(optimizer.partition("(")[0], f"{of_roles:.2%}", f"{of_peak:.2%}")
    return bool(max(of_roles, of_peak) <= MOST_ERROR)


def main() -> int:
    print_header("Optimizer", "The largest error of a role", "Of `peak_live_bytes`")
    met = [accuracy_row(*case) for case in STATE_MIB.items()]
    print_header("Steps of the tiny MLP", "Alone", "Added to its process", "memprobe's process", "Both, of the program")
    met += [own_memory_row(steps) for steps in (5_000, 50_000)]
    print_header("Program", "Alone", "`run --peak`", "`memray run --native`", "Target")
    with tempfile.TemporaryDirectory() as folder:
        met += [time_row(work, folder) for work in WORK if "100 steps" not in work.title and "50,000" not in work.title]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
