"""`run --record`, and `--baseline` of `run` and `check`."""

import shutil

import pytest
from support import ROOT, again, outcome, report, result, run, usage_error

PROGRAM = """
import multiprocessing, sys, threading, torch
torch.ops.load_library(sys.argv[1])
for step in range(300):
    torch.ones(2, 3).t().exp()
    torch.ones(step + 1).cos()
weight = torch.ones(9, 2, requires_grad=True)
torch.nn.functional.embedding(torch.tensor([8, 0, 3]), weight).sum().backward()
torch.arange(9.0)[4::2].sin()
torch.frombuffer(bytearray(10), dtype=torch.float32, offset=2).tan()
torch.ops.sound.firsts(torch.rand(50), torch.tensor([0, 7, 50]))
torch.ops.sound.head(weight)
torch.vmap(torch.ops.sound.negate)(torch.ones(2, 2))
try:
    torch.ones(2).dot(torch.ones(3))
except RuntimeError:
    pass
torch.library.custom_op("mine::same", lambda x: x.clone(), mutates_args=(), schema="(Tensor x) -> Tensor")(weight)
for kind, work in (threading.Thread, torch.ones(2).erf), (multiprocessing.Process, torch.ones(2).erfc):
    helper = kind(target=work)
    helper.start()
    helper.join()
"""


@pytest.fixture(scope="module")
def recorded(python, hunted, tmp_path_factory):
    plan = tmp_path_factory.mktemp("recorded") / "calls.plan"
    return result("run --record", plan, "--", python, "-c", PROGRAM, hunted[1]), plan


def test_the_plan_has_each_distinct_call_with_its_layout_and_indices(recorded, hunted):
    one, plan = recorded
    lines = plan.read_text().splitlines()
    assert (one["status"], one["metrics"]["recorded_calls"]) == ("pass", sum(line.startswith("op ") for line in lines))
    for start in [
        "aten::exp f32:3x2:strides1x3=1",
        "aten::embedding f32:9x2=1 i64:3=8,0,3",
        "aten::embedding_dense_backward f32:3x2:strides0x0=1 i64:3=8,0,3",
        "aten::sin f32:3:strides2:offset4=4,6,8",
        "aten::tan f32:2:byteoffset2=0",
        f"sound::head f32:9x2=1 --backward --load {hunted[1]}",
        "aten::erf ",
        "aten::erfc ",
    ]:
        assert sum(line.startswith(f"op {start}") for line in lines) == 1, start
    assert any("sound::firsts" in line and "i64:3=0,7,50" in line for line in lines)
    assert sum(line.startswith("op aten::cos") for line in lines) == 64
    assert not any(line.startswith(("op aten::dot", "op mine::")) for line in lines)
    assert "calls of mine::same were not recorded: it is written in Python" in one["notes"]


def test_an_operator_that_takes_a_path_is_not_recorded(python, hunted, tmp_path):
    script = f"import torch; torch.ops.load_library('{hunted[1]}'); torch.ops.unreachable.decode(torch.ones(2), 'a')"
    one = result("run --record", tmp_path / "plan", "--", python, "-c", script)
    plan = (tmp_path / "plan").read_text()
    assert "op aten::ones" in plan and "op unreachable::" not in plan
    assert any("unreachable::decode" in note and "files" in note for note in one["notes"])


def test_check_and_hunt_run_the_plan_from_any_folder(recorded):
    one, plan = recorded
    parsed = report("check", plan, cwd="/")
    assert parsed["counts"]["pass"] == len(parsed["results"]) == one["metrics"]["recorded_calls"]
    assert not any("/" in one["id"][len("op/cpu/") :] for one in parsed["results"])
    assert result("hunt sound::firsts --cases 1 --from", plan, cwd="/")["metrics"]["given_cases"] == 1


@pytest.mark.parametrize(
    "call, kind",
    [
        # The same sizes as many calls before it, so the plan has no room for it.
        ("[ops.hunted.firsts(torch.ones(40), torch.tensor([n, 40])) for n in range(41)]", "out-of-bounds-read"),
        ("ops.hunted.firsts(torch.ones(4), torch.tensor([2**50, 0]))", "crash"),
        ("torch.ones(2, 1).expand(2, 3)[0].median(0)", "out-of-bounds-read"),
    ],
)
def test_a_finding_in_an_operator_gets_an_op_command_that_shows_it(python, hunted, tmp_path, call, kind):
    script = f"import torch\nfrom torch import ops\nops.load_library({str(hunted[1])!r})\n{call}"
    (finding,) = result("run --record", tmp_path / "plan", "--", python, "-c", script)["findings"]
    assert finding["reproduce"].startswith("memprobe op " + finding["operator"].partition(".")[0])
    assert outcome(again(finding)) == finding["kind"] == kind


def test_recording_and_hunting_work_with_this_release(python, tmp_path):
    script = "import torch\ntorch.ones(2, 3, requires_grad=True).tanh().sum().backward()"
    assert result("run --record", tmp_path / "plan", "--", python, "-c", script)["status"] == "pass"
    one = result("hunt aten::tanh.default --cases 10 --from", tmp_path / "plan")
    assert (one["status"], one["metrics"]["given_cases"]) == ("pass", 2)  # forward, and with its backward pass


def test_an_old_pytorch_records_and_unset_still_works(old_torch, tmp_path):
    script = "import torch\ntorch.ones(2, requires_grad=True).exp().sum().backward()\n"
    script += "torch.empty(3).fill_(1)\ntorch.empty(3, dtype=torch.int64).zero_()\ntorch.empty(3).sin()"
    one = result("run --unset --record", tmp_path / "plan", "--", f"{old_torch}/bin/python", "-c", script)
    assert [finding["kind"] for finding in one["findings"]] == ["uninitialized"]
    assert "op aten::exp f32:2=1\n" in (tmp_path / "plan").read_text()


def test_the_walkthrough_goes_from_a_test_suite_to_a_minimal_call(python, build_operators, tmp_path):
    shutil.copy(build_operators(ROOT / "docs/window_sum.cpp"), tmp_path / "libdemo.so")
    shutil.copy(ROOT / "docs/test_window_sum.py", tmp_path)
    assert run("run --record calls.plan --", python, "-m", "unittest", cwd=tmp_path).returncode == 0
    one = result("hunt --from calls.plan", cwd=tmp_path)
    assert (
        f"FAIL  hunt  cpu  demo::window_sum {' '.join(one['params']['args'])}  [{one['input_class']} input]"
        in (ROOT / "docs/guides/kernels.md").read_text()
    )


def test_what_cannot_be_recorded_is_no_pass_and_keeps_the_old_plan(python, tensor_program, tmp_path):
    plan = tmp_path / "plan"
    plan.write_text("old")
    for command in [tensor_program, "0"], [python, "-c", "import torch"]:
        one = result("run --record", plan, "--", *command)
        assert (one["status"], "no plan was written" in one["reason"], plan.read_text()) == ("error", True, "old")
    assert "--record" in usage_error("run --record /nowhere/plan -- true")
    assert "--leaks" in usage_error("run --leaks --record", plan, "--", "true")


def test_a_call_that_cannot_be_written_down_is_an_error_and_does_not_stop_the_program(python, tmp_path):
    script = "import resource, torch\ntorch.zeros(1)\nresource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))\ntorch.ones(2)"
    one = result("run --record", tmp_path / "plan", "--", python, "-c", script)
    assert (one["status"], one["metrics"]["exit_code"], "could not be recorded" in one["reason"]) == ("error", 0, True)


def test_a_baseline_of_run_survives_an_edit_and_another_checkout(python, tmp_path):
    start = "import ctypes, sys, torch\nvalues = torch.ones(5)\n"
    known, new = "ctypes.string_at(values.data_ptr(), 21)\n", "ctypes.string_at(values.data_ptr() + 1, 20)\n"

    def play(checkout, text, options):
        (tmp_path / checkout).mkdir()
        (tmp_path / checkout / "job.py").write_text(text)
        return run(f"run --json {options} --", python, tmp_path / checkout / "job.py", cwd=tmp_path / checkout)

    (tmp_path / "known.json").write_text(first := play("a", start + known, "").stdout)
    moved = play("b", start + "\n\n" + known, "--baseline ../known.json")
    assert moved.returncode == 0 and all('"id": "run/cpu/python3 job.py"' in text for text in (first, moved.stdout))
    assert play("c", start + new, "--baseline ../known.json").returncode == 1
    assert play("d", start + known + "values = torch.ones(5)\n" + known, "--baseline ../known.json").returncode == 1
    assert play("e", start + known + "sys.exit(4)", "--baseline ../known.json").returncode == 3


def test_the_baselines_and_the_recorded_plan_of_the_second_release_still_hold(python, hunted):
    saved = ROOT / "tests/data/saved"
    job = result("run --baseline 0.2.0-run.json --", python, "0.2.0-job.py", cwd=saved)
    assert (job["status"], [one["kind"] for one in job["expected_findings"]]) == ("pass", ["out-of-bounds-read"])
    hunt = report("hunt hunted::twice --cases 60 --baseline 0.2.0-hunt.jsonl", *hunted, cwd=saved)
    assert hunt["status"] == "pass" and all(one["expected_findings"] for one in hunt["results"])
    calls = report("check 0.2.0-recorded.plan", cwd=saved)
    assert calls["status"] == "pass"
    assert [one["id"] for one in calls["results"]] == (saved / "0.2.0-recorded.ids").read_text().splitlines()


def test_a_baseline_of_check_may_be_saved_in_any_usual_way(hunted, tmp_path):
    plan, known = tmp_path / "plan", tmp_path / "known"
    plan.write_text("op hunted::twice f32:2:expanded\nop hunted::firsts f32:2 i64:2=0,2 --sweep 40\n")
    as_json, as_lines = (run(f"check --format {name}", plan, *hunted).stdout for name in ("json", "jsonl"))
    refreshed = run("check --json --baseline -", plan, *hunted, input=as_json).stdout
    texts = [as_lines, refreshed, "starting\n" + as_json.replace("\n", "\r\n")]
    for content in [*map(str.encode, texts), as_json.encode("utf-16"), as_json.encode("utf-8-sig")]:
        known.write_bytes(content)
        assert report("check --baseline", known, plan, *hunted)["status"] == "pass"
    plan.write_text("op hunted::twice f32:3:expanded\n")
    assert report("check --baseline", known, plan, *hunted)["status"] == "fail"
    for text, why in {
        "": "no report",
        as_json[:-300]: "cut off",
        as_json.replace('"schema": 1', '"schema": 2'): "newer",
        as_json.replace('"schema": 1', '"schema": "1"'): 'its schema is "1", where memprobe writes the number 1',
    }.items():
        known.write_text(text)
        assert why in usage_error("check --baseline", known, plan, *hunted)


@pytest.mark.parametrize("name", ["0.1.0.json", "0.1.0.jsonl"])
def test_a_report_of_the_first_release_is_a_baseline(name):
    assert report("check - --baseline", ROOT / "tests/data/saved" / name, input="align --size 8")["status"] == "pass"
