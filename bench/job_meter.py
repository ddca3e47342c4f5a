#!/usr/bin/env python3
"""How near `peak_job_bytes` comes to the kernel's figures, and what reading a large job costs memprobe."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from common import BINARY, children_of, print_header, print_row

MOST_ERROR = 0.1
MOST_SHARE_OF_A_CORE = 0.02
SECONDS = 60
# Each child adds to what it inherited. The parent prints the kernel's figures once all have done so.
JOB = """
import os, sys, time, torch
torch.set_num_threads(1)  # OpenMP hangs in a forked child
children, seconds = int(sys.argv[1]), float(sys.argv[2])
data, shared, pids = torch.ones(2**25), torch.ones(2**24).share_memory_(), [os.getpid()]
done, tell = os.pipe()
for _ in range(children - 1):
    pids.append(os.fork())
    if pids[-1] == 0:
        own = torch.full([2**28 // 4 // children], 1.0)
        os.write(tell, b"x")
        time.sleep(seconds + 5)
        os._exit(0)
    os.read(done, 1)
figures = [line.split() for pid in pids for line in open(f"/proc/{pid}/smaps_rollup")]
kibibytes = sum(int(words[1]) for words in figures if words[0] in ("Pss_Anon:", "Pss_Shmem:"))
print(kibibytes * 1024, file=sys.stderr, flush=True)
for _ in pids[1:]:
    os.wait()
"""


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(processes: int) -> bool:
    command = [BINARY, "run", "--json", "--leaks", "--", sys.executable, "-c", JOB, str(processes), str(SECONDS)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        assert job.stderr is not None
        kernels_bytes = int(job.stderr.readline())
        time.sleep(SECONDS)
        share = cpu_seconds(children_of(job.pid)[0]) / (time.perf_counter() - started)
        ratio: float = json.loads(job.communicate()[0])["results"][0]["metrics"]["peak_job_bytes"] / kernels_bytes
    met = abs(ratio - 1) <= MOST_ERROR and share < MOST_SHARE_OF_A_CORE
    print_row(processes, f"{kernels_bytes >> 20} MiB", f"{ratio:.2f}x", f"{share:.1%}" + " MISSED" * (not met))
    return met


def main() -> int:
    print_header("Processes", "By the kernel", "`peak_job_bytes`", "memprobe's share of a core")
    return 0 if all([measure(processes) for processes in (4, 64)]) else 1


if __name__ == "__main__":
    sys.exit(main())
