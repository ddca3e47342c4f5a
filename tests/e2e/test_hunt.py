"""`ops` and `hunt`, on tests/fixtures/hunted_operators.cpp and on LibTorch's own operators."""

import json
import os
import pty
import shutil
import signal
import subprocess
import xml.etree.ElementTree

import pytest
from support import BINARY, ROOT, again, checked, outcome, report, result, run, usage_error

QUICK = "hunted::twice hunted::negate hunted::firsts hunted::head"


def failures(parsed):
    return {
        (one["params"]["op"], one["input_class"], outcome(one)) for one in parsed["results"] if one["status"] == "fail"
    }


def verdicts(results):
    return sorted((one["id"], one["status"], one["reproduce"].split(" --torch")[0]) for one in results)


@pytest.fixture(scope="module")
def planted(hunted):
    return report("hunt 'hunted::*' --timeout 1", *hunted)


@pytest.fixture
def package(hunted, tmp_path):
    """A folder with a Python package that loads the library."""
    (tmp_path / "kernels").mkdir()
    shutil.copy(hunted[1], tmp_path / "kernels/native.so")
    (tmp_path / "kernels/__init__.py").write_text(
        "import torch\nprint('hello')\ntorch.ops.load_library(__path__[0] + '/native.so')\n"
    )
    return tmp_path


def test_ops_lists_schemas_and_back_ends(hunted):
    listed = json.loads(run("ops --json aten::topk 'torchvision::nms' torch.ops.aten.abs.default").stdout)
    by_name = {one["name"]: one for one in listed["operators"]}
    assert (listed["schema"], list(by_name)) == (
        1,
        ["aten::abs", "aten::topk", "aten::topk.values", "torchvision::nms"],
    )
    assert by_name["aten::topk"]["schema"].startswith("aten::topk(Tensor self, ")
    assert "CPU" in by_name["aten::topk"]["backends"]
    assert not any("Autograd" in name for name in by_name["torchvision::nms"]["backends"])
    own = run("ops", *hunted).stdout.splitlines()
    assert {line.partition("::")[0] for line in own} == {"hunted", "sound", "unreachable"}
    assert "unreachable::in_python(Tensor x) -> Tensor  [no native kernel]" in own
    assert len(run("ops 'neg*'", *hunted).stdout.splitlines()) == 4
    assert "did you mean aten::topk" in usage_error("ops tokp")


def test_import_loads_what_python_would(package):
    assert run("ops hunted::twice --import kernels", cwd=package).stdout.startswith("hunted::twice(Tensor x)")
    one = result("op hunted::twice f32:2:expanded --import kernels --repro bug.py", cwd=package)
    assert (outcome(one), "--import kernels" in one["reproduce"]) == ("out-of-bounds-read", True)
    assert '__import__("kernels")' in (package / "bug.py").read_text()
    for module, why in {"absent": "No module named 'absent'", "json": "loads no library that registers"}.items():
        one = result(f"hunt --import {module}")
        assert (one["status"], why in one["reason"]) == ("error", True)


def test_each_planted_fault_is_found_in_its_class(planted):
    assert failures(planted) >= {
        ("hunted::twice", "equivalent", "wrong-result"),
        ("hunted::twice", "equivalent", "out-of-bounds-read"),
        ("hunted::negate.out", "equivalent", "wrong-result"),
        ("hunted::firsts", "arbitrary", "out-of-bounds-read"),
        ("hunted::head", "arbitrary", "uninitialized"),
        ("hunted::picky", "arbitrary", "out-of-bounds-read"),
        ("hunted::halvings", "arbitrary", "hang"),
    }
    assert {name for name, kind, _ in failures(planted) if kind != "arbitrary"} == {
        "hunted::twice",
        "hunted::negate.out",
    }
    classes = [one["input_class"] for one in planted["results"] if one["findings"]]
    assert classes == sorted(classes, reverse=True)
    (passed,) = (one for one in planted["results"] if one["status"] == "pass")
    assert (passed["params"]["op"], passed["metrics"]["cases"]) == ("hunted::negate", 500)
    assert passed["metrics"]["equivalent_cases"] > 0 < passed["metrics"]["backward_cases"]


def test_each_again_line_shows_its_finding_and_is_shrunk(planted):
    for one in planted["results"]:
        assert outcome(again(one)) == outcome(one), one["reproduce"]
    (smallest,) = (one for one in planted["results"] if ",equivalent,out-of-bounds-read," in one["id"])
    assert [len(word.replace("1x", "")) for word in smallest["params"]["args"]] <= [len("f32:2x1:expanded")]


@pytest.mark.quick
def test_the_clean_twins_pass(hunted):
    parsed = report("hunt 'sound::*'", *hunted)
    assert [one["reproduce"] for one in parsed["results"] if one["status"] != "pass"] == []
    assert parsed["cases"] == sum(one["metrics"]["cases"] for one in parsed["results"]) > 100


def test_operators_that_differ_by_design_or_by_rounding_pass():
    names = "sum.dim_IntList argmax softmax.int var.correction fft_ifft.default dropout stride.int _linalg_det.default"
    parsed = report(f"hunt {names} --cases 150")
    assert [kind for _, kind, _ in failures(parsed) if kind != "arbitrary"] == []
    reached = {one["params"]["op"] for one in parsed["results"] if one["status"] in ("pass", "fail")}
    assert len(reached) >= len(names.split()) and parsed["counts"]["skip"] == parsed["counts"]["error"] == 0


def test_an_operator_that_is_not_reached_is_a_visible_skip(hunted, tmp_path):
    parsed = report("hunt 'unreachable::*' aten::from_file.default --cases 20", *hunted, cwd=tmp_path)
    reasons = {one["params"]["op"]: one["reason"] for one in parsed["results"] if one["status"] == "skip"}
    assert "the last refusal was: it takes nothing" in reasons["unreachable::never"]
    assert "files" in reasons["unreachable::save"] and "files" in reasons["aten::from_file"]
    assert "no native kernel" in reasons["unreachable::in_python"]
    assert (parsed["status"], list(tmp_path.iterdir())) == ("error", [])
    text = run("hunt 'unreachable::*' sound::twice --cases 20", *hunted)
    assert (text.returncode, text.stdout.count("skip  hunt  cpu  ")) == (0, 3)
    assert run("hunt unreachable::never sound::twice --cases 20 --strict", *hunted).returncode == 3


def test_a_given_call_is_reported_as_it_stands_and_apart_from_malformed_ones(hunted, tmp_path):
    plan = tmp_path / "calls.plan"
    lines = [
        "align",
        "op hunted::firsts f32:6 i64:3=0,2,6",
        "op hunted::firsts f32:6 i64:4=0,2,6,6",
        "op hunted::head f32:3x2",
    ]
    plan.write_text("".join(f"{line} --load {hunted[1]}\n" for line in lines))
    parsed = report("hunt firsts head --from", plan)
    kinds = {(name, kind) for name, kind, _ in failures(parsed)}
    assert kinds == {(name, kind) for name in ("hunted::firsts", "hunted::head") for kind in ("given", "arbitrary")}
    assert [one["params"]["args"] for one in parsed["results"] if one["input_class"] == "given"] == [
        ["f32:6", "i64:4=0,2,6,6"],
        ["f32:3x2"],
    ]
    plan.write_text("op hunted::firsts f32:6 i64:3=0,2,6\n")
    kept = report("hunt firsts --keep offsets --keep values --from", plan, *hunted)
    assert (kept["status"], kept["results"][0]["metrics"]["given_cases"]) == ("pass", 1)


def test_bad_usage_names_its_cause(hunted, tmp_path):
    (tmp_path / "bad.plan").write_text("op aten::neg f32:2\nop aten::neg f32:2 3\n")
    (tmp_path / "none.plan").write_text("align\n")
    for line, why in {
        "--shard 3/2": "--shard",
        "--shard 2": "I/N",
        "aten::neg.default --shard 2/2": "empty",
        "--cases 0": "--cases",
        "--minutes -1": "--minutes",
        "aten::neg --keep slef": "no argument is named 'slef'",
        "aten::neg --from bad.plan": "bad.plan:2",
        "--from none.plan": "no operator call",
        "--from gone.plan": "No such file",
        "--expect crash": "--expect",
        "'nothing::*'": "no operator matches",
    }.items():
        assert why in usage_error(f"hunt {line}", cwd=tmp_path)


def test_the_shards_of_the_slurm_recipe_equal_the_whole(hunted, tmp_path):
    words = [*QUICK.split(), "unreachable::never", "--cases", "60", *hunted]
    for task in "123":
        env = {
            "SLURM_ARRAY_TASK_ID": task,
            "SLURM_ARRAY_TASK_COUNT": "3",
            "PATH": f"{BINARY.parent}:{os.environ['PATH']}",
        }
        subprocess.run(["sh", ROOT / "deploy/slurm/hunt.sbatch", *words], env={**os.environ, **env}, cwd=tmp_path)
    parts = [json.loads(line) for path in tmp_path.glob("hunt/*.jsonl") for line in path.read_text().splitlines()]
    assert verdicts(parts) == verdicts(report("hunt --jobs 1", *words)["results"])
    from_zero = [one for shard in "012" for one in report(f"hunt --shard {shard}/3", *words)["results"]]
    assert verdicts(from_zero) == verdicts(parts)
    assert report("hunt --baseline", tmp_path / "hunt", *words)["status"] == "pass"


def test_a_baseline_leaves_only_new_findings_in_every_format_and_checkout(hunted, tmp_path):
    known = tmp_path / "known.json"
    assert run("hunt hunted::twice --cases 60 --json --output", known, *hunted).returncode == 1
    moved = "--load", shutil.copy(hunted[1], tmp_path / "elsewhere.so")
    parsed = report("hunt hunted::twice --cases 60 --baseline", known, *moved)
    assert parsed["status"] == "pass" and all(one["expected_findings"] for one in parsed["results"])
    junit = run("hunt hunted::twice hunted::head --cases 60 --format junit --baseline", known, *moved)
    failed = xml.etree.ElementTree.fromstring(junit.stdout).findall(".//testcase[failure]")
    assert (junit.returncode, {case.get("name").partition(",")[0] for case in failed}) == (1, {"hunt/cpu/hunted::head"})
    text = run("hunt hunted::twice --cases 60 --baseline", known, *moved)
    assert (text.returncode, "FAIL" in text.stdout) == (0, False)


@pytest.mark.parametrize("to_file", [False, True])
def test_findings_stream_and_an_interrupt_keeps_them(hunted, tmp_path, to_file):
    terminal, stderr = pty.openpty()
    words = ["--json", "--output", tmp_path / "kept.json"] if to_file else []
    command = [
        BINARY,
        "hunt",
        "hunted::twice",
        "sound::twice",
        "sound::noisy",
        "--minutes",
        "60",
        "--jobs",
        "1",
        *hunted,
        *words,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as hunt:
        shown = b""
        while b"1/3 operators" not in shown:
            shown += os.read(terminal, 1000)
        assert to_file or hunt.stdout.readline().startswith("FAIL  hunt  cpu  hunted::twice")
        hunt.send_signal(signal.SIGINT)
        rest = hunt.stdout.read()
    assert hunt.returncode == -signal.SIGINT
    if to_file:
        kept = checked((tmp_path / "kept.json").read_text(), 1)
        assert ("hunted::twice", "equivalent", "wrong-result") in failures(kept)
        assert [one["obstacle"] for one in kept["results"] if one["status"] == "error"] == ["interrupted"]
    else:
        assert "it was interrupted with 1 of 3 operators done" in rest


def test_operators_that_the_time_does_not_reach_are_skips(hunted):
    parsed = report("hunt 'sound::*' --minutes 0.00001", *hunted)
    assert {one["reason"] for one in parsed["results"]} == {"--minutes ran out before its turn"}
    assert parsed["status"] == "error"


def test_it_finds_the_layout_bugs_of_the_pinned_libtorch():
    found = failures(report("hunt aten::_scaled_dot_product_flash_attention_for_cpu aten::avg_pool3d --cases 40"))
    for name in ("aten::_scaled_dot_product_flash_attention_for_cpu", "aten::avg_pool3d.out"):
        assert (name, "equivalent", "wrong-result") in found
