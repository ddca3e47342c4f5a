#!/usr/bin/env python3
"""The detection matrix: every fault of tests/fixtures/fault_matrix.cpp, and its clean twin, under each tool."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, NamedTuple

import torch
from common import ROOT, compile_against_torch, print_header, print_row, run_plan

SOURCE = ROOT / "tests/fixtures/fault_matrix.cpp"
# memprobe looks for these itself whatever the --sanitizer, so the other tool gets no credit for them.
NOT_THE_TOOLS = {"valgrind": {"input-modified", "leak"}, "asan": {"input-modified", "leak", "uninitialized"}}


class Fault(NamedTuple):
    name: str
    kind: str
    buffer: str


class Column(NamedTuple):
    cells: list[str]
    false_alarms: int


def read_faults() -> list[Fault]:
    lines = (ROOT / "tests/data/fault_matrix.txt").read_text().splitlines()
    return [Fault(*line.split()[:3]) for line in lines if not line.startswith("#")]


def grade(fault: Fault, result: Any, sanitizer: str) -> str:
    if result["status"] not in ("pass", "fail"):
        raise SystemExit(f"{fault.name} was not checked: {result['reason']}")
    if not result["findings"]:
        return "-"
    finding = result["findings"][0]
    if finding["kind"] != fault.kind or fault.buffer not in ("-", finding.get("buffer", {}).get("name")):
        return "noticed"
    return "ours" if fault.kind in NOT_THE_TOOLS.get(sanitizer, ()) else "named"


def under_memprobe(faults: list[Fault], sanitizer: str, library: str) -> Column:
    def results(planted: str) -> list[Any]:
        lines = [["leak" if f.kind == "leak" else "op", "matrix::run", "f32:4x6", f.name, planted] for f in faults]
        return run_plan(lines, "--load", library, "--sanitizer", sanitizer)

    cells = [grade(fault, result, sanitizer) for fault, result in zip(faults, results("true"))]
    return Column(cells, sum(result["status"] != "pass" for result in results("false")))


def plain_test(name: str, planted: bool) -> None:
    x = torch.rand(4, 6)
    expected = x.clone()
    torch.testing.assert_close(torch.ops.matrix.run(x, name, planted), expected)


def opcheck(name: str, planted: bool) -> None:
    torch.library.opcheck(torch.ops.matrix.run.default, (torch.rand(4, 6), name, planted))


def under_python(faults: list[Fault], test: Callable[[str, bool], None]) -> Column:
    def fails(name: str, planted: bool) -> bool:
        child = os.fork()
        if child == 0:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            try:
                test(name, planted)
            except Exception:
                os._exit(1)
            os._exit(0)
        return os.waitpid(child, 0)[1] != 0

    test(faults[0].name, False)  # imports what each child would
    return Column(
        ["noticed" if fails(fault.name, True) else "-" for fault in faults],
        sum(fails(fault.name, False) for fault in faults),
    )


def main() -> int:
    faults = read_faults()
    with tempfile.TemporaryDirectory() as folder:
        plain = compile_against_torch(SOURCE, Path(folder, "plain.so"), "-shared", "-fPIC")
        instrumented = compile_against_torch(SOURCE, Path(folder, "asan.so"), "-shared", "-fPIC", "-fsanitize=address")
        torch.set_num_threads(1)
        torch.ops.load_library(plain)
        torch.library.register_fake("matrix::run", lambda x, fault, planted: torch.empty_like(x))
        columns = {
            "No tool": under_python(faults, plain_test),
            "Guard heap": under_memprobe(faults, "guard", plain),
            "valgrind": under_memprobe(faults, "valgrind", plain),
            "ASan": under_memprobe(faults, "asan", instrumented),
            "opcheck": under_python(faults, opcheck),
        }
    print_header("Fault", *columns)
    for i, fault in enumerate(faults):
        print_row(fault.name, *(column.cells[i] for column in columns.values()))
    for cell in ("named", "ours", "noticed", "-"):
        print_row(f"Count of {cell}", *(column.cells.count(cell) for column in columns.values()))
    print_row("Alarms on clean twins", *(column.false_alarms for column in columns.values()))
    guard, valgrind = columns["Guard heap"], columns["valgrind"]
    behind = [f.name for f, ours, theirs in zip(faults, guard.cells, valgrind.cells) if ours == "-" and theirs != "-"]
    print(f"\nfound by valgrind and not by the guard heap: {', '.join(behind) or 'none'}")
    return 1 if behind or guard.false_alarms else 0


if __name__ == "__main__":
    sys.exit(main())
