"""Any device that PyTorch knows, on the back end in tests/fixtures/back_end."""

import os
import re
import subprocess

import pytest
from support import ROOT, again, outcome, outcomes, report, result, run, usage_error

FOLDER = ROOT / "tests/fixtures/back_end"
TOY = "--import toy --device toy --jobs 1"
ADD = "op aten::add.Tensor f32:3x5 f32:3x5"
MIB = 2**20
WITHOUT_HOLES = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # the toy stages each tensor on the host


@pytest.fixture(autouse=True)
def toy(build_operators, torch_facts, monkeypatch):
    if torch_facts["version"].split(".")[0] == "1" or int(torch_facts["version"].split(".")[1]) < 6:
        pytest.skip("the toy back end needs torch 2.6")
    monkeypatch.setenv("TOY_LIBRARY", str(build_operators(FOLDER / "toy.cpp")))
    monkeypatch.setenv("PYTHONPATH", str(FOLDER), prepend=os.pathsep)


def by_title(parsed, *words):
    return [one for one in parsed["results"] if all(word in one["id"] for word in words)]


def test_check_finds_the_back_end_by_itself_and_says_what_it_left_out():
    parsed = report("check --level quick --import toy --require toy:1")
    there = [one for one in parsed["results"] if one["device"] == "toy:0"]
    assert (parsed["status"], parsed["platform"]["devices"]) == ("pass", {"toy:0": "Toy One"})
    assert {one["device"] for one in parsed["results"]} == {"cpu", "toy:0"}
    passed = {one["probe"] for one in there if one["status"] == "pass"}
    assert passed == {"selftest", "align", "pin", "leak", "topk", "roialign"}
    assert {one["status"] for one in there if one["probe"] in ("selftest", "align", "pin", "topk")} == {"pass"}
    assert {one["obstacle"] for one in there if one["status"] == "skip"} == {"not-on-device"}
    fallbacks = {(one["probe"], name) for one in there for name in one.get("cpu_fallbacks", [])}
    assert ("roialign", "torchvision::roi_align") in fallbacks and "topk" not in dict(fallbacks)


def adding(count):
    return f"op aten::add.Tensor f32:{count} f32:{count}"


@pytest.mark.parametrize(
    "rows",
    [
        [
            ("misaligned", "align --size 24", "misaligned", "worst is 4-aligned"),
            ("not-pinned", "pin --size 4KiB", "not-pinned", "page-locked"),
            ("copy-drops-tail", "", "wrong-result", "u8 4097 from the host"),
        ],
        [
            ("overlap", "align --size 24", "wrong-result", "overlap"),
            ("copy-fills-gaps", "pin --size 4KiB", "out-of-bounds-write", "strides 2"),
        ],
        [
            ("wrong-topk", "topk --shape 8x64 --k 4", "wrong-result", "values"),
            ("wrong-neg", "op aten::neg i32:4", "wrong-result", "on the CPU"),
            ("stays-on-host", "op aten::neg f32:7", "wrong-result", "results are on the CPU"),
            ("drops-nan", "op aten::log f32:2=-1,2", "wrong-result", "is 0, but"),
            ("wrong-indices", "op aten::sort.stable f32:9 stable=false", "wrong-result", "of indices"),
            ("ignores-offset@10", adding(10), "wrong-result", "overlooks its storage offset"),
            ("writes-after@11", adding(11), "out-of-bounds-write", "output"),
            ("writes-before@12", adding(12), "out-of-bounds-write", "before"),
            ("writes-after-input@13", adding(13), "out-of-bounds-write", "self"),
            ("leaves-unset@14", adding(14), "uninitialized", "1 of the 14 elements"),
            ("host-overrun@15", adding(15), "out-of-bounds-write", "12 bytes"),
        ],
    ],
)
def test_each_planted_fault_is_found(rows):
    faults, lines, kinds, words = zip(*rows)
    parsed = report(f"check - {TOY}", input="\n".join(lines), env={"TOY_FAULTS": " ".join(faults)})
    findings = [finding for one in parsed["results"] for finding in one["findings"]]
    assert [finding["kind"] for finding in findings] == list(kinds)
    assert [part for part, finding in zip(words, findings) if part not in finding["message"]] == []


def test_the_twins_pass_and_a_fallback_or_a_missing_kernel_is_named():
    lines = {
        ADD: "pass",
        "op aten::neg i32:4": "pass",
        "op aten::sin f32:4 --backward": "pass",
        "op aten::log f32:3=0,-1,2": "pass",
        "op aten::sort.stable f32:9 stable=false": "pass",
        "op aten::sort.stable i32:40 stable=false": "pass",
        "op aten::sort.stable i32:40 stable=true": "wrong-result",
        "op aten::soft_margin_loss.out f32:2x1 f32:2x1 out=f32:scalar": "pass",  # it resizes its out= and back
        "op aten::erfinv f32:4": "skip",
        "op aten::log f64:4": "skip",
        "op aten::add.Tensor f32:2 f32:3": "rejected",
        "pin --batch 'list(f32:2)'": "pass",
    }
    results = report(f"check - {TOY}", input="\n".join(lines))["results"]
    assert [outcome(one) for one in results] == list(lines.values())
    add, neg, sin = results[:3]
    assert all("cpu-call" in one["detectors"] and "cpu_fallbacks" not in one for one in (add, neg))
    assert "aten::sin" in sin["cpu_fallbacks"] and "fell back to the CPU" in sin["notes"][0]
    assert outcome(again(neg)) == "pass"


def test_handles_are_not_taken_for_addresses_and_the_selftest_holds_with_them():
    plan = "align --size 2\npin\nselftest --quick\n"
    parsed = report(f"check - {TOY}", input=plan, env={"TOY_ALLOCATOR": "handles"})
    assert [outcome(one) for one in parsed["results"][:4]] == ["skip", "skip", "pass", "skip"]
    assert (parsed["status"], {outcome(one) for one in by_title(parsed, "selftest")}) == ("pass", {"pass"})


@pytest.mark.parametrize(
    "allocator, detector, size", [("", "device-storages", 4096), ("reports", "device-allocator", 4352)]
)
def test_leak_counts_the_devices_bytes(allocator, detector, size):
    one = result(f"leak aten::add.Tensor f32:4 f32:4 {TOY}", env={"TOY_FAULTS": "leaks", "TOY_ALLOCATOR": allocator})
    assert (outcome(one), detector in one["detectors"]) == ("leak", True)
    assert one["metrics"]["device_leaked_bytes_per_iteration"] == pytest.approx(size, rel=0.01)


def test_a_hunt_tells_wrong_integers_from_wrong_booleans_and_their_scripts_show_them(python, tmp_path):
    hunt = f"hunt aten::add.Tensor --cases 80 {TOY}"
    assert outcomes(report(hunt)) == {"pass"}
    env = {"TOY_FAULTS": "adds-in-float"}
    found = [one for one in report(hunt, env=env)["results"] if one["findings"]]
    assert sorted(one["params"]["args"][0].split(":")[0] for one in found) == ["bool", "i32"]
    for one in found:
        script = tmp_path / "show.py"
        run(f"op aten::add.Tensor {TOY} --repro", script, *one["params"]["args"], env=env)
        codes = [subprocess.run([python, script], env={**os.environ, **more}).returncode for more in (env, {})]
        assert codes == [1, 0]


def test_a_device_that_is_not_there_is_an_error_and_an_unknown_type_is_bad_usage():
    assert "--import MODULE" in usage_error("topk --device toy")
    assert "this PyTorch has toy" in usage_error("topk --device tyo --import toy")
    missing = report("align --size 2 --import toy --device xpu,toy:1", env={"TOY_DEVICES": "0"})["results"]
    assert [(one["status"], one["obstacle"], "NVIDIA" in one["reason"]) for one in missing] == [
        ("error", "no-gpu", False)
    ] * 2
    assert "No module named" in result("align --size 2 --import no_such_package --device toy")["reason"]
    assert report("check - --import toy --require toy:2", input="align --size 2\n")["status"] == "error"


@pytest.mark.parametrize("allocator", ["", "reports", "handles"])
def test_run_counts_a_devices_tensors_whatever_its_allocator_tells(python, allocator):
    env = {"TOY_ALLOCATOR": allocator, **WITHOUT_HOLES}
    one = result("run --leaks --peak --device toy --", python, FOLDER / "train.py", "leak", "100", env=env)
    (finding,) = one["findings"]
    assert (finding["kind"], finding["held_by"], "tensors on toy:0" in finding["message"]) == ("leak", "kept[*]", True)
    peak = one["device_peak"]
    assert (peak["device"], peak["live_bytes"] / MIB) == ("toy:0", pytest.approx(2 + 2 + 2 + 4 + 25, rel=0.03))
    (grown,) = (site for site in peak["sites"] if site.get("held_by") == "grown")
    assert (grown["bytes"] / MIB, grown["python_stack"][0]["source"]) == (
        pytest.approx(4, rel=0.01),
        "grown.resize_(2**20)",
    )
    assert [peak["roles"][role] / MIB for role in ("parameters", "optimizer")] == pytest.approx([2, 2], rel=0.01)


def test_a_healthy_job_on_the_device_passes_and_its_budget_is_the_devices(python):
    job = python, FOLDER / "train.py", "clean"
    assert (
        outcome(result("run --leaks --peak --device toy --budget 13MiB --", *job, "100", env=WITHOUT_HOLES)) == "pass"
    )
    assert outcome(result("run --peak --device toy:0 --budget 9MiB --", *job, "3")) == "over-budget"
    assert result("run --peak --device xpu --", *job, "1")["obstacle"] == "not-watched"


def test_a_dashboard_has_the_devices_leak_and_roles_under_its_name(python):
    job = python, FOLDER / "train.py", "leak", "100"
    served = run("run --leaks --peak --format prometheus --", *job, env=WITHOUT_HOLES).stdout
    for series in 'leaked_bytes{device="toy:0",', 'findings{probe="run",device="toy:0",kind="leak",':
        assert f"memprobe_{series}" in served
    assert re.search(r'memprobe_device_peak_live_bytes{device="toy:0",role="parameters",.*} 2097152', served)


def test_a_triton_kernel_is_checked_without_a_gpu(python):
    script = ROOT / "tests/fixtures/programs/triton_kernel.py"
    if subprocess.run([python, "-c", "import triton"]).returncode != 0:
        pytest.skip("this PyTorch came without Triton")
    wrong, right = (result("run --", python, script, how, env={"TRITON_INTERPRET": "1"}) for how in ("bare", "masked"))
    assert (outcome(wrong), outcome(right)) == ("out-of-bounds-read", "pass")
    assert any("tl.load" in frame.get("source", "") for frame in wrong["findings"][0]["python_stack"])
