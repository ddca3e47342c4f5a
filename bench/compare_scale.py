#!/usr/bin/env python3
"""Times `compare` on 1,000 and 10,000 copies of this machine's quick check, one host in a hundred made odd.

usage: bench/compare_scale.py
"""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from pathlib import Path

from common import BINARY, run


def measure(report: str, hosts: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for i in range(hosts):
            text = report.replace("HOST", f"node{i}")
            Path(folder, f"{i}.json").write_text(text if i % 100 else text.replace('"skip"', '"pass"'))
        os.sync()  # writing them back would compete for the cores
        started = time.perf_counter()
        process = subprocess.Popen([BINARY, "compare", folder], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if os.WEXITSTATUS(status) > 1:
        raise SystemExit("compare could not read the reports")
    print(f"{hosts:6} reports of {len(report) // 1024} KiB: {seconds:5.2f} s, at most {usage.ru_maxrss // 1024} MiB")
    return seconds


def main() -> None:
    os.environ["SLURMD_NODENAME"] = "HOST"
    report = run("check", "--level", "quick", "--json").stdout
    few, many = measure(report, 1000), measure(report, 10_000)
    print(f"ten times the reports take {many / few:.1f} times as long")


if __name__ == "__main__":
    main()
