"""`memprobe run --leaks` on the scenes of tests/fixtures/programs/growth.py.

Scenes that only try the rules of the judge are recorded in tests/data/histories, for the unit tests.
"""

import re
import resource

import pytest
from support import ROOT, again, checked, limited, outcome, result, run, usage_error

SCENES = ROOT / "tests/fixtures/programs/growth.py"
HOARD = ROOT / "tests/fixtures/programs/hoard.cpp"
MIB = 2**20

# The scene, its marked line, words of its first finding, and the bytes that it keeps.
LEAKS = [
    ("graph", "graph", ".detach()", None),
    ("after_compiling", "tensors", "tensors grew", 8 * MIB),
    ("python_objects", "python_objects", "Python objects grew", None),
    ("library_blocks", "library", "blocks of take_block grew", 20_000 * 200),
    ("library_pages", "library", "mappings of take_pages grew", 500 * 65_536),
    ("in_workers", "in_workers", "tensors grew", 8 * MIB),
    ("in_spawned_workers", "in_workers", "tensors grew", 8 * MIB),
    ("shared_batches", "shared_batches", "tensors grew", 12.5 * MIB),
    ("below_a_constructor", "two_lines", "tensors grew", 8 * MIB),
    ("trains_below_a_constructor", "tensors", "tensors grew", 8 * MIB),
    ("graph_with_tensors", "graph_with_tensors", "an autograd graph grew", 400 * 88 * 1024),
    ("killed", "tensors", "tensors grew", 8 * MIB),
]
HEALTHY = ["library_clean", "replay_buffer", "steady_below_a_constructor", "after_a_long_constructor"]
HEALTHY += ["names_in_an_array", "collected_in_workers", "resnet", "one_late_pass"]


@pytest.fixture
def play(python, build_operators):
    library = build_operators(HOARD, link=False)
    return lambda scene, options="", **more: result(f"run --leaks {options} --", python, SCENES, scene, library, **more)


def marked(name, path=SCENES):
    return 1 + next(
        i for i, line in enumerate(path.read_text().splitlines()) if line.endswith((f"# {name}", f"// {name}"))
    )


def line_of(finding):
    return next(frame["line"] for frame in finding["python_stack"] if frame["file"] == str(SCENES))


@pytest.mark.parametrize("scene, marker, words, kept_bytes", LEAKS)
def test_a_leak_names_its_line_and_its_size(play, scene, marker, words, kept_bytes):
    one = play(scene)
    (first,) = one["findings"]
    assert (first["kind"], line_of(first)) == ("leak", marked(marker))
    assert words in first["message"] and first["stack"]
    assert one["metrics"]["leaked_bytes_per_second"] > 0
    assert first["growth"]["rule"] == "steady-rise" and first["growth"]["from_seconds"] < first["growth"]["to_seconds"]
    if kept_bytes:
        assert one["metrics"]["leaked_bytes"] == pytest.approx(kept_bytes, rel=0.25)


def test_each_site_has_a_finding_with_tensors_and_other_blocks_apart(play):
    one = play("two_lines")
    assert [(line_of(finding), finding["buffer"]["name"]) for finding in one["findings"][:2]] == [
        (marked("two_lines"), "tensor"),
        (marked("other_line"), "ndarray"),
    ]
    assert one["memory_curve"][-3]["live_bytes"] - one["memory_curve"][0]["live_bytes"] > 8 * MIB
    assert one["memory_curve_pid"] == one["findings"][0]["pid"]
    assert outcome(again(one)) == "leak"


def test_growth_within_the_tolerance_is_a_note_that_names_it(play):
    within = play("library_trickle")
    assert within["status"] == "pass"
    assert f"blocks of take_block from growth.py:{marked('library')}" in within["notes"][0]
    assert within["metrics"]["leaked_bytes"] == pytest.approx(4000 * 200, rel=0.25)
    (finding,) = play("library_trickle", "--tolerance 100k")["findings"]
    assert (finding["stack"][0]["file"], finding["stack"][0]["line"]) == (str(HOARD), marked("block line", HOARD))


@pytest.mark.parametrize("scene", HEALTHY)
def test_healthy_programs_pass(play, scene):
    one = play(scene)
    assert (outcome(one), one["metrics"]["leaked_bytes"] < MIB / 4) == ("pass", True)


def test_growth_that_levels_off_is_a_cache(play):
    one = play("bounded_cache")
    assert (outcome(one), "levelled off" in one["notes"][-1], "from growth.py:" in one["notes"][-1]) == (
        "pass",
        True,
        True,
    )
    assert one["metrics"]["cached_bytes"] == pytest.approx(12 * MIB, rel=0.2)


def test_a_cache_of_onednn_that_is_still_filling_is_a_note_with_its_entries_and_its_setting(play):
    one = play("new_shapes")
    entries, setting = re.search(r"about (\d+) of the 1024 entries that (\w+) allows", "".join(one["notes"])).groups()
    # Each shape takes a convolution and its gradient, and some reorders.
    assert (outcome(one), setting, int(entries) >= 2 * 80) == ("pass", "ONEDNN_PRIMITIVE_CACHE_CAPACITY", True)
    assert play("new_shapes", env={setting: "0"})["metrics"]["cached_bytes"] < one["metrics"]["cached_bytes"] / 4


def test_the_record_of_collectives_is_no_leak_either(play):
    one = play("collectives", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (outcome(one), "2000 entries that TORCH_FR_BUFFER_SIZE allows" in "".join(one["notes"])) == ("pass", True)


def test_fragmentation_outranks_a_small_leak_and_its_remedies_work(play):
    one = play("fragments", "--tolerance 0")
    assert [finding["kind"] for finding in one["findings"][:2]] == ["fragmentation", "leak"]
    assert line_of(one["findings"][0]) == marked("fragments")
    assert one["metrics"]["rss_growth_bytes"] > 200 * MIB
    assert "MALLOC_MMAP_THRESHOLD_=65536" in one["findings"][0]["message"]
    for remedy in (
        {"MALLOC_MMAP_THRESHOLD_": "65536"},
        {"LD_PRELOAD": "libjemalloc.so.2"},
        {"LD_PRELOAD": "libtcmalloc_minimal.so.4"},
    ):
        cured = play("fragments", env=remedy)
        assert (outcome(cured), cured["metrics"]["rss_growth_bytes"] < 32 * MIB) == ("pass", True)


@pytest.mark.parametrize("scene", ["only_imports", "only_loads", "one_step", "one_scripted_step"])
def test_start_up_alone_is_too_short_to_tell(play, scene):
    one = play(scene)
    assert (one["status"], one["obstacle"]) == ("error", "too-short")


def test_a_run_that_ends_while_it_grows_is_too_short_and_names_the_line(play):
    one = play("late_climb")
    assert (one["obstacle"], f"tensors from growth.py:{marked('late_climb')}" in one["reason"]) == ("too-short", True)
    assert one["growth"]["rule"] == "late-climb"


def test_an_evaluation_at_the_end_that_keeps_its_graphs_is_a_leak(play):
    (finding,) = play("late_evaluation")["findings"]
    assert (line_of(finding), finding["growth"]["rule"]) == (marked("late_evaluation"), "late-work")
    assert finding["buffer"]["size_bytes"] == pytest.approx(80 * MIB, rel=0.15)


def test_a_baseline_that_lists_each_operator_excuses_the_one_finding_for_their_graph(play):
    one = play("graph_with_tensors", f"--baseline {ROOT}/tests/data/baseline_with_graph.json")
    assert (one["status"], [finding["buffer"]["name"] for finding in one["expected_findings"]]) == ("pass", ["tensor"])
    assert outcome(play("tensors", f"--baseline {ROOT}/tests/data/baseline_with_graph.json")) == "leak"


@pytest.mark.parametrize("scene", ["copied_objects", "copied_blocks"])
def test_workers_that_copy_their_data_set_are_one_finding_at_the_line_that_made_it(play, scene):
    one = play(scene)
    (finding,) = one["findings"]
    assert (finding["kind"], line_of(finding)) == ("copy-on-write", marked("names"))
    assert finding["message"].startswith("2 forked processes")
    # The names take about 210 MiB, and each worker reads half of them.
    assert 120 * MIB < one["metrics"]["copied_bytes"] < 320 * MIB
    assert max(point["bytes"] for point in one["job_curve"]) == one["metrics"]["peak_job_bytes"]


def test_the_jobs_figures_are_the_kernels_and_kept_batches_are_set_against_the_limit(python):
    script = """import gc, time, torch
gc.freeze()  # or the worker may happen to collect, and so copy what it shares
kept = list(torch.utils.data.DataLoader(torch.ones(300, 2**16), num_workers=1))
time.sleep(8)  # on a busy machine, the job is read only every few seconds
print(next(line for line in open("/proc/self/smaps_rollup") if "Pss_Anon" in line).split()[1])"""
    finished = run("--json run --leaks --", python, "-c", script, **limited(resource.RLIMIT_NOFILE, 500))
    (one,) = checked(finished.stdout, finished.returncode)["results"]
    own_bytes, metrics = int(finished.stderr.split()[0]) * 1024, one["metrics"]
    assert metrics["shared_bytes"] == pytest.approx(75 * MIB, rel=0.02)
    assert 300 < metrics["descriptors"] < 350
    # While it ran, the worker and the data set came on top.
    assert own_bytes + 74 * MIB < metrics["peak_job_bytes"] < own_bytes + 220 * MIB
    assert "descriptors, where ulimit -n allows 500" in one["notes"][-1]


def test_a_timeout_ends_a_job_and_judges_what_was_seen(build_operators):
    program = build_operators(ROOT / "tests/fixtures/programs/endless_program.cpp", shared=False)
    leaking, clean = (result("run --leaks --timeout 4 --", program, how) for how in ("keep", "drop"))
    assert (outcome(leaking), outcome(clean)) == ("leak", "pass")
    assert leaking["findings"][0]["held_by"] == "native code"
    assert "--timeout ended the program" in clean["notes"][0]


def test_a_process_that_can_no_longer_report_is_no_pass(python):
    script = """import os, torch
for step in range(4000):
    torch.ones(4).sum()
    try: step > 2000 and os.dup(0)
    except OSError: pass
os._exit(0)"""
    one = result("run --leaks --", python, "-c", script, **limited(resource.RLIMIT_NOFILE, 64))
    assert (one["status"], one["obstacle"]) == ("error", "detector-failed")


def test_a_crash_and_a_failure_keep_their_verdicts(python):
    crashed = result("run --leaks --", python, "-c", "import ctypes, torch; ctypes.string_at(8)")
    assert (outcome(crashed), outcome(result("run --leaks --", python, "-c", "import torch; 1 / 0"))) == (
        "crash",
        "rejected",
    )


def test_the_text_says_whose_each_curve_is_and_the_rate_for_each_step(python):
    lines = run("run --leaks --", python, SCENES, "shared_batches").stderr.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["live", "resident", "job"]
    assert [line.split(" in ")[-1] for line in lines[1:4]] == [*["the main process"] * 2, "all its processes"]
    bars = lines[1].split()[1]
    assert bars[0] == "▁" and bars[-3] in "▇█"
    assert re.search(r"\(6\d\.\d KiB a step", lines[4])


def test_a_job_that_dies_without_descriptors_is_told_the_line(python):
    said = run("run --leaks --", python, SCENES, "shared_batches", **limited(resource.RLIMIT_NOFILE, 40)).stderr
    assert f"ran out of file descriptors at {SCENES}:{marked('shared_batches')}," in " ".join(said.split())


def test_the_manuals_example_leaks_at_its_line_and_passes_once_mended(python, tmp_path):
    said = run("run --leaks --", python, "grow.py", cwd=ROOT / "docs").stderr
    shown = [
        line.strip() for line in (ROOT / "docs/guides/training.md").read_text().splitlines() if "at grow.py:" in line
    ]
    assert shown and all(line in said for line in [*shown, "held by losses[*].grad_fn"]), said
    mended = tmp_path / "grow.py"
    mended.write_text((ROOT / "docs/grow.py").read_text().replace("append(loss)", "append(loss.item())"))
    assert outcome(result("run --leaks --", python, mended)) == "pass"


@pytest.mark.parametrize("options, complaint", [("--leaks --unset", "two runs"), ("--tolerance 1M", "needs --leaks")])
def test_bad_usage(options, complaint):
    assert complaint in usage_error(f"run {options} -- true")
