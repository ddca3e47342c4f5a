"""The detection matrix under the guard heap, and the two second opinions."""

import os
from pathlib import Path

import pytest
from support import ROOT, again, outcome, outcomes, report, result, usage_error

SOURCE = ROOT / "tests/fixtures/fault_matrix.cpp"
ROWS = [line.split() for line in (ROOT / "tests/data/fault_matrix.txt").read_text().splitlines()[1:]]
LOOK_ALIKES = ["asserts-alignment", "aligned-vector-load", "aligns-its-own-scratch", "tags-a-pointer", "scans-a-string"]


@pytest.fixture(scope="module")
def plain(build_operators):
    return "--load", build_operators(SOURCE)


@pytest.fixture(scope="module")
def instrumented(build_operators):
    return "--load", build_operators(SOURCE, "-fsanitize=address")


def line_for(name, planted):
    return f"{'leak' if name.startswith('leak') else 'op'} matrix::run f32:4x6 {name} {planted}"


def check_matrix(sanitizer, library, twins, more=()):
    """Returns the results of the faults by name, and those of the `more` lines."""
    rows = [row for row in ROWS if sanitizer in row[3:]]
    lines = [line_for(row[0], "true") for row in rows] + [line_for(name, "false") for name in twins]
    results = report(f"check - --sanitizer {sanitizer}", *library, input="\n".join([*lines, *more]))["results"]
    faults = {row[0]: one for row, one in zip(rows, results)}
    assert {name: outcome(one) for name, one in faults.items()} == {row[0]: row[1] for row in rows}
    named = {row[0]: row[2] for row in rows if row[2] != "-"}
    assert {name: faults[name]["findings"][0]["buffer"]["name"] for name in named} == named
    assert [one["status"] for one in results[len(rows) : len(lines)]] == ["pass"] * len(twins)
    return faults, results[len(lines) :]


def assert_told_in_full(faults, detector):
    """Whichever tool found them, the findings have the same place, size and stacks."""
    assert detector in faults["read-past-input"]["detectors"]
    assert faults["read-past-input"]["findings"][0]["buffer"] == {"name": "x", "size_bytes": 96, "offset_bytes": 96}
    (finding,) = faults["read-moved-vector"]["findings"]
    for stack in ("stack", "allocation_stack", "free_stack"):
        assert any(frame.get("file", "").endswith(SOURCE.name) for frame in finding[stack])


def test_the_guard_heap_names_each_fault_and_passes_each_twin(plain):
    faults, _ = check_matrix("guard", plain, [row[0] for row in ROWS])
    assert len(faults) >= 40
    assert_told_in_full(faults, "guard-pages")
    assert outcome(again(faults["read-slack-vector"])) == "out-of-bounds-read"


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_code_that_counts_on_mallocs_alignment_passes_and_says_so(plain, name):
    one = result(line_for(name, "false"), *plain)
    assert one["status"] == "pass"
    assert name != "asserts-alignment" or "counts on the alignment of malloc's blocks" in one["notes"][0]


def test_asan_names_its_faults_passes_each_twin_and_the_selftest(instrumented):
    faults, selftest = check_matrix("asan", instrumented, [row[0] for row in ROWS], ["selftest --quick"])
    assert_told_in_full(faults, "asan")
    assert outcome(again(faults["read-past-stack"])) == "out-of-bounds-read"
    assert {one["status"] for one in selftest} == {"pass"}


def test_asan_gives_no_pass_for_code_that_it_cannot_see(plain, instrumented):
    call = line_for("read-past-stack", "true")
    assert "no --load library was" in result(f"{call} --sanitizer asan", *plain)["reason"]
    assert "no --load library was" in result("topk --k 1 --sanitizer asan")["reason"]
    assert "ASan cannot see" in result("op aten::neg f32:2 --sanitizer asan", *instrumented)["reason"]
    assert "needs --sanitizer asan" in result(call, *instrumented)["reason"]


def test_valgrind_names_its_faults_and_passes_twins_and_real_kernels(plain):
    twins = ["read-past-input", "read-on-thread", "read-moved-vector", "unset-half", "unset-scratch-tested"]
    faults, real = check_matrix("valgrind", plain, twins, ["topk --k 3", "op aten::mm f32:9x9 f32:9x9"])
    assert_told_in_full(faults, "valgrind")
    assert "--sanitizer valgrind" in faults["read-past-input"]["reproduce"]
    assert [one["status"] for one in real] == ["pass", "pass"]


def test_a_valgrind_that_is_missing_or_does_not_watch_is_an_error(python, tmp_path):
    line = "topk --k 1 --sanitizer valgrind"
    assert outcome(result("topk --k 1")) == "pass"  # the adapter is there, so no compiler is needed
    assert "not on the PATH" in result(line, env={"PATH": str(tmp_path)})["reason"]
    impostor = Path(tmp_path, "valgrind")
    impostor.write_text('#!/bin/sh\nfor last; do :; done\nexec "$last"\n')
    impostor.chmod(0o755)
    parsed = report(line, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert outcomes(parsed) == {"error"}
    assert "not working" in parsed["results"][0]["reason"]


@pytest.mark.parametrize("sanitizer", ["valgrind", "asan"])
def test_neither_watches_a_gpu(sanitizer):
    assert "CPU only" in usage_error(f"topk --device cuda --sanitizer {sanitizer}")
