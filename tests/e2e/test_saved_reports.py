"""`memprobe report FILE`, and the files that --output writes."""

import json
import os
import re

import pytest
from support import ROOT, checked, result, run, usage_error

SAVED = ROOT / "tests/data/saved"
SUFFIXES = "json", "txt", "html", "xml", "prom", "jsonl"
JOBS = {
    "align": lambda python: ["align --size 2,3 --alignment 16 --malloc jemalloc"],
    "strict": lambda python: ["check --level quick --only align* --strict"],
    "sweep": lambda python: ["op aten::_weight_norm f32:3x2 f32:2x1 0 --sweep 20"],
    "hunt": lambda python: ["hunt aten::avg_pool3d aten::neg --cases 30"],
    "fault": lambda python: ["run --", python, ROOT / "docs/train.py"],
    "growth": lambda python: ["run --leaks --peak --budget 1MiB --", python, ROOT / "docs/grow.py"],
    "peak": lambda python: ["run --peak --", python, ROOT / "docs/spike.py"],
    "inspect": lambda python: ["inspect --no-children", str(os.getpid())],
}


def outputs(name):
    return " ".join(f"--output {name}/report.{suffix}" for suffix in SUFFIXES)


def without_clock(path):
    return re.sub(r"^memprobe_written_timestamp.*", "", path.read_text(), flags=re.M)


@pytest.mark.parametrize("job", JOBS)
def test_nothing_is_lost_on_the_way_through_json(job, python, tmp_path):
    for name in ("first", "again"):
        (tmp_path / name).mkdir()
    line, *more = JOBS[job](python)
    first = run(f"{outputs('first')} {line}", *more, cwd=tmp_path)
    checked((tmp_path / "first/report.json").read_text(), first.returncode)
    again = run(f"report first/report.json {outputs('again')}", cwd=tmp_path)
    assert (again.returncode, first.stderr.endswith(again.stderr)) == (first.returncode, True), again.stderr
    for suffix in SUFFIXES:
        assert without_clock(tmp_path / f"again/report.{suffix}") == without_clock(tmp_path / f"first/report.{suffix}")
    assert run("report first/report.jsonl", cwd=tmp_path).returncode == first.returncode


def has_all_of(new, old):
    if isinstance(old, dict):
        return all(key in new and has_all_of(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(has_all_of, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.json*")), ids=lambda path: path.name)
def test_a_report_of_each_release_opens_whole(path):
    shown = run("report --json", path)
    now = checked(shown.stdout, shown.returncode)
    if path.suffix == ".json":
        assert has_all_of(now, json.loads(path.read_text()))
    else:
        assert has_all_of(
            [json.loads(line) for line in run("report --format jsonl", path).stdout.splitlines()],
            [json.loads(line) for line in path.read_text().splitlines()],
        )
    for name in ("text", "html", "junit", "prometheus"):
        finished = run(f"report --format {name}", path)
        assert (finished.returncode, finished.stdout != "") == (shown.returncode, True), finished.stderr


def test_the_baseline_of_the_third_release_still_holds(python):
    one = result("run --peak --leaks --baseline 0.3.0-peak.json --", python, "0.3.0-job.py", cwd=SAVED)
    assert (one["status"], [found["kind"] for found in one["expected_findings"]]) == ("pass", ["leak"])
    assert one["peak"]["baseline_live_bytes"] > 0


def test_a_file_opens_however_it_was_saved_and_a_damaged_one_gets_its_position(tmp_path):
    path = tmp_path / "report"
    text, lines = (run(f"align --size 8 --format {name}").stdout for name in ("json", "jsonl"))
    for content in (text.encode("utf-16"), text.replace("\n", "\r\n").encode("utf-8-sig"), f"\n{lines}\n".encode()):
        path.write_bytes(content)
        assert "8 passed" in run("report", path).stdout
    for content, said in {
        "": "empty",
        text.replace('"platform": {', '"platform" {'): "line 6, column",
        lines[:-20]: "line 8, column",
        text.replace('"probe": "align"', '"probe": 1', 1): "result 1 is damaged",
        text.replace('"schema": 1', '"schema": 2'): "newer",
        lines + lines.replace('"started":"2', '"started":"1'): "compare",
        "[" * 100_000: "nested",
        "{}": "no report",
    }.items():
        path.write_text(content)
        assert said in usage_error("report", path)


def test_a_given_format_beats_the_suffix_and_stderr_keeps_the_verdict(tmp_path):
    finished = run("align --size 2 --alignment 16 --malloc jemalloc --format text --output a.json", cwd=tmp_path)
    assert (tmp_path / "a.json").read_text().startswith(("pass", "FAIL"))
    assert (finished.stdout, "misaligned: " in finished.stderr) == ("", True)
    assert "twice" in usage_error("align --output a.json --output ./a.json", cwd=tmp_path)
