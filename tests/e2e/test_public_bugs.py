"""Calls made from public bug reports, and valid look-alikes, each with what a LibTorch release does with it."""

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
            words = [word for word in recorded.split() if "=" not in word]
            later = [word.split("=") for word in recorded.split() if "=" in word]
            each = [*zip(RELEASES, words if len(words) > 1 else words * len(RELEASES)), *later]
            yield name, command, {release: SHORT_NAMES.get(word, word) for release, word in each if word != "-"}


def cases_for(variable):
    """The rows that have an outcome on the LibTorch that the variable names. A later release gets the valid calls."""
    torch = os.environ.get(variable)
    if not torch:
        return [
            pytest.param(None, None, None, marks=pytest.mark.skip(reason=f"needs {variable}; scripts/test sets it"))
        ]
    version = report("check --only 'pin/cpu/size*' --require torch --torch", torch)["platform"]["torch"]
    release = ".".join(version.split(".")[:2])
    cases = []
    for name, command, recorded in rows():
        always_valid = {recorded.get(one, "pass") for one in RELEASES} == {"pass"} and RELEASES[-1] in recorded
        expected = recorded.get(release, "pass" if always_valid and release not in RELEASES else None)
        cases += [pytest.param(torch, command, expected, id=name)] if expected else []
    return cases


def check(torch, command, expected):
    # `+=` faults on its read, and a wild address may or may not land near a block.
    accepted = {expected} | (OUT_OF_BOUNDS if expected in {*OUT_OF_BOUNDS, "crash"} else set())
    one = result(command + (" --timeout 1" if expected == "hang" else ""), "--torch", torch)
    assert outcome(one) in accepted, one


@pytest.mark.parametrize(("torch", "command", "expected"), cases_for("MEMPROBE_TORCH"))
def test_current_release(torch, command, expected):
    check(torch, command, expected)


@pytest.mark.parametrize(("torch", "command", "expected"), cases_for("MEMPROBE_TEST_OLD_TORCH"))
def test_old_release(torch, command, expected):
    check(torch, command, expected)
