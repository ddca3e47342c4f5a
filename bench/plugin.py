#!/usr/bin/env python3
"""What the pytest plugin adds to each of 2,000 small tests, and to a run that does not ask for it."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import BINARY, ROOT, print_header, print_row

TURNS = 3
TESTS = 2000
SUITE = f"""import pytest, torch
@pytest.mark.memprobe(budget="20MiB", retained="1MiB")
@pytest.mark.parametrize("number", range({TESTS}))
def test(number):
    torch.nn.Linear(64, 64)(torch.ones(64, 64)).sum().backward()
"""
CONFTEST = """import pathlib, time, pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtestloop():
    started = time.perf_counter()
    yield
    pathlib.Path("seconds").write_text(str(time.perf_counter() - started))
"""
LOADING = """import time, pytest
started = time.perf_counter()
import torch_memprobe.plugin
print(time.perf_counter() - started)"""
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "torch_memprobe.plugin"]


def milliseconds_a_test(command: list[str], folder: str) -> float:
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return 1000 * float(Path(folder, "seconds").read_text()) / TESTS


def main() -> int:
    os.environ["PYTHONPATH"] += f"{os.pathsep}{ROOT}/python"
    os.environ["PATH"] = f"{Path(BINARY).parent}{os.pathsep}{os.environ['PATH']}"
    commands = PYTEST, [BINARY, "run", "--", *PYTEST], [*PYTEST, "--memprobe"], [*PYTEST, "--memprobe-memory"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_many.py").write_text(SUITE)
        Path(folder, "conftest.py").write_text(CONFTEST)
        turns = [[milliseconds_a_test(command, folder) for command in commands] for _ in range(TURNS)]
    alone, under_run, faults, memory = map(statistics.median, zip(*turns))
    loading = 1000 * float(subprocess.check_output([sys.executable, "-c", LOADING]))
    rows = [
        ("`--memprobe`, a test", f"`memprobe run`, {under_run:.2f} ms", faults - under_run, 2),
        ("`--memprobe-memory`, a test", f"pytest alone, {alone:.2f} ms", memory - alone, 10),
        ("Loading it, a run", "", loading, 20),
    ]
    print_header("The plugin", "Beside", "Adds", "Target")
    for title, beside, added, most in rows:
        print_row(title, beside, f"{added:.2f} ms", f"{most} ms" + " MISSED" * (added > most))
    return 0 if all(added <= most for *_, added, most in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
