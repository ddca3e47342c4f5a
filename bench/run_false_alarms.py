#!/usr/bin/env python3
"""Runs programs that are made of other people's code under `memprobe run`. Any finding that is not a confirmed bug
fails it."""

from __future__ import annotations

import json
import sys
from typing import Any

from common import ROOT, print_header, print_row, run

PROGRAMS = {
    "classification": "Ten torchvision classification models, one training step each",
    "detection": "Faster R-CNN, Mask R-CNN and RetinaNet, training and inference",
    "quantized": "Quantized ResNet-18, MobileNetV2 and an LSTM, on each engine",
    "compiled": "SqueezeNet and a transformer layer under `torch.compile`, and ResNet-18 under TorchScript",
    "generation": "`distilbert/distilgpt2`, generating through transformers",
    "opinfo": "PyTorch's OpInfo samples in f32, bf16 and i64, and backwards in f32",
}
OPTIONS: list[list[str]] = [[], ["--guard", "all", "--side", "random"], ["--unset"]]
# docs/detection.md says how each was confirmed.
CONFIRMED: set[tuple[str, str]] = set()


def outcome(name: str, options: list[str]) -> tuple[str, bool, Any]:
    command = [sys.executable, str(ROOT / "bench/third_party.py"), name]
    (result,) = json.loads(run("run", "--json", *options, "--", *command).stdout)["results"]
    if "--side start" in result.get("reason", "") and result["status"] == "error":
        text, clean, metrics = outcome(name, [*options, "--side", "start"])
        return f"{text}, with `--side start`", clean, metrics
    found = [(finding["kind"], finding.get("operator", "")) for finding in result["findings"]]
    unconfirmed = [one for one in found if one not in CONFIRMED]
    clean = not unconfirmed and result["status"] in ("pass", "fail") and result["metrics"]["exit_code"] == 0
    if not clean:
        print(json.dumps(result, indent=1), file=sys.stderr)
    text = f"{len(found) - len(unconfirmed)} confirmed, {len(unconfirmed)} unconfirmed" if found else result["status"]
    return text, clean, result["metrics"]


def main() -> int:
    print_header("Program", "Tensors", *(f"`{' '.join(options)}`" if options else "Default" for options in OPTIONS))
    all_clean = True
    for name, title in PROGRAMS.items():
        texts, clean, metrics = zip(*(outcome(name, options) for options in OPTIONS))
        print_row(title, f"{metrics[0]['guarded_tensors']:,}", *texts)
        all_clean = all_clean and all(clean)
    return 0 if all_clean else 1


if __name__ == "__main__":
    sys.exit(main())
