#!/usr/bin/env python3
"""A server's latency under `--leaks --every 10`, and memprobe's own size through many short-lived workers."""

from __future__ import annotations

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from common import BINARY, ROOT, children_of, print_header, print_row, run, status_kib

TURNS = 3
SECONDS_OF_LOAD = 12
MOST_LATENCY = 1.1
MOST_GROWTH = 1.1
WORKERS = """
import os, sys, torch
torch.set_num_threads(1)
for line in sys.stdin:
    for _ in range(int(line)):
        if os.fork() == 0:
            kept = [torch.ones(20_000) for _ in range(30)]
            os._exit(0)
        os.wait()
    print(flush=True)
"""


def seconds_for(address: str) -> float:
    """A request that fails raises."""
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
        answer.read()
    return time.perf_counter() - started


def latencies_under_load(address: str) -> list[float]:
    latencies, end = [seconds_for(address)], time.monotonic() + SECONDS_OF_LOAD
    while time.monotonic() < end:
        latencies.append(seconds_for(address))
    return latencies


def serve(prefix: list[str], path: str) -> tuple[float, list[str]]:
    """The 99th percentile of gunicorn's latency after as long a warm-up, and what two reports say after it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}{path}"
        command = [*prefix, sys.executable, "-m", "gunicorn", "-w2", f"-bfd://{listener.fileno()}", "served_model"]
        with subprocess.Popen(
            command, cwd=ROOT / "bench", pass_fds=[listener.fileno()], stderr=subprocess.DEVNULL
        ) as server:
            latencies_under_load(address)
            latencies = latencies_under_load(address)
            verdicts = []
            for _ in range(2 if prefix else 0):
                (result,) = json.loads(run("report", "--json", str(server.pid)).stdout)["results"]
                verdicts.append(", ".join(one.get("held_by", "") for one in result["findings"]) or result["status"])
                seconds_for(address)
            server.terminate()
    return statistics.quantiles(latencies, n=100)[-1], verdicts


def measure_server(title: str, path: str, verdict: str, folder: str) -> bool:
    prefix = [BINARY, "run", "--leaks", "--every", "10", "--output", f"{folder}/report", "--"]
    turns = [(serve([], path)[0], *serve(prefix, path)) for _ in range(TURNS)]
    ratio = statistics.median(watched / alone for alone, watched, _ in turns)
    verdicts = {one for *_, both in turns for one in both}
    met = ratio <= MOST_LATENCY and verdicts == {verdict}
    milliseconds = 1000 * statistics.median(turn[0] for turn in turns)
    print_row(
        title,
        f"{milliseconds:.2f} ms",
        f"{ratio:.2f}x",
        " or ".join(verdicts),
        f"{MOST_LATENCY}x" + " MISSED" * (not met),
    )
    return met


def measure_workers(folder: str) -> bool:
    command = [
        BINARY,
        "run",
        "--leaks",
        "--peak",
        "--every",
        "10",
        "--output",
        f"{folder}/report",
        "--",
        sys.executable,
        "-c",
        WORKERS,
    ]
    sizes = []
    environment = {**os.environ, "TMPDIR": folder}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as job:
        assert job.stdin and job.stdout
        for workers in 1_000, 9_000:
            print(workers, file=job.stdin, flush=True)
            job.stdout.readline()
            run("report", str(job.pid))
            files = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
            sizes.append((status_kib(children_of(job.pid)[0], "RssAnon") / 1024, files / 1024))
    (mib, kib), (later_mib, later_kib) = sizes
    met = max(later_mib / mib, later_kib / kib) <= MOST_GROWTH
    cells = f"{mib:.1f} MiB, {kib:.0f} KiB", f"{later_mib / mib:.2f}x, {later_kib / kib:.2f}x"
    print_row("`--leaks --peak --every 10`", *cells, f"{MOST_GROWTH}x" + " MISSED" * (not met))
    return met


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        print_header("gunicorn, 2 workers", "p99 alone", "`--leaks --every 10`", "Reports", "Target")
        met = [
            measure_server("Healthy", "/", "pass", folder),
            measure_server("Leaking", "/keep", "served_model.answers[*]", folder),
        ]
        print_header("Forked workers", "memprobe's memory and files after 1,000", "After 10,000", "Target")
        met.append(measure_workers(folder))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
