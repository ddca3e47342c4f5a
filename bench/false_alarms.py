#!/usr/bin/env python3
"""Runs valid calls of aten:: operators through `op` and `leak`, with one thread and two. Any finding that is not a
confirmed bug of PyTorch fails it."""

from __future__ import annotations

import collections
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import ROOT, print_header, print_row, run, run_plan

LEAST_OPERATORS = 300
CALLS_PER_OPERATOR = 5
# Each is described, with the proof of it, in docs/detection.md.
CONFIRMED = {("aten::linalg_lstsq", "uninitialized")}


def recorded_calls(plan: Path) -> list[list[str]]:
    """A few calls of each operator, from all over the plan."""
    run(
        "run",
        "--guard",
        "tensors",
        "--side",
        "start",
        "--record",
        str(plan),
        "--",
        sys.executable,
        str(ROOT / "bench/opinfo_samples.py"),
    )
    calls = collections.defaultdict(list)
    for line in plan.read_text().splitlines():
        if line.startswith("op aten::"):
            calls[line.split()[1]].append(line)
    chosen = [line for lines in calls.values() for line in lines[:: -(-len(lines) // CALLS_PER_OPERATOR)]]
    return [shlex.split(line)[1:] for line in chosen]


def large_calls() -> list[list[str]]:
    lines = (ROOT / "bench/large_calls.txt").read_text().splitlines()
    return [line.split() for line in lines if line and not line.startswith("#")]


def operator_of(result: Any) -> str:
    return str(result["params"]["op"]).partition(".")[0]


def main() -> int:
    trouble = []
    with tempfile.TemporaryDirectory() as folder:
        calls = recorded_calls(Path(folder) / "plan") + large_calls()
        print_header(
            "Probe", "Threads", "Operators that passed", "Calls", "Passed", "Rejected", "Confirmed", "Unconfirmed"
        )
        for probe, threads in (("op", "1"), ("op", "2"), ("leak", "1"), ("leak", "2")):
            more = ["--iterations", "100"] if probe == "leak" else []
            results = run_plan([[probe, *call, *more] for call in calls], "--threads", threads)
            statuses = collections.Counter(result["status"] for result in results)
            operators = {operator_of(result) for result in results if result["status"] == "pass"}
            unconfirmed = [
                f"{result['reproduce']}\n  {result.get('reason') or result['findings'][0]['message']}"
                for result in results
                if result["status"] in ("error", "skip")
                or any((operator_of(result), finding["kind"]) not in CONFIRMED for finding in result["findings"])
            ]
            confirmed = len(results) - statuses["pass"] - statuses["rejected"] - len(unconfirmed)
            counts = len(operators), len(results), statuses["pass"], statuses["rejected"], confirmed, len(unconfirmed)
            print_row(f"`{probe}`", threads, *(f"{count:,}" for count in counts))
            trouble += unconfirmed + ["too few operators"] * (len(operators) < LEAST_OPERATORS)
    print("", *trouble, sep="\n")
    return 1 if trouble else 0


if __name__ == "__main__":
    sys.exit(main())
