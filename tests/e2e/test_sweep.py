import pytest
from support import ROOT, again, outcome, outcomes, report, result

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


def test_a_seed_gives_the_cases_and_shrinking_of_the_first_release():
    saved = ROOT / "tests/data/saved/0.1.0-sweeps.plan"
    assert [one["id"] for one in report("check", saved)["results"]] == saved.with_suffix(
        ".ids"
    ).read_text().splitlines()


@pytest.mark.quick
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


@pytest.mark.parametrize("seed", range(8))
def test_jobs_may_look_up_operators_in_the_middle_of_a_sweep(seed):
    assert report(f"roialign --shape 1x3x16x16 --sweep 20 --jobs 4 --seed {seed}")["counts"]["pass"] == 20
