"""What the benchmarks share. bench/run starts them in the Python of the LibTorch under test."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any, Sequence

ROOT = Path(__file__).resolve().parents[1]
BINARY = os.environ.get("MEMPROBE_BINARY", str(ROOT / "build/bin/memprobe"))


def run(*words: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run([BINARY, *words], input=stdin, capture_output=True, text=True)


def report(*words: str, stdin: str = "") -> Any:
    finished = run(words[0], "--json", *words[1:], stdin=stdin)
    if not finished.stdout:
        raise SystemExit(finished.stderr)
    return json.loads(finished.stdout)


def run_plan(lines: Sequence[Sequence[str]], *options: str) -> list[Any]:
    """One result for each line."""
    results: list[Any] = report("check", "-", *options, stdin="\n".join(map(shlex.join, lines)))["results"]
    if len(results) != len(lines):
        raise SystemExit(f"{len(lines)} lines gave {len(results)} results")
    return results


def compile_against_torch(source: Path, output: Path, *flags: str) -> str:
    import torch

    root = Path(torch.__file__).parent
    command = ["c++", "-std=c++20", "-g", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}", *flags]
    command += [f"-I{root}/include", str(source), "-o", str(output)]
    command += [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, check=True)
    return str(output)


def children_of(pid: int) -> list[int]:
    """The first child of `memprobe run` is its supervisor."""
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def status_kib(pid: int, field: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")
