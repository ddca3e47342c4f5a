"""`op --backward`, `--equivalent` and `--keep`, and the classes of a sweep."""

import subprocess

import pytest
from support import outcome, report, result, usage_error


def test_an_unset_gradient_is_found_only_with_backward(hunted):
    assert outcome(result("op hunted::head f32:3x2", *hunted)) == "pass"
    (finding,) = result("op hunted::head f32:3x2 --backward", *hunted)["findings"]
    assert (finding["kind"], finding["buffer"]["name"], finding["buffer"]["offset_bytes"]) == (
        "uninitialized",
        "x.grad",
        8,
    )
    assert outcome(result("op sound::head f32:3x2 --backward", *hunted)) == "pass"
    assert outcome(result("op aten::exp f32:3x2 --then hunted::head %0 --backward", *hunted)) == "uninitialized"


def test_backward_leaves_out_what_has_no_derivative_and_is_no_pass_without_any(hunted):
    one = result("op aten::native_batch_norm f32:4x2 f32:2 f32:2 f32:2 f32:2=1 true 0.1 1e-5 --backward")
    assert (one["status"], one["params"]["without_gradient"]) == ("pass", ["running_mean", "running_var"])
    assert outcome(result("op aten::cat [f32:2,i64:2,c64:1] --backward")) == "pass"
    for call in ("aten::neg i64:3", "sound::twice f32:3", "aten::argmax f32:3"):
        one = result(f"op {call} --backward", *hunted)
        assert (one["status"], "no backward pass" in one["reason"]) == ("rejected", True)


def test_backward_works_on_an_old_libtorch(old_torch):
    assert outcome(result("op aten::mm f32:2x3:strided f32:3x2 --backward --equivalent --torch", old_torch)) == "pass"


@pytest.mark.parametrize("call", ["twice f32:2x3:transposed", "twice f32:3:strided", "negate.out f32:3 out=f32:3"])
def test_equivalent_compares_with_the_plain_call(hunted, call):
    assert outcome(result(f"op hunted::{call} --equivalent", *hunted)) == "wrong-result"
    assert outcome(result(f"op sound::{call} --equivalent", *hunted)) == "pass"


def test_the_gradient_of_repeated_elements_may_be_spread_in_any_way():
    line = "op aten::stft.center f32:2:expanded 1 1 center=false return_complex=false --backward --equivalent"
    assert outcome(result(line)) == "pass"


def test_an_exempt_operator_says_why_it_is_not_compared():
    one = result("op aten::is_contiguous f32:3:strided --equivalent")
    assert (one["status"], "tells of the layout" in one["notes"][0]) == ("pass", True)


@pytest.mark.parametrize(
    "call, shown",
    [
        ("twice f32:2x3:transposed --equivalent", "on contiguous tensors"),
        ("negate.out f32:3 out=f32:3 --equivalent", "without out="),
        ("head f32:3x2 --backward", "never written"),
    ],
)
def test_the_script_shows_it_in_plain_python_and_not_for_the_twin(python, hunted, tmp_path, call, shown):
    script = tmp_path / "bug.py"
    result(f"op hunted::{call} --repro", script, *hunted)
    finished = subprocess.run([python, script], capture_output=True, text=True)
    assert (finished.returncode, shown in finished.stderr) == (1, True), finished.stderr
    script.write_text(script.read_text().replace("ops.hunted.", "ops.sound."))
    subprocess.run([python, script], check=True)


def test_a_sweep_gives_each_case_its_class():
    given, *others = report("op aten::neg f32:2x3 --sweep 300")["results"]
    assert given["input_class"] == "given"
    equivalent = {one["params"]["args"][0] for one in others if one["input_class"] == "equivalent"}
    assert equivalent == {"f32:2x3:transposed", "f32:2x3:strided", "f32:2x3:offset"}
    assert "input_class" not in result("op aten::neg f32:2x3")


def test_keep_holds_an_argument_through_sweeping_and_shrinking(hunted):
    results = report("op hunted::firsts f32:6 i64:4=0,1,3,6 --sweep 100 --keep offsets", *hunted)["results"]
    assert {one["params"]["args"][1] for one in results} == {"i64:4=0,1,3,6"}
    assert "out-of-bounds-read" in map(outcome, results)
    assert {one["params"]["k"] for one in report("topk --shape 4x9 --k 2 --sweep 30 --keep k")["results"]} == {2}
    assert "there are offsets, values" in usage_error("op hunted::firsts f32:6 i64:1 --shrink --keep x", *hunted)
    assert "--keep is for" in usage_error("op aten::neg f32:2 --keep self")
