"""Each works, or says what was weakened or refused. tests/system/vm has those that need a kernel of their own."""

import resource
import subprocess

import pytest
from support import limited, outcome, result, run, usage_error

GIB = 1 << 30


def test_among_200_000_live_blocks_faults_are_still_found(faulty):
    scratch = result("op faulty::run f32:4 many_blocks_and_scratch_overrun", *faulty)["findings"][0]
    assert scratch["kind"] == "out-of-bounds-write"
    assert scratch["buffer"] == {"name": "scratch", "size_bytes": 32, "offset_bytes": 32}
    assert outcome(result("op faulty::run f32:4 many_blocks_and_read_past", *faulty)) == "out-of-bounds-read"


def test_a_low_ulimit_v_still_guards(faulty):
    low = limited(resource.RLIMIT_AS, 2 * GIB)
    assert outcome(result("op faulty::run f32:4 read_past", *faulty, **low)) == "out-of-bounds-read"
    assert outcome(result("op faulty::run f32:4 clean", *faulty, **low)) == "pass"


@pytest.mark.parametrize("mebibytes", [100, 300, 500, 600, 700, 800, 1000, 1500])
def test_no_ulimit_v_gives_a_false_alarm_or_a_silent_pass(faulty, mebibytes):
    assert outcome(result("topk --k 1")) == "pass"  # the compiler would not run under the limit
    low = limited(resource.RLIMIT_AS, mebibytes << 20)
    for size in ("4", "20000000"):
        clean = result(f"op faulty::run f32:{size} clean", *faulty, **low)
        planted = result(f"op faulty::run f32:{size} read_past", *faulty, **low)
        assert clean["status"] == "pass" or "ulimit -v" in clean["reason"]
        assert outcome(planted) == "out-of-bounds-read" or "ulimit -v" in planted.get("reason", str(planted["notes"]))


def test_threads_that_cannot_start_under_ulimit_v_are_no_crash_of_the_operator(python):
    assert outcome(result("topk --k 1")) == "pass"
    one = result("op aten::exp f32:10000000 --threads 256", **limited(resource.RLIMIT_AS, 2 * GIB))
    assert one["status"] == "error"
    assert "ulimit -v allows a process 2 GiB" in one["reason"]


def test_without_a_home_to_write_to_it_builds_for_this_run_and_leaves_nothing(python, tmp_path):
    finished = run("topk --k 1", env={"HOME": "/proc/self", "XDG_CACHE_HOME": "", "TMPDIR": str(tmp_path)})
    assert finished.returncode == 0
    assert "no cache folder to write to" in finished.stderr
    assert not list(tmp_path.iterdir())


def test_a_check_needs_no_room_on_any_disk(python):
    assert outcome(result("topk --k 1")) == "pass"
    assert outcome(result("topk --k 1", **limited(resource.RLIMIT_FSIZE, 0))) == "pass"


@pytest.mark.parametrize(
    ("line", "plan", "said"),
    [
        ("align --size 0..100000", "", "at most 100000"),
        ("topk --k 1..1000 --shape " + ",".join(f"{n}x1000" for n in range(101)), "", "limit is 100000"),
        ("topk --sweep 100001", "", "100000"),
        ("topk --shape " + "x".join("1" * 65), "", "64"),
        ("pin --batch '" + "list(" * 33 + "int" + ")" * 33 + "'", "", "32 deep"),
        ("check -", "#" * (16 << 20) + "\n", "16 MiB"),
        ("check /dev/zero", "", "16 MiB"),
        ("check -", "topk --sweep 100000\n" * 11, "limit is 1000000"),
    ],
    ids=["list", "cases", "sweep", "rank", "nesting", "plan", "endless plan", "cases of a plan"],
)
def test_what_passes_a_limit_is_refused_before_anything_runs(line, plan, said):
    assert said in usage_error(line, input=plan, env={"MEMPROBE_TORCH": "/nonexistent"})


def test_an_endless_report_is_refused_at_the_limit():
    finished = run("compare /dev/zero", stdin=subprocess.DEVNULL)
    assert finished.returncode == 3
    assert "more than 1 GiB" in finished.stdout
