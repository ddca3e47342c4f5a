import subprocess

import pytest
from support import again, outcome, outcomes, report, result, run

pytestmark = pytest.mark.usefixtures("python")


def failures(parsed):
    return [one for one in parsed["results"] if one["status"] == "fail"]


@pytest.mark.parametrize("line", ["topk --sweep 1000", "roialign --sweep 1000", "leak --sweep 40"])
def test_a_preset_keeps_to_valid_input_and_raises_no_alarm(line):
    parsed = report(line)
    assert outcomes(parsed) == {"pass"}
    assert parsed["cases"] == int(line.split()[-1])
    for name in ("shape", "dtype", "layout"):
        assert len({str(one["params"][name]) for one in parsed["results"]}) > 4


def test_the_seed_decides_the_cases_and_the_number_of_workers_does_not():
    def ids(more):
        return [one["id"] for one in report(f"topk --k 2 --sweep 60 {more}")["results"]]

    assert ids("--seed 1 --jobs 1") == ids("--seed 1 --jobs 3") != ids("--seed 2")


def test_a_tail_bug_is_found_folded_and_shrunk_to_its_smallest_case(faulty):
    parsed = report("op faulty::tail_sum f32:4x16 --sweep 300", *faulty)
    (one,) = failures(parsed)
    (finding,) = one["findings"]
    assert finding["count"] > 5
    assert parsed["cases"] == len(parsed["results"]) + finding["count"] - 1
    assert finding["buffer"]["size_bytes"] == 9 * 4
    assert again(one)["findings"][0]["buffer"] == finding["buffer"]


def test_shrink_works_without_a_sweep():
    one = result("op torchvision::roi_align f32:2x3x8x8 f32:3x5=0,0,0,4,4,1,0,0,4,4,2,1,1,5,5 1.0 2 2 2 false --shrink")
    assert one["params"]["args"][0] == "f32:1x1x1x1"
    assert outcome(again(one)) == "out-of-bounds-read"


def test_index_values_are_varied():
    line = (
        "op aten::max_pool2d_with_indices_backward f32:1x1x1x1 f32:1x1x2x2 [2,2] [2,2] [0,0] [1,1] false i64:1x1x1x1=0"
    )
    assert outcomes(report(line + " --sweep 300")) & {"out-of-bounds-read", "out-of-bounds-write"}


def test_the_script_hands_the_operator_the_same_values_and_strides(faulty, python, tmp_path):
    tensors = "f32:2x3,f16:3x5:transposed,c64:4:strided,i64:2x2:expanded=0..99,qu8:3:scale0.05:zero9,bool:7:offset"
    tensors += ",f64:4x4:sparse:nnz5:uncoalesced,f32:4x4:csr:nnz3,bf16:70x70,f32:scalar"
    one = result(f"op faulty::show [{tensors}] --seed 5 --repro", tmp_path / "bug.py", *faulty)
    seen = one["findings"][0]["message"].split("last output was: ")[1].split()[-10:]
    assert subprocess.run([python, tmp_path / "bug.py"], capture_output=True, text=True).stderr.split()[-10:] == seen


@pytest.mark.parametrize(
    "line",
    [
        "roialign --shape 1x1x8x8 --dtype qu8 --expect crash",
        "leak --iterations 10 --expect leak",
        "op aten::randn.generator [2] generator=1 dtype=f64 device=cpu --then aten::topk %0 1 sorted=false"
        " --then aten::clone %1.1 memory_format=contiguous_format --expect crash",
    ],
)
def test_the_script_runs(python, tmp_path, line):
    assert run(line, "--repro", tmp_path / "bug.py").returncode == 1
    subprocess.run([python, tmp_path / "bug.py"], check=True)


def test_no_script_is_written_without_a_finding(tmp_path):
    assert "not written" in run("topk --k 1 --repro", tmp_path / "bug.py").stderr
    assert not list(tmp_path.iterdir())
