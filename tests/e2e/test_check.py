import socket

import pytest
from support import checked, outcome, outcomes, report, result, run, usage_error

PLAN = "# bring-up\nmemprobe align --size 8 \\\n\t--allocator malloc  # small\n\npin --size '4 KiB'\n"


@pytest.mark.quick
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


def test_repeated_options_keep_their_order():
    assert result("check - --max-memory 1 --max-memory 1M", input="pin --size 4k")["status"] == "pass"
    assert result("check - --max-memory 1M --max-memory 1", input="pin --size 4k")["status"] == "error"


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_a_plan_can_come_through_a_socket(name):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"pin --size 4k\n")
        ours.shutdown(socket.SHUT_WR)
        assert result("check", name, stdin=theirs)["status"] == "pass"


@pytest.mark.parametrize(
    ("options", "line", "expected"),
    [
        ("--device cpu,cuda:0", "", "error"),
        ("--device cpu,cuda", "", "error"),
        ("--device all,cuda:0", "", "error"),
        ("", "--device cpu,cuda:0", "error"),
        ("--device all", "", "pass"),
        ("", "--device cpu,cuda", "pass"),
        ("", "--device all", "pass"),
        ("--strict", "--device all", "error"),
    ],
)
def test_a_gpu_is_required_when_it_is_named(bare_node, options, line, expected):
    assert report(f"check - {options}", input=f"align --size 2 {line}", **bare_node)["status"] == expected


def test_strict_makes_a_rejected_or_skipped_line_fail_the_build_unless_there_is_a_finding(python):
    def exit_code(options, *lines):
        return run(f"check - {options}", input="\n".join(["pin --size 4k", *lines])).returncode

    rejected, skipped = "op aten::topk f32:4 5", "align --allocator device"
    assert [exit_code("", rejected, skipped), exit_code("--strict")] == [0, 0]
    assert [exit_code("--strict", rejected), exit_code("--strict", skipped)] == [3, 3]
    assert exit_code("", rejected + " --strict") == 3
    assert exit_code("--strict", rejected + " --expect rejected") == 0
    assert exit_code("--strict", rejected, "align --malloc jemalloc") == 1


def test_an_only_pattern_that_matches_nothing_is_a_warning_and_under_strict_an_error():
    line = "check --device cpu --only 'pin/cpu/size*' --only tpok"
    finished = run(line)
    assert finished.returncode == 0
    assert "warning: --only 'tpok' matches no" in finished.stderr
    assert report(line + " --strict")["status"] == "error"
    assert run(line + " --strict --list").returncode == 3


def test_a_line_under_another_malloc_is_reported_as_that_ones():
    other, usual = "align --allocator malloc --malloc jemalloc\n", "align --allocator malloc\n"
    assert report("check -", input=other)["platform"]["malloc"].startswith("libjemalloc")
    said = run("check -", input=other).stdout
    assert "libjemalloc" in said and "glibc" not in said
    assert [one["malloc"][:11] for one in report("check -", input=other + usual)["results"]] == ["libjemalloc", "glibc"]
    metrics = run("check - --format prometheus", input=other + usual).stdout
    assert 'memprobe_min_alignment_bytes{device="cpu",allocator="malloc",report="align"} 16' in metrics
    assert 'allocator="malloc",malloc="libjemalloc.so.2",report="align"} 8' in metrics
