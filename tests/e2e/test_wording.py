"""Findings as a person reads them."""

from support import result, run

READS_PAST_GRAD = "aten::_pdist_backward f32:1 f32:3x2 2.0 f32:3"


def test_the_first_byte_past_the_end_is_named_with_its_element():
    (finding,) = result(f"op {READS_PAST_GRAD}")["findings"]
    assert finding["message"] == (
        "read the first byte past the end of the input grad (4 bytes): element 1, where the last is 0"
    )
    assert "step" not in finding


def test_a_chain_names_the_failing_step_and_keeps_its_operator_in_the_title():
    long_step = "aten::clone f32:1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1"
    line = f"op {long_step} --then aten::flatten.using_ints %0 --then aten::neg %1"
    line += " --then aten::_pdist_backward %2 f32:3x2 2.0 f32:3"
    (finding,) = result(line)["findings"]
    assert (finding["step"], finding["operator"]) == (3, "aten::_pdist_backward")
    assert finding["message"].startswith("in step 3 (aten::_pdist_backward): read the first byte past the end of")
    assert "the output of step 2 (4 bytes)" in finding["message"]
    assert "aten::_pdist_backward" in run(line).stdout.splitlines()[0]


def test_unset_output_in_a_chain_names_its_step():
    (finding,) = result("op aten::neg f32:2 --then aten::_pad_circular f64:1x2x2x2 [2,0,-1,2]")["findings"]
    assert (finding["kind"], finding["step"]) == ("uninitialized", 1)


def test_extreme_integers_are_shown_as_numbers():
    small, large = (run(f"op aten::neg i8:{size}=some-inf").stdout for size in (8, 100))
    assert "some-inf" not in small + large
    assert "i8:100(with -128 and 127)" in large
    assert len(small.splitlines()[0].partition("i8:8=")[2].split(",")) == 8


def test_allocators_that_fail_alike_share_one_explanation():
    text = " ".join(run("align --size 2 --alignment 16 --malloc jemalloc").stdout.split())
    assert (text.count("FAIL"), text.count("the C standard"), text.count("for all 4:")) == (4, 1, 1)
