"""What `memprobe run` finds in the scenes of tests/fixtures/programs/scenes.py, and that their clean twins pass."""

import platform
from pathlib import Path

import pytest
from support import ROOT, outcome, result, run

SCENES = ROOT / "tests/fixtures/programs/scenes.py"

# The scene, the kind of its finding, and the scene whose marked line that names. These have causes of their own and let
# the program go on, so they share a process.
SHARING_FAULTS = [
    ("over_read", "out-of-bounds-read", "over_read"),
    ("under_write", "out-of-bounds-write", "under_write"),
    ("scratch", "out-of-bounds-write", "scratch"),
    ("double_free", "invalid-free", "double_free"),
    ("stale_view", "use-after-free", "stale_view"),
    ("shrunk_array", "out-of-bounds-read", "shrunk_array"),
    ("custom_op", "out-of-bounds-write", "custom_op"),
    ("compiled_scratch", "out-of-bounds-write", "compiled_scratch"),
    ("native_thread", "out-of-bounds-read", "native_thread"),
    ("parallel_kernel", "out-of-bounds-read", "parallel_kernel"),
]
LONE_FAULTS = [
    ("large_stale_view", "use-after-free", "stale_view"),
    ("backward", "out-of-bounds-read", "backward"),
    ("python_thread", "out-of-bounds-read", "over_read"),
    ("stack_overflow", "crash", "stack_overflow"),
    ("released_storage", "crash", "released_storage"),
    ("forked_worker", "out-of-bounds-read", "over_read"),
    ("spawned_worker", "out-of-bounds-read", "over_read"),
    ("subprocess_without_environment", "out-of-bounds-read", "over_read"),
    ("swallowed_death", "crash", "released_storage"),
    ("handler_that_exits", "crash", "handler_that_exits"),
]
# These end the process, so no clean twin can follow them.
LAST_FAULTS = [
    ("own_handlers_and_no_descriptors", "out-of-bounds-read", "over_read"),
    ("under_write_then_exit", "out-of-bounds-write", "under_write_then_exit"),
]
UNSET = ["forgotten_bias", "partly_filled", "unset_index", "unset_on_thread"]
OPERATORS = {
    "custom_op": "scenes::double",
    "parallel_kernel": "aten::mul.Tensor",
    "shrunk_array": "aten::sum.dim_IntList",
}


@pytest.fixture
def play(python, with_extension):
    return lambda words, options="": result(f"run {options} --", python, SCENES, *words.split(), env=with_extension)


def marked(name):
    return 1 + next(i for i, line in enumerate(SCENES.read_text().splitlines()) if line.endswith(f"  # {name}"))


def line_in(stack):
    return next(frame["line"] for frame in stack if frame["file"] == str(SCENES))


@pytest.mark.parametrize(
    "faults", [SHARING_FAULTS, *([one] for one in LONE_FAULTS + LAST_FAULTS)], ids=lambda faults: faults[0][0]
)
def test_a_planted_fault_is_found_on_its_line(play, faults):
    findings = play(" ".join(["planted", *(scene for scene, _, _ in faults)]))["findings"]
    assert [(one["kind"], line_in(one["python_stack"])) for one in findings] == [
        (kind, marked(marker)) for _, kind, marker in faults
    ]
    for (scene, _, _), finding in zip(faults, findings):
        assert scene not in OPERATORS or finding["operator"] == OPERATORS[scene]


@pytest.mark.parametrize("options, last", [("", LAST_FAULTS[0][0]), ("--guard all --side random", LAST_FAULTS[1][0])])
def test_the_clean_twins_pass(play, options, last):
    one = play(" ".join(["clean", *(scene for scene, _, _ in SHARING_FAULTS + LONE_FAULTS), last]), options)
    assert (one["status"], one["findings"]) == ("pass", [])
    assert one["metrics"]["processes"] >= 4


def test_a_finding_says_who_allocated_and_freed_the_buffer(play):
    (finding,) = play("planted stale_view")["findings"]
    assert finding["buffer"] == {"name": "tensor", "size_bytes": 256, "offset_bytes": 0}
    assert line_in(finding["python_allocation_stack"]) == marked("made")
    assert line_in(finding["python_free_stack"]) == marked("moved")
    assert any("ones" in frame["function"] for frame in finding["allocation_stack"])
    assert any("share" in frame["function"] for frame in finding["free_stack"])


def test_text_shows_the_users_line_before_the_native_frames(python, with_extension):
    finished = run("run --", python, SCENES.name, "planted", "over_read", env=with_extension, cwd=SCENES.parent)
    lines = [line.strip() for line in finished.stderr.splitlines()]
    assert (finished.returncode, finished.stdout) == (1, "")
    assert lines[1] == "out-of-bounds-read: read the first byte past the end of a tensor (20 bytes)"
    assert lines[2].startswith(f"at scenes.py:{marked('over_read')}  extension.sum(values.data_ptr(), 5, planted)")
    assert "tensor over_read(): values, f32 5" in lines
    assert "extension.cpp:" in next(line for line in lines if line.startswith("in "))


def test_the_program_goes_on_and_repeats_fold_into_one_finding(play):
    one = play("planted repeats scratch backward stale_view")
    assert [finding["kind"] for finding in one["findings"]] == [
        "out-of-bounds-read",
        "out-of-bounds-write",
        "use-after-free",
    ]
    assert 500 < one["findings"][0]["count"] <= 1025
    assert one["metrics"]["exit_code"] == 0


def test_ignore_and_expect_apply(play):
    one = play("planted over_read scratch", "--ignore out-of-bounds-read:tensor")
    assert (outcome(one), one["expected_findings"][0]["kind"]) == ("out-of-bounds-write", "out-of-bounds-read")
    assert play("planted released_storage", "--expect crash")["status"] == "pass"


def test_guard_tensors_leaves_other_blocks_alone(play):
    assert [one["buffer"]["name"] for one in play("planted shrunk_array over_read", "--guard tensors")["findings"]] == [
        "tensor"
    ]


def test_side_start_traps_the_write_before_a_tensor_where_it_happens(play):
    (finding,) = play("planted under_write", "--side start")["findings"]
    assert (finding["buffer"]["offset_bytes"], line_in(finding["python_stack"])) == (-4, marked("under_write") - 1)


def test_protection_does_not_fade_in_a_long_run_or_in_a_crowd(play):
    assert play("clean long_run")["metrics"]["canary_only_blocks"] == 0
    one = play("planted crowd long_run over_read stale_view")
    assert [finding["kind"] for finding in one["findings"]] == ["out-of-bounds-read", "use-after-free"]
    assert 75_000 < one["metrics"]["canary_only_blocks"] < 100_000
    assert "had canaries only" in one["notes"][0]


def test_a_library_with_thousands_of_tables_leaves_guard_pages_for_others(play):
    assert outcome(play("planted many_tables shrunk_array")) == "out-of-bounds-read"


def test_a_fault_that_the_program_mends_is_no_finding(play):
    assert play("clean recovering_handler")["status"] == "pass"


def test_a_trap_that_the_placement_caused_is_an_error_and_a_real_misalignment_a_crash(play):
    traps = platform.machine() == "x86_64"
    one = play("clean aligned_kernel")
    assert (one["status"], "--side start" in one.get("reason", "")) == (("error", True) if traps else ("pass", False))
    assert play("clean aligned_kernel", "--side start")["status"] == "pass"
    assert outcome(play("planted aligned_kernel", "--side start")) == ("crash" if traps else "pass")


def test_unset_finds_what_is_computed_from_unwritten_memory_and_not_what_is_only_copied(play):
    findings = play(" ".join(["planted", *UNSET]), "--unset")["findings"]
    assert [(one["kind"], line_in(one["python_stack"])) for one in findings] == [
        ("uninitialized", marked(scene)) for scene in UNSET
    ]
    assert play(" ".join(["clean", *UNSET, "backward", "custom_op", "forked_worker"]), "--unset")["status"] == "pass"


@pytest.mark.parametrize("option", ["--unset", "--record calls.plan"])
def test_tensors_and_subclasses_can_be_constructed_and_printed_under_the_modes(python, old_torch, option, tmp_path):
    script = (
        "import torch\n"
        "class Own(torch.Tensor): pass\n"
        "made = [torch.Tensor(4, 16), Own(3), Own([1, 2]) + 1, torch.ones(2).as_subclass(Own)]\n"
        "assert [type(one) for one in made] == [torch.Tensor, Own, Own, Own]\n"
        "for _ in range(100): print(torch.Tensor([1, 2]))\n"
    )
    for interpreter in python, f"{old_torch}/bin/python":
        assert result(f"run {option} --", interpreter, "-c", script, cwd=tmp_path)["status"] == "pass"


def test_a_thread_has_left_the_unset_check_when_it_is_joined(python):
    """Otherwise the program can abort as it exits."""
    script = (
        "import threading, weakref, torch\n"
        "from torch.utils._python_dispatch import _get_current_dispatch_mode as mode\n"
        "dropped = []\n"
        "def work(): weakref.finalize(mode(), dropped.append, 1)\n"
        "for count in range(1, 200):\n"
        "    thread = threading.Thread(target=work); thread.start(); thread.join()\n"
        "    assert len(dropped) == count\n"
    )
    assert result("run --unset --", python, "-c", script)["status"] == "pass"


def test_under_pytest_each_cause_names_its_tests(python, with_extension, tmp_path):
    (tmp_path / "test_kernels.py").write_text(
        "import extension, pytest, torch\n"
        "@pytest.mark.parametrize('size', [3, 4])\n"
        "def test_sum(size): values = torch.ones(size); extension.sum(values.data_ptr(), size, True)\n"
        "def test_clean(): extension.fill_scratch(False)\n"
        "def test_scratch(): extension.fill_scratch(True)\n"
    )
    # The Python under test has no pytest, and borrows this one's.
    start = f"import sys; sys.path.append({str(Path(pytest.__file__).parents[1])!r})\n"
    start += "import pytest; sys.exit(pytest.main())"
    one = result("run --", python, "-c", start, env=with_extension, cwd=tmp_path)
    assert [finding["tests"] for finding in one["findings"]] == [
        ["test_kernels.py::test_sum[3]", "test_kernels.py::test_sum[4]"],
        ["test_kernels.py::test_scratch"],
    ]
    assert (one["findings"][1]["test"], one["metrics"]["exit_code"]) == ("test_kernels.py::test_scratch", 0)


def test_an_old_pytorch_needs_no_compiler_and_a_path_may_hold_any_letter(old_torch, tmp_path):
    script = tmp_path / "größe 測定.py"
    script.write_text("import ctypes, torch\nvalues = torch.ones(5)\nctypes.string_at(values.data_ptr(), 21)\n")
    one = result("run --", f"{old_torch}/bin/python", "-I", script, env={"PATH": "/nowhere", "CXX": "false"})
    (frame,) = (frame for frame in one["findings"][0]["python_stack"] if frame["file"] == str(script))
    assert (outcome(one), frame["line"], one["torch"][:4]) == ("out-of-bounds-read", 3, "2.1.")
