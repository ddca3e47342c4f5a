"""`memprobe run --peak` on the scenes of tests/fixtures/programs/peaks.py, and on a program in C."""

import json
import re
import subprocess
from xml.etree import ElementTree

import pytest
from guests import build_guests
from support import ROOT, VALIDATOR, checked, outcome, result, run, usage_error

SCENES = ROOT / "tests/fixtures/programs/peaks.py"
MIB = 2**20


@pytest.fixture
def play(old_python):
    return lambda words, options="": result(f"run --peak {options} --", old_python, SCENES, *words.split())


@pytest.fixture(scope="module")
def old_python(old_torch):
    """It starts faster."""
    return f"{old_torch}/bin/python3"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_guests(tmp_path_factory.mktemp("guests"), ["memory"]) / "memory"


def is_at(item, name):
    lines = SCENES.read_text().splitlines()
    own = [frame["line"] for frame in item["python_stack"] if frame["file"] == str(SCENES)]
    return bool(own) and lines[own[0] - 1].endswith(f"# {name}")


@pytest.mark.parametrize("optimizer", ["adam", "own"])
def test_each_role_is_what_arithmetic_gives_and_a_brief_peak_has_its_line_and_shape(python, old_python, optimizer):
    command = [python if optimizer == "adam" else old_python, SCENES, "trains", optimizer]
    finished = run("--json run --peak --", *command)
    (one,) = checked(finished.stdout, finished.returncode)["results"]
    peak = one["peak"]
    assert (one["status"], one["id"].startswith("run/cpu/peak,")) == ("pass", True)
    assert sum(peak["roles"].values()) == peak["live_bytes"] == one["metrics"]["peak_live_bytes"]
    expected = {"parameters": 40, "gradients": 32, "optimizer": 64, "activations": 36, "tensors": 101}
    assert {role: peak["roles"][role] / MIB for role in expected} == pytest.approx(expected, abs=0.5)
    assert peak["static_bytes"] > 0 and peak["allocator_bytes"] < 200 * MIB
    (brief,) = [site for site in peak["sites"] if is_at(site, "brief")]
    assert (brief["bytes"], brief["dtype"], brief["shape"], is_at(peak, "brief")) == (
        100 * MIB,
        "f32",
        [25, 2**20],
        True,
    )
    if optimizer == "own":
        assert finished.stderr == subprocess.run(command, capture_output=True, text=True).stderr


def test_tensors_on_a_mapped_file_have_their_roles_and_a_sliced_data_set_is_no_activation(python):
    peak = result("run --peak --", python, SCENES, "on_a_file")["peak"]
    expected = {"parameters": 16, "activations": 0, "tensors": 128}
    assert {role: peak["roles"][role] / MIB for role in expected} == pytest.approx(expected, abs=0.5)
    listed = {one["role"]: one["resident_bytes"] / MIB for one in peak["mapped_files"] if one["file"].endswith(".pt")}
    assert listed == pytest.approx({"parameters": 32, "tensors": 8}, abs=0.5)
    assert [site["held_by"] for site in peak["sites"] if is_at(site, "on_a_file")] in (
        ["on_a_file(): trained"],
        ["on_a_file(): saved['trained']"],
    )


def test_a_higher_resident_size_at_another_moment_is_shown_too(play):
    peak = play("copies_a_checkpoint")["peak"]
    other = peak["resident_peak"]
    assert (peak["mapped_files"], is_at(other, "copies_a_checkpoint")) == ([], True), other
    assert other["mapped_files"][0]["resident_bytes"] == 100 * MIB
    assert peak["live_bytes"] - other["live_bytes"] == pytest.approx(20 * MIB, abs=2 * MIB)


def test_the_buckets_of_ddp_are_gradients(python):
    roles = result("run --peak --", python, SCENES, "distributed", env={"GLOO_SOCKET_IFNAME": "lo"})["peak"]["roles"]
    assert (roles["gradients"], roles["tensors"]) == pytest.approx((32 * MIB, 64 * MIB), abs=MIB)


def test_a_device_whose_memory_was_not_counted_is_no_pass_and_meta_is_no_device(python, build_operators):
    library = build_operators(ROOT / "tests/fixtures/programs/silent_device.cpp")
    used, unused = (result("run --peak --", python, SCENES, "on_a_device", library, how) for how in ("data", "meta"))
    assert (used["obstacle"], outcome(unused)) == ("not-watched", "pass")


def test_a_baseline_shows_the_change_across_an_edit_and_none_between_equal_runs(play, old_python, tmp_path):
    baseline, edited = tmp_path / "before.json", tmp_path / "peaks.py"
    edited.write_text("\n\n" + SCENES.read_text().replace("2**18)  #", "262144)  #"))
    run(f"run --peak --format json --output {baseline} --", old_python, edited, "two_sizes", "40")
    same, grown = (play(f"two_sizes {size}", f"--baseline {baseline}") for size in (40, 100))
    assert (same["status"], {site["change_bytes"] for site in same["peak"]["sites"]}) == ("pass", {0})
    first = grown["peak"]["sites"][0]
    assert (outcome(grown), is_at(grown["findings"][0], "two_sizes"), first["change_bytes"]) == (
        "peak-growth",
        True,
        60 * MIB,
    )


def test_the_peak_may_be_a_workers_and_goes_with_leaks(play):
    one = play("in_worker", "--leaks --budget 200MiB")
    worker, main = one["peak"]["processes"]
    assert (outcome(one), is_at(one["findings"][0], "in_worker")) == ("over-budget", True)
    assert worker["live_bytes"] - main["live_bytes"] == pytest.approx(128 * MIB, abs=8 * MIB)
    assert "too short" in "".join(one["notes"])


def test_the_manuals_example_has_the_lines_that_it_shows(python):
    said = " ".join(run("run --peak --", python, "spike.py", cwd=ROOT / "docs").stderr.split())
    shown = [
        line
        for line in (ROOT / "docs/guides/training.md").read_text().splitlines()
        if re.match(r" +(\d+ MiB|to lower)", line)
    ]
    assert len(shown) == 3 and all(" ".join(line.split()) in said for line in shown), said


def test_a_refusal_is_a_finding_only_if_the_program_died_of_it(play):
    died, went_on = play("refused dies"), play("refused fails")
    assert (outcome(died), is_at(died["findings"][0], "refused")) == ("out-of-memory", True)
    assert (died["peak"]["roles"]["tensors"], died["at_refusal"]["roles"]["parameters"]) == (128 * MIB, 8 * MIB)
    assert died["at_refusal"]["roles"]["tensors"] == 0 and "at_refusal" not in went_on
    assert (outcome(went_on), "was refused" in went_on["notes"][0]) == ("rejected", True)


def test_the_file_has_the_peak_when_memprobe_is_killed_too(old_python, tmp_path):
    run(f"run --peak --format json --output {tmp_path}/peak.json --", old_python, SCENES, "dies_with_memprobe")
    saved = json.loads((tmp_path / "peak.json").read_text())
    VALIDATOR.validate(saved)
    held = sum(site["bytes"] for site in saved["results"][0]["peak"]["sites"] if is_at(site, "dies_with_memprobe"))
    assert (saved["partial"], saved["status"], held) == (True, "error", 128 * MIB)


@pytest.mark.quick
def test_a_budget_is_exact_and_a_baseline_excuses_none_of_it(program, tmp_path):
    def play(options):
        return result(f"run --peak {options} --", program, "brief_peak")

    run(f"run --peak --budget 90MiB --format json --output {tmp_path}/over.json --", program, "brief_peak")
    assert [outcome(play(f"--budget {size}MiB")) for size in (99, 102)] == ["over-budget", "pass"]
    assert outcome(play(f"--budget 90MiB --baseline {tmp_path}/over.json")) == "over-budget"


@pytest.mark.quick
def test_a_kill_that_was_not_for_memory_is_an_error_with_the_peak(program):
    one = result("run --peak --", program, "brief_peak", "killed")
    assert (one["status"], one["peak"]["sites"][0]["bytes"]) == ("error", 76 * MIB)


@pytest.mark.quick
def test_a_refusal_by_libtorchs_own_allocator_is_seen_too(program):
    one = result("run --peak --", program, "is_refused", env={"C10_DOUBLE_HAS_POOL": "1"})
    assert (outcome(one), one["findings"][0]["buffer"]["size_bytes"]) == ("out-of-memory", 2**50)


@pytest.mark.quick
def test_it_does_no_harm_to_threads_and_forks(program):
    assert outcome(result("run --peak --timeout 60 --", program, "threads_and_forks")) == "pass"


@pytest.mark.quick
def test_every_format_shows_the_peak(program):
    def shown(name):
        finished = run(f"run --peak --budget 110MiB --format {name} --", program, "brief_peak")
        return finished.stdout or finished.stderr

    assert all("76.0 MiB  tensors      brief_peak" in shown(name) for name in ("text", "junit"))
    assert re.search(r'memprobe_peak_live_bytes\{role="tensors",report=".*"\} 79691776', shown("prometheus"))
    page = ElementTree.fromstring(shown("html").partition("\n")[2])
    assert len(page.findall(".//polygon")) == 6
    assert "budget 110 MiB" in [label.text for label in page.iter("text")]
    assert "(tensors)  76.0 MiB  " in [box.findtext("title") for box in page.iter("rect")]


@pytest.mark.quick
@pytest.mark.parametrize("form", ["json", "jsonl"])
def test_compare_names_the_rank_whose_peak_stands_out(program, tmp_path, form):
    def remarks(*scenes):
        for rank, scene in enumerate(scenes):
            command = f"run --peak --format {form} --output {tmp_path}/{{rank}}.{form} -- sh -c '$PROGRAM $SCENE'"
            run(command, env={"RANK": str(rank), "PROGRAM": str(program), "SCENE": scene})
        return json.loads(run("compare --json", tmp_path).stdout)["remarks"]

    assert remarks("takes_tensors", "takes_tensors", "takes_tensors") == []
    (remark,) = remarks("takes_tensors", "brief_peak", "takes_tensors")
    assert "but at 100 MiB in rank 1 on" in remark


@pytest.mark.quick
def test_a_baseline_without_a_peak_is_refused_unless_it_can_serve_for_leaks(program, tmp_path):
    run(f"run --format json --output {tmp_path}/faults.json -- true")
    assert "has no peak" in usage_error(f"run --peak --baseline {tmp_path}/faults.json -- true")
    both = result(f"run --peak --leaks --baseline {tmp_path}/faults.json --", program, "brief_peak")
    assert "has no peak" in both["notes"][0]


@pytest.mark.quick
@pytest.mark.parametrize(
    "options, complaint",
    [("--peak --unset", "two runs"), ("--budget 1G", "needs --peak"), ("--peak --tolerance 1M", "with --baseline")],
)
def test_bad_usage(options, complaint):
    assert complaint in usage_error(f"run {options} -- true")
