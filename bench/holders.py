#!/usr/bin/env python3
"""What the search for holders costs: for many objects, and in a long run."""

from __future__ import annotations

import subprocess
import sys

from common import BINARY, print_header, print_row

MOST_SECONDS_A_MILLION = 5
MOST_SHARE = 0.03

# The garbage makes the walk go through all objects, and the last tensor waits for it.
MANY_OBJECTS = """import gc, sys, time, torch
gc.disable()
objects = [[] for _ in range(int(sys.argv[1]))]
garbage = [torch.empty(2**30)]
garbage.append(garbage)
del garbage
began = time.perf_counter()
torch.empty(2**30)
print(time.perf_counter() - began, len(objects))"""

# Only walks run on another thread.
LONG_RUN = """import sys, time, torch
torch.set_num_threads(1)
objects, kept, model = [[] for _ in range(10**6)], [], torch.nn.Linear(64, 64)
others, began = time.process_time() - time.thread_time(), time.perf_counter()
while time.perf_counter() - began < 100:
    for _ in range(20):
        model(torch.ones(64, 64)).sum().backward()
    kept.append(torch.ones(4096))
print((time.process_time() - time.thread_time() - others) / 100)"""


def printed(mode: str, script: str, *arguments: str) -> float:
    command = [BINARY, "run", mode, "--", sys.executable, "-c", script, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True)
    if "garbage in the cycle" not in " ".join(finished.stderr.split()) and "held by kept[*]" not in finished.stderr:
        raise SystemExit(f"no holder was found:\n{finished.stderr}")
    return float(finished.stdout.split()[0])


def main() -> int:
    print_header("Objects", "One walk over all")
    few, many = (printed("--peak", MANY_OBJECTS, str(count)) for count in (10**6, 10**7))
    print_row("1 million", f"{few:.2f} s")
    print_row("10 million", f"{many:.2f} s, {many / few:.1f}x")
    print_header("A leak of 100 s beside a million objects", "Walks, of the run")
    shares = {mode: printed(mode, LONG_RUN) for mode in ("--leaks", "--peak")}
    for mode, share in shares.items():
        print_row(f"`{mode}`", f"{share:.1%}")
    return 0 if few < MOST_SECONDS_A_MILLION and many < 12 * few and max(shares.values()) < MOST_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())
