#!/usr/bin/env python3
"""`fit` against figures from real cards, and its time and memory on a 7B model. Those of published.csv are other
people's, and those of h100.csv are this project's own.

Arguments are shell patterns that choose among the rows by their `run` or their `gpu`, or `large`."""

from __future__ import annotations

import csv
import fnmatch
import json
import os
import re
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import ROOT, print_header, print_row, report, run

HERE = ROOT / "bench/fit"
ENVIRONMENTS = Path(os.environ["MEMPROBE_BENCH_ENVIRONMENTS"])
os.environ.pop("PYTHONPATH", None)  # the jobs have environments of their own
MIB = 1 << 20
VERDICTS = {"pass": "fits", "fail": "does not"}
WRITE_SHAPES = """
import json, torch, transformers
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(dtype="bfloat16"))
model.config.save_pretrained(".")
print(json.dumps({name: list(tensor.shape) for name, tensor in model.state_dict().items()}))
"""


def is_chosen(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in sys.argv[1:] or ["*"])


def simulate(row: dict[str, str], environment: str) -> Any:
    command = str(ENVIRONMENTS / environment / "bin/python"), str(HERE / "jobs.py"), *row["run"].split()
    return report("fit", "--gpu", row["gpu"], "--", *command)["results"][0]


def against(table: str, environment: str) -> bool:
    with open(HERE / table, newline="") as file:
        rows = [row for row in csv.DictReader(file) if is_chosen(row["run"]) or is_chosen(row["gpu"])]
    errors: dict[str, list[float]] = {"transformers": [], "convolutional nets": []}
    wrong = {"fits": 0, "does not": 0, "undecided": 0}
    print_header("Run", "Card", "Really", "Verdict", "Measured MiB", "Simulated MiB", "Error", "Runs")
    for row in rows:
        result = simulate(row, environment)
        verdict = VERDICTS.get(result["status"], "undecided")
        truth = "fits" if row["fits"] == "1" else "does not"
        wrong[verdict] += verdict != truth
        mib = (result["metrics"].get(f"device_{row['measures'] or 'total'}_bytes") or 0) / MIB
        error = mib / float(row["measured_mib"]) - 1 if row["measured_mib"] else None
        if error is not None and row["measures"] == "reserved":
            convolves = row["run"].startswith(("classifier", "mixed_precision"))
            errors["convolutional nets" if convolves else "transformers"].append(abs(error))
        shown = (
            result.get("obstacle", verdict),
            row["measured_mib"],
            f"{mib:.0f}",
            "" if error is None else f"{error:+.1%}",
        )
        print_row(row["run"], row["gpu"], truth, *shown, result["metrics"].get("runs"))
    print_header("Figure", "Result", "Target")
    holds = wrong["fits"] == 0 and wrong["does not"] <= 1 and 3 * wrong["undecided"] <= len(rows)
    for (kind, found), target in zip(errors.items(), (0.01, 0.05)):
        if found:
            median = statistics.median(found)
            print_row(
                f"Reserved memory of {len(found)} {kind}", f"{median:.1%}, at worst {max(found):.1%}", f"{target:.0%}"
            )
            holds &= median <= target
    print_row(f"Wrong or undecided of {len(rows)}", wrong, "0, 1 and a third")
    return holds


def write_hollow_checkpoint(python: str, folder: str) -> None:
    """A safetensors file whose data is one hole, and so takes no room."""
    shapes = json.loads(subprocess.check_output([python, "-c", WRITE_SHAPES], cwd=folder))
    header, end = {}, 0
    for name, shape in shapes.items():
        size = 2 * shape[0] * (shape[1] if len(shape) > 1 else 1)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(f"{folder}/model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def large_model() -> bool:
    python = str(ENVIRONMENTS / "gpu-jobs/bin/python")
    holds = True
    print_header("A 7B Llama under Trainer", "Seconds after its imports", "Resident GiB", "Target")
    with tempfile.TemporaryDirectory() as folder:
        write_hollow_checkpoint(python, folder)
        for name, more in ("from a config", []), ("from a file", [folder]):
            finished = run("fit", "--gpu", "a100-80gb", "--", python, str(HERE / "large_model.py"), *more)
            found = re.search(r"measured (\S+) (\d+)", finished.stdout)
            if finished.returncode != 0 or not found:
                raise SystemExit(finished.stderr)
            seconds, gib = float(found[1]), int(found[2]) / MIB
            print_row(name, f"{seconds:.1f}", f"{gib:.2f}", "5 s and 1.5 GiB")
            holds &= seconds <= 5 and gib <= 1.5
    return holds


TABLES = {"published.csv": "published-jobs", "h100.csv": "gpu-jobs"}  # each with the libraries of its time
results = [against(*one) for one in TABLES.items()] if sys.argv[1:] != ["large"] else []
sys.exit(not all([*results, not is_chosen("large") or large_model()]))
