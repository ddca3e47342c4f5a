import pytest
from support import BINARY, checked, outcome, outcomes, report, result, run, usage_error

PLAN = "# bring-up\nmemprobe align --size 8 \\\n\t--allocator malloc  # small\n\npin --size '4 KiB'\n"


@pytest.fixture
def bare_node(tmp_path):
    """An installation with no LibTorch to be found, and no GPU."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "libexec/memprobe").mkdir(parents=True)
    (tmp_path / "bin/memprobe").write_bytes(BINARY.read_bytes())
    (tmp_path / "bin/memprobe").chmod(0o755)
    for helper in (BINARY.parents[1] / "libexec/memprobe").glob("*memprobe-*"):
        (tmp_path / "libexec/memprobe" / helper.name).symlink_to(helper)
    env = {"MEMPROBE_TORCH": "", "PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    return {"binary": tmp_path / "bin/memprobe", "env": env}


def test_quick_opens_with_the_selftest_and_covers_all_five_probes(python):
    parsed = report("check --level quick --require torch")
    passed = [one for one in parsed["results"] if one["status"] == "pass"]
    assert parsed["status"] == "pass"
    assert [*dict.fromkeys(one["probe"] for one in passed)] == [
        "check",
        "selftest",
        "align",
        "pin",
        "leak",
        "topk",
        "roialign",
    ]
    assert not {one["params"].get("kind") for one in passed} & {"hang", "structure-changed"}


def test_standard_passes(python):
    assert outcomes(report("check --device cpu")) == {"pass"}


def test_what_the_node_lacks_is_a_visible_skip_unless_required(bare_node):
    parsed = report("check", **bare_node)
    assert (parsed["status"], outcomes(parsed)) == ("pass", {"pass", "skip"})
    assert "no LibTorch" in run("check", **bare_node).stdout
    for required, lacking in (("torch", "topk/cpu"), ("cuda:8", "topk/cuda")):
        results = report(f"check --require {required}", **bare_node)["results"]
        assert {one["status"] for one in results if one["id"].startswith(lacking)} == {"error"}


@pytest.mark.parametrize("level", ["quick", "standard", "deep"])
def test_the_listed_suite_is_a_plan_with_the_same_cases(bare_node, level):
    listed = run(f"check --level {level} --list").stdout
    from_plan, built_in = report("check -", input=listed, **bare_node), report(f"check --level {level}", **bare_node)
    assert [one["id"] for one in from_plan["results"]] == [one["id"] for one in built_in["results"]]


def test_only_keeps_the_matching_cases():
    assert {
        one["probe"]
        for one in report("check --only align --only 'pin/cpu/size*'", env={"MEMPROBE_TORCH": "/none"})["results"]
    } == {"align", "pin"}
    assert "--only" in usage_error("check --only nothing")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_plan_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "plan").write_bytes(PLAN.replace("\n", line_end).encode(encoding))
    ids = [one["id"] for one in report("check", tmp_path / "plan")["results"]]
    assert ids == ["align/cpu/allocator=malloc,size=8,alignment=16", "pin/cpu/size=4KiB"]


@pytest.mark.parametrize(
    "bad",
    [
        "algin",
        "align --size x",
        "topk --shape 2 --k 3",
        "op aten::topk f32:2",
        "pin --batch 'list(",
        "check",
        "align; touch x",
        "align --output x",
    ],
)
def test_a_bad_line_is_reported_with_its_place_before_anything_runs(python, tmp_path, bad):
    (tmp_path / "site.plan").write_text(PLAN + bad)
    assert "site.plan:6:" in usage_error("check site.plan --format jsonl", cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["site.plan"]


def test_a_reproduce_line_can_be_pasted_and_ids_stay_unique(python):
    line = result("op aten::_pad_circular f64:1x2x2x2 [2,0,-1,2]")["reproduce"]
    finished = run("check - --json", input=f"{line}\n  again: {line} --expect uninitialized\n")
    assert [outcome(one) for one in checked(finished.stdout, finished.returncode)["results"]] == [
        "uninitialized",
        "pass",
    ]


def test_common_options_hold_for_lines_that_lack_their_own():
    parsed = report("check - --max-memory 1", input="pin --size 4k\npin --size 8k --max-memory 1M\n")
    assert [one["status"] for one in parsed["results"]] == ["error", "pass"]
