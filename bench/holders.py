#!/usr/bin/env python3
"""What the search for holders costs: the reader's time and memory, and the job's resident peak."""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
import time

from common import BINARY, children_of, print_header, print_row, status_kib

TURNS = 3
MOST_SECONDS_A_MILLION = 1.5
MOST_TIME_FOR_TEN_TIMES = 12
READER_BYTES = 64 << 20
READER_BYTES_AN_OBJECT = 40
MOST_RESIDENT = 1.02

# The garbage makes the walk go through all objects, those of the imports too.
MANY_OBJECTS = """import gc, sys, torch
gc.disable()
objects = [[] for _ in range(int(sys.argv[1]) - len(gc.get_objects()))]
garbage = [torch.empty(2**32, dtype=torch.uint8)]
garbage.append(garbage)
del garbage
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line), flush=True)
sys.stdin.read()"""
COMMAND = [sys.executable, "-c", MANY_OBJECTS]


def one_walk(objects: int) -> tuple[float, int]:
    """The seconds of a report of the idle job, and the highest resident size of its reader."""
    command = [BINARY, "run", "--peak", "--output", "/dev/null", "--", *COMMAND, str(objects)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        assert job.stdout
        job.stdout.readline()
        supervisor = children_of(job.pid)[0]
        while children_of(supervisor):
            time.sleep(0.1)
        began, kib = time.perf_counter(), 0
        with subprocess.Popen([BINARY, "report", str(job.pid)], stdout=subprocess.PIPE, text=True) as report:
            while report.poll() is None:
                with contextlib.suppress(OSError, IndexError):
                    kib = max(kib, status_kib(children_of(supervisor)[0], "VmHWM"))
                time.sleep(0.01)
            seconds, said = time.perf_counter() - began, report.communicate()[0]
    if "the cycle" not in " ".join(said.split()):
        raise SystemExit(f"no holder was found:\n{said}")
    return seconds, kib * 1024


def resident_peak(*prefix: str) -> int:
    return int(subprocess.check_output([*prefix, *COMMAND, "6000000"], input=b"", stderr=subprocess.DEVNULL))


def main() -> int:
    print_header("Objects", "A report, with its walk over all", "The reader's memory", "Its bound")
    seconds, met = [], []
    for objects in 10**6, 10**7:
        turns = [one_walk(objects) for _ in range(TURNS)]
        seconds.append(statistics.median(one[0] for one in turns))
        most, bound = max(one[1] for one in turns), READER_BYTES + READER_BYTES_AN_OBJECT * objects
        print_row(f"{objects:,}", f"{seconds[-1]:.2f} s", f"{most / 2**20:.0f} MiB", f"{bound / 2**20:.0f} MiB")
        met.append(most <= bound)
    met += [seconds[0] <= MOST_SECONDS_A_MILLION, seconds[1] <= MOST_TIME_FOR_TEN_TIMES * seconds[0]]
    ratio = resident_peak(BINARY, "run", "--peak", "--") / resident_peak()
    print_header("The job's resident peak", "Under `--peak`", "Target")
    print_row("Six million objects", f"{ratio:.3f}x", f"{MOST_RESIDENT}x")
    return 0 if all(met) and ratio <= MOST_RESIDENT else 1


if __name__ == "__main__":
    sys.exit(main())
