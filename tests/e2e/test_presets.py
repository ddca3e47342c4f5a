"""topk, roialign and selftest on the real kernels."""

import pytest
from support import again, outcome, outcomes, report, result

pytestmark = pytest.mark.usefixtures("python")


def test_topk_passes_on_every_dtype_layout_and_kind_of_values():
    parsed = report(
        "topk --shape 2x3x4x70 --k 1,70 --dtype f16,bf16,f32,f64,i8,u8,i16,i32,i64,qu8,qi8,qi32"
        " --layout contiguous,transposed,strided,offset,expanded,channels_last"
        " --values random,equal,ascending,descending,nan,inf"
    )
    skipped = 2 * 8 * 6  # nan for the integer dtypes
    assert parsed["counts"] == {"pass": 2 * 12 * 6 * 6 - skipped, "fail": 0, "rejected": 0, "skip": skipped, "error": 0}
    assert {"guard-pages", "reference"} <= set(parsed["results"][0]["detectors"])


@pytest.mark.quick
def test_one_option_gives_one_case_and_none_gives_a_set():
    assert outcome(result("topk --k 100")) == "pass"
    assert outcome(result("topk --shape 5x3 --dim 0 --k 5 --smallest --unsorted")) == "pass"
    assert report("topk")["counts"]["pass"] > 4


def test_a_dtype_that_the_kernel_lacks_is_an_error_when_asked_for():
    assert outcome(result("topk --dtype c64")) == "error"


def test_a_case_over_max_memory_is_refused_before_it_runs():
    assert "--max-memory" in result("topk --shape 1000000x1000000 --k 1")["reason"]


def test_without_a_sanitizer_the_result_lists_no_guard_pages():
    assert result("topk --k 2 --sanitizer none")["detectors"] == ["process-watch", "reference"]


@pytest.mark.parametrize("torch", ["python", "old_torch"])
def test_roialign_covers_float_and_quantized_with_each_argument_non_contiguous(request, torch):
    parsed = report("roialign --torch", request.getfixturevalue(torch))
    assert outcomes(parsed) == {"pass"}
    params = [r["params"] for r in parsed["results"] if "reference" in r["detectors"]]
    forms = {(p["dtype"], p["layout"] == "contiguous", p["box_layout"] == "contiguous") for p in params}
    assert forms >= {(dtype, a, b) for dtype in ("f32", "qu8") for a in (True, False) for b in (True, False)}


@pytest.mark.parametrize(
    "more", ["--dtype f16,f32,f64,qu8,qi8,qi32", "--dtype f32,f64 --backward", "--aligned --spatial-scale 0.3"]
)
def test_rounding_raises_no_alarm_on_thousands_of_boxes(more):
    assert outcomes(report(f"roialign --shape 1x2x20x20 --rois 3000 {more}")) == {"pass"}


def test_a_box_outside_the_batch_reads_past_input_in_the_named_kernel():
    one = result("roialign --shape 1x1x8x8 --box 1,0,0,4,4", env={"MEMPROBE_TORCH": ""})
    (finding,) = one["findings"]
    assert (finding["kind"], finding["buffer"]["name"], finding["buffer"]["size_bytes"]) == (
        "out-of-bounds-read",
        "input",
        256,
    )
    assert "roi_align_forward_kernel" in finding["stack"][0]["function"]
    assert one["reproduce"] == "memprobe roialign --shape 1x1x8x8 --box 1,0,0,4,4 --seed 0"
    assert outcome(again(one)) == "out-of-bounds-read"


def test_the_selftest_finds_every_kind_that_a_cpu_can_show_and_passes_each_twin():
    parsed = report("selftest")
    assert outcomes(parsed) == {"pass"}
    assert {finding["kind"] for one in parsed["results"] for finding in one["expected_findings"]} == {
        *("misaligned", "out-of-bounds-read", "out-of-bounds-write", "use-after-free", "invalid-free", "uninitialized"),
        *("input-modified", "wrong-result", "leak", "not-pinned", "structure-changed", "crash", "hang"),
    }


def test_the_selftest_fails_when_the_detectors_are_off():
    assert "unexpected" in outcomes(report("selftest --sanitizer none"))
