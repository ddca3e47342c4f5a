#!/usr/bin/env python3
"""Starts `op --sweep 1000` from a valid call of each operator that has a public memory bug, and counts how often it
finds a fault by itself. Each operator runs on the first of the given LibTorch installs that has its bug.

usage: bench/sweep_recall.py [TORCH...]    (newest first, such as 2.13 2.6 2.1 1.13; by default this Python's)
"""

from __future__ import annotations

import sys
from pathlib import Path

from common import report

BUGS = Path(__file__).resolve().parents[1] / "tests/data/public_bugs.txt"
RELEASES = ["1.13", "2.1", "2.6", "2.13"]
FAULTS = {"read", "write", "unset", "crash"}
TARGET = 0.8

BOXES = "f32:2x5=0,0,0,3,3,1,1,1,4,4"
VALID_CALLS = {
    "torchvision::roi_align": f"f32:2x2x6x6 {BOXES} 1.0 2 2 2 false",
    "torchvision::_roi_align_backward": f"f32:2x2x2x2 {BOXES} 1.0 2 2 2 2 6 6 2 false",
    "torchvision::roi_pool": f"f32:2x2x6x6 {BOXES} 1.0 2 2",
    "torchvision::ps_roi_align": f"f32:2x4x6x6 {BOXES} 1.0 2 2 2",
    "aten::topk": "f32:3x8 1 -1 true true",
    "aten::_pad_circular": "f64:1x2x3x3 [1,1,1,1]",
    "aten::adaptive_max_pool2d_backward": "f32:1x1x2x2 f32:1x1x4x4 i64:1x1x2x2=0..15",
    "aten::max_pool2d_with_indices_backward": "f32:1x1x2x2 f32:1x1x4x4 [2,2] [2,2] [0,0] [1,1] false i64:1x1x2x2=0..15",
    "aten::native_batch_norm": "f32:4x3 f32:3 f32:3 f32:3 f32:3=1 false 0.1 1e-5",
    "aten::_weight_norm": "f32:3x4 f32:3x1 0",
    "aten::reflection_pad2d_backward": "f32:1x5x5 f32:1x3x3 [1,1,1,1]",
    "aten::_embedding_bag": "f32:5x2 i64:4=0..4 i64:2=0,2 false 0 false none false -1",
    "aten::_ctc_loss": "f32:3x2x3=-1 i64:2x2=1,2,1,1 [3,2] [2,1] 0 false",
    "aten::lu_unpack": "f32:3x3 i32:3=1,2,3 true true",
    "aten::native_channel_shuffle": "f32:1x4x2 2",
    "aten::searchsorted.Tensor": "f32:3=1,2,3 f32:2=0..4 false false none i64:3=0,1,2",
    "aten::linalg_lstsq": "f32:3x2 f32:3x1 none gelsd",
    "aten::baddbmm": "f32:1x2x2 f32:1x2x2 f32:1x2x2 1 1",
    "aten::avg_pool3d.out": "f32:1x1x2x4x4 [2,2,2] [2,2,2] [0,0,0] false true none f32:1x1x1x2x2",
    "aten::mm": "f32:2x2:csr:nnz4 f32:2x2:csr:nnz4",
    "aten::scaled_dot_product_attention": "f32:1x1x2x8 f32:1x1x3x8 f32:1x1x3x8",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "f32:1x1x4x8 f32:1x1x4x8 f32:1x1x4x8",
    "aten::convolution": "f32:2x4x6x6 f32:4x2x2x1 none [1,1] [0,0] [1,1] false [0,0] 2",
    "aten::flip": "qu8:4x8 [0]",
    "aten::_weight_int8pack_mm": "bf16:2x16 i8:4x16 bf16:4",
}


def buggy_releases() -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for line in BUGS.read_text().splitlines():
        if line and not line.startswith("#"):
            recorded, command = (field.split() for field in line.split("|")[2:])
            releases = {release for i, release in enumerate(RELEASES) if recorded[i % len(recorded)] in FAULTS}
            if releases:
                found.setdefault([word for word in command if "::" in word][-1], set()).update(releases)
    return found


def main(torches: list[str]) -> int:
    release_of = {
        t: ".".join(report("topk", "--k", "1", "--torch", t)["platform"]["torch"].split(".")[:2]) for t in torches
    }
    tried = hits = 0
    for operator, releases in buggy_releases().items():
        torch = next((t for t in torches if release_of[t] in releases), None)
        if torch is None:
            print(f"{operator:42} not run: its bug is in {', '.join(sorted(releases))}")
            continue
        swept = report("op", operator, *VALID_CALLS[operator].split(), "--sweep", "1000", "--torch", torch)
        if swept["results"][0]["status"] != "pass":
            raise SystemExit(f"the starting call of {operator} is not valid")
        kinds = sorted({finding["kind"] for one in swept["results"] for finding in one["findings"]} - {"hang"})
        tried += 1
        hits += bool(kinds)
        print(f"{operator:42} torch {release_of[torch]:5} {', '.join(kinds) or 'missed'}")
    print(f"found a fault in {hits} of {tried} operators; the target is {TARGET:.0%}")
    return 0 if tried and hits >= TARGET * tried else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [sys.executable]))
