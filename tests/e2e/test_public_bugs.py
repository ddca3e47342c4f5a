"""Calls made from public bug reports, and valid look-alikes, each with what a LibTorch release does with it."""

import functools
import os

import pytest
from support import ROOT, outcome, report, result

RELEASES = ["1.13", "2.1", "2.6", "2.13"]
OUT_OF_BOUNDS = {"out-of-bounds-read", "out-of-bounds-write"}
SHORT_NAMES = {"read": "out-of-bounds-read", "write": "out-of-bounds-write", "unset": "uninitialized"}


def rows():
    for line in (ROOT / "tests/data/public_bugs.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            name, _report, recorded, command = (field.strip() for field in line.split("|"))
            each = recorded.split() if " " in recorded else [recorded] * len(RELEASES)
            yield pytest.param(command, {r: SHORT_NAMES.get(each[i], each[i]) for i, r in enumerate(RELEASES)}, id=name)


@functools.lru_cache
def release_of(torch):
    return ".".join(report("topk --k 1 --torch", torch)["platform"]["torch"].split(".")[:2])


def check(command, recorded, torch):
    release = release_of(torch)
    expected = recorded.get(release)
    if expected is None and set(recorded.values()) != {"pass"}:
        pytest.skip(f"nothing is recorded for torch {release}")
    if expected == "-":
        return  # another row has the call in this release's schema
    # `+=` faults on its read, and a wild address may or may not land near a block.
    accepted = {expected or "pass"} | (OUT_OF_BOUNDS if expected in {*OUT_OF_BOUNDS, "crash"} else set())
    one = result(command + (" --timeout 1" if expected == "hang" else ""), "--torch", torch)
    assert outcome(one) in accepted, one


@pytest.mark.parametrize(("command", "recorded"), rows())
def test_current_release(python, command, recorded):
    check(command, recorded, os.environ["MEMPROBE_TORCH"])


@pytest.mark.parametrize(("command", "recorded"), rows())
def test_old_release(old_torch, command, recorded):
    check(command, recorded, old_torch)
