#!/usr/bin/env python3
"""What `inspect` costs: the time of one look, and a job's speed while it is watched."""

from __future__ import annotations

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Callable, Iterator

from common import BINARY, ROOT, children_of, print_header, print_row, report
from long_jobs import seconds_for

TURNS = 3
MOST_LOOK_SECONDS = 2
MOST_SLOWDOWN = 1.05
WATCH_SECONDS = 20

# It prints the time after each step, and holds the GiB that its argument names in tensors of 4 MiB.
TRAINER = """import sys, tempfile, time, torch, transformers
torch.set_num_threads(1)
ballast = [torch.ones(2**20) for _ in range(256 * int(sys.argv[1]))]
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=1000))
class Clock(transformers.TrainerCallback):
    def on_step_end(self, *args, **more):
        print(time.monotonic(), flush=True)
options = transformers.TrainingArguments(tempfile.mkdtemp(), max_steps=10**9, save_strategy="no", logging_strategy="no",
                                         report_to=[], disable_tqdm=True, use_cpu=True)
data = [{"input_ids": torch.arange(32), "labels": torch.arange(32)}] * 1000
transformers.Trainer(model, options, train_dataset=data, callbacks=[Clock]).train()"""

Measure = Callable[[], float]


@contextlib.contextmanager
def trainer(gibibytes: int) -> Iterator[tuple[int, Measure]]:
    """Its pid, and what measures the seconds of a step."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/steps", "w") as log:

        def steps() -> list[float]:
            with open(log.name) as lines:
                return [float(line) for line in lines if line.endswith("\n")]

        def seconds_a_step() -> float:
            began = time.monotonic()
            time.sleep(WATCH_SECONDS)
            during = [one for one in steps() if one > began]
            return (during[-1] - during[0]) / (len(during) - 1)

        command = [sys.executable, "-c", TRAINER, str(gibibytes)]
        with subprocess.Popen(command, stdout=log, env={**os.environ, "TMPDIR": folder}) as job:
            try:
                while len(steps()) < 20:
                    if job.poll() is not None:
                        raise SystemExit("the Trainer job failed")
                    time.sleep(0.1)
                yield job.pid, seconds_a_step
            finally:
                job.kill()


@contextlib.contextmanager
def server() -> Iterator[tuple[int, Measure]]:
    """Its pid, and what measures the 99th percentile of its latency."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/"

        def p99() -> float:
            latencies, end = [], time.monotonic() + WATCH_SECONDS
            while time.monotonic() < end:
                latencies.append(seconds_for(address))
            return statistics.quantiles(latencies, n=100)[-1]

        command = [sys.executable, "-m", "gunicorn", "-w1", f"-bfd://{listener.fileno()}", "served_model"]
        with subprocess.Popen(
            command, cwd=ROOT / "bench", pass_fds=[listener.fileno()], stderr=subprocess.DEVNULL
        ) as job:
            try:
                seconds_for(address)
                yield children_of(job.pid)[0], p99
            finally:
                job.terminate()


def measure_look(gibibytes: int) -> bool:
    with trainer(gibibytes) as (pid, _):
        reports = [report("inspect", str(pid)) for _ in range(TURNS)]
    seconds = statistics.median(one["duration_seconds"] for one in reports)
    largest = reports[0]["results"][0]["heap"]["holders"][0]
    share = largest["bytes"] / (gibibytes << 30)
    print_row(f"{gibibytes} GiB", f"{seconds:.2f} s", f"{MOST_LOOK_SECONDS} s", f"{largest['held_by']}: {share:.4f}")
    return bool(seconds <= MOST_LOOK_SECONDS and abs(share - 1) <= 0.01)


def under_memray(pid: int, measure: Measure) -> str:
    """It cannot be removed again, so it comes last."""
    with tempfile.TemporaryDirectory() as folder:
        alone = measure()
        attach = [sys.executable, "-m", "memray", "attach", "--output", f"{folder}/out", str(pid)]
        if subprocess.run(attach, capture_output=True, check=False).returncode != 0:
            return "could not attach"
        return f"{measure() / alone:.2f}x"


def measure_watch(title: str, job: contextlib.AbstractContextManager[tuple[int, Measure]]) -> bool:
    ratios = []
    with job as (pid, measure):
        for _ in range(TURNS):
            alone = measure()
            watch = [BINARY, "inspect", str(pid), "--watch", str(WATCH_SECONDS)]
            with subprocess.Popen(watch, stdout=subprocess.DEVNULL) as watcher:
                ratios.append(measure() / alone)
            if watcher.returncode != 0:
                raise SystemExit(f"{title} did not pass its watch")
        ratio = statistics.median(ratios)
        spread = f"{min(ratios):.2f}x to {max(ratios):.2f}x"
        print_row(title, f"{ratio:.2f}x ({spread})", f"{MOST_SLOWDOWN}x", under_memray(pid, measure))
    return ratio <= MOST_SLOWDOWN


def main() -> int:
    print_header("A Trainer job's tensors", "One look", "Target", "Its largest holder, against arithmetic")
    met = [measure_look(1), measure_look(10)]
    print_header("Job", f"Under `--watch {WATCH_SECONDS}`", "Target", "Under `memray attach`")
    met += [measure_watch("Trainer, time of a step", trainer(0)), measure_watch("gunicorn, p99", server())]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
