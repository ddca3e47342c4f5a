#!/usr/bin/env python3
"""What `hunt` reaches and finds: in ten minutes of aten::, on this LibTorch and on 1.13.1, and in fbgemm-gpu-cpu.

Each finding on aten:: is run again by its own command. Those on given or equivalent input must also show without the
guard heap: in a plain Python script, or under valgrind.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from common import print_header, print_row, report, run, run_plan

MINUTES = "10"
SMALL_OPERATORS = ["add.Tensor", "mul.Tensor", "sum.dim_IntList", "topk.default", "cat.default", "index_select.default"]
LAYOUT_BUGS = {"aten::_scaled_dot_product_flash_attention_for_cpu", "aten::avg_pool3d"}
# What the script of `--repro` says when it has shown the finding by itself.
SHOWN_IN_PYTHON = ("but on contiguous tensors", "never written", "changed from")


def operator_of(result: Any) -> str:
    return str(result["params"]["op"]).partition(".")[0]


def kind_of(result: Any) -> str:
    return str(result["findings"][0]["kind"]) if result["findings"] else ""


def words_of(result: Any) -> list[str]:
    return shlex.split(result["reproduce"])[1:]


def reach(results: list[Any]) -> tuple[int, int]:
    """How many operators were reached, and how many have a kernel for the CPU."""
    reached = {operator_of(one) for one in results if one["status"] in ("pass", "fail")}
    return len(reached), len({operator_of(one) for one in results if one.get("obstacle") != "unsupported"})


def reproduced(results: list[Any]) -> set[str]:
    failures = [one for one in results if one["findings"]]
    again = run_plan([words_of(one) for one in failures])
    return {operator_of(one) for one, other in zip(failures, again) if kind_of(one) == kind_of(other)}


def shows_in_python(result: Any) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        run(*words_of(result), "--repro", f"{folder}/bug.py")
        finished = subprocess.run([sys.executable, f"{folder}/bug.py"], capture_output=True, text=True)
    return finished.returncode < 0 or any(words in finished.stderr for words in SHOWN_IN_PYTHON)


def witnesses(failures: list[Any]) -> list[str]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        in_python = list(pool.map(shows_in_python, failures))
    rest = [words_of(one) for one, shown in zip(failures, in_python) if not shown]
    results = run_plan(rest, "--sanitizer", "valgrind") if rest else []
    # These two kinds come from memprobe's own checks, under any sanitizer.
    by_valgrind = (kind_of(one) not in ("", "input-modified", "wrong-result") for one in results)
    return ["Python" if shown else "valgrind" if next(by_valgrind) else "" for shown in in_python]


def print_well_formed(failures: list[Any], seen_by: list[str]) -> None:
    """The lines of docs/layout_bugs.csv."""
    rows = set()
    for one, witness in zip(failures, seen_by):
        rows.add(f"{one['params']['op'].replace('aten::', '')},{kind_of(one)},{witness or 'nothing'}")
        if not witness:
            print("unconfirmed:", one["reproduce"])
    print("overload,kind,confirmed_by", *sorted(rows), sep="\n")


def main() -> int:
    verdicts = []

    def row(what: str, figure: object, target: object, met: bool) -> None:
        verdicts.append(met)
        print_row(what, figure, target, "yes" if met else "**no**")

    print_header("What", "Measured", "Target", "Met")
    small = report("hunt", *SMALL_OPERATORS, "--cases", "4000")
    rate = small["cases"] / small["duration_seconds"]
    row("Small cases a second, on six common operators", f"{rate:,.0f}", "1,000", rate >= 1000)

    found = report("hunt", *sorted(LAYOUT_BUGS))["results"]
    bugs = {operator_of(one) for one in found if one["findings"] and one["input_class"] == "equivalent"}
    row("The layout bugs of flash attention and `avg_pool3d`, as `equivalent`", len(bugs), 2, bugs == LAYOUT_BUGS)

    whole = report("hunt", "--minutes", MINUTES)
    rate = whole["cases"] / whole["duration_seconds"]
    row("Cases a second, over ten minutes of all `aten::`", f"{rate:,.0f}", "1,000", rate >= 1000)
    reached, known = reach(whole["results"])
    row(
        "`aten::` operators reached in that time",
        f"{reached:,} of {known:,}",
        "1,350",
        reached >= 1350,
    )
    count = len(reproduced(whole["results"]))
    row("Those with a finding that its `again` line shows", count, 110, count >= 110)
    well_formed = [one for one in whole["results"] if one["findings"] and one["input_class"] != "arbitrary"]
    seen_by = witnesses(well_formed)
    row(
        "Findings on `equivalent` input that are confirmed",
        f"{sum(map(bool, seen_by))} of {len(seen_by)}",
        "all",
        all(seen_by),
    )

    fbgemm = report("hunt", "--import", "fbgemm_gpu")
    reached, known = reach(fbgemm["results"])
    row(
        f"fbgemm-gpu-cpu's operators reached, in {fbgemm['duration_seconds']:.0f} s",
        f"{reached} of {known}",
        "half",
        2 * reached >= known,
    )
    over_read = any(
        (operator_of(one), kind_of(one)) == ("fbgemm::FloatToBfloat16Quantized", "out-of-bounds-read")
        and ":expanded" in one["reproduce"]
        for one in fbgemm["results"]
    )
    row("Its over-read in `FloatToBfloat16Quantized`", "found" if over_read else "missed", "found", over_read)

    old = report("hunt", "--minutes", MINUTES, "--torch", os.environ["MEMPROBE_BENCH_OLD_TORCH"])
    count = len(reproduced(old["results"]))
    row(f"Operators with such a finding on torch {old['platform']['torch']}", count, "over 81", count > 81)
    print_well_formed(well_formed, seen_by)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
