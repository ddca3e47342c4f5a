"""What `run` counts and judges beyond one process's malloc, on the scenes of tests/fixtures/programs/whole_job.py."""

import resource
import subprocess
import sys

import pytest
from guests import build_guests
from support import BINARY, ROOT, checked, limited, outcome, result, run, usage_error

pytestmark = pytest.mark.quick
SCENES = ROOT / "tests/fixtures/programs/whole_job.py"
MIB = 2**20
DECODER = """def generate(work):
    cache = []
    for _ in range(500):
        work()
        cache.append(bytearray(20_000))
"""


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    guests = build_guests(tmp_path_factory.mktemp("guests"), [])
    return lambda words: [sys.executable, SCENES, guests, *words.split()]


@pytest.fixture
def play(scene):
    return lambda options, words, **more: result(f"run {options} --", *scene(words), **more)


def is_at(item, name):
    return any(frame.get("source", "").endswith(f"# {name}") for frame in item["python_stack"])


def notes_of(one):
    return " ".join(one.get("notes", []))


@pytest.mark.parametrize(
    "name, marker, rule, mebibytes",
    [
        ("growing_helper", "helper", "growing-helper", 192),
        ("piling_forks", "piling_forks", "piling-processes", 80),
        ("piling_commands", "piling_commands", "piling-processes", None),
        ("mapped_segments", "mapped_segments", "steady-rise", 100),
        ("closed_segments", "closed_segments", "piling-segments", 60),
        ("open_segments", None, "piling-segments", 75),
    ],
)
def test_growth_of_the_job_is_a_leak_at_the_line_that_made_it(play, name, marker, rule, mebibytes):
    (finding,) = play("--leaks", name)["findings"]
    assert (finding["kind"], finding["growth"]["rule"], not marker or is_at(finding, marker)) == ("leak", rule, True)
    assert not mebibytes or finding["buffer"]["size_bytes"] == pytest.approx(mebibytes * MIB, rel=0.35)
    assert outcome(play("--leaks", f"{name} clean")) == "pass"


def test_a_buffer_in_shared_memory_that_fills_is_no_leak(play):
    assert outcome(play("--leaks", "fills_a_ring")) == "pass"


@pytest.mark.parametrize("name", ["rebuilt", "copied_into_a_larger", "rebuilt_in_an_object"])
def test_an_array_that_is_rebuilt_from_its_predecessor_is_a_leak(play, name):
    assert outcome(play("--leaks", name)) == "leak"


def test_ever_larger_arrays_that_are_made_afresh_are_none(play):
    one = play("--leaks", "sorted_batches")
    assert (outcome(one), "each afresh" in notes_of(one)) == ("pass", True)


def test_a_local_of_one_call_is_a_leak_only_in_the_users_code(play, tmp_path):
    for folder in "site-packages", "own":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "decoder.py").write_text(DECODER)
    env = {"PYTHONPATH": str(tmp_path / "site-packages"), "OWN_COPY": str(tmp_path / "own")}
    installed, own = (play("--leaks", name, env=env) for name in ("one_call", "one_call_into_own_code"))
    assert (installed["obstacle"], installed["growth"]["rule"]) == ("too-short", "one-call")
    assert [finding["held_by"] for finding in own["findings"]] == ["generate(): cache[*]"]


@pytest.mark.parametrize(
    "name, words",
    [
        ("late_results", ["at the end of the run kept", "in kept[*]"]),
        ("garbage", ["garbage piled up", "<Schedule>.rule.__self__"]),
        ("slow_objects", ["within the --tolerance", "Python objects"]),
    ],
)
def test_growth_that_is_no_leak_gets_a_note_with_its_holder(play, name, words):
    one = play("--leaks", name)
    assert (outcome(one), [part for part in words if part not in notes_of(one)]) == ("pass", []), notes_of(one)


def test_without_the_cycle_there_is_no_note(play):
    assert "garbage" not in notes_of(play("--leaks", "garbage clean"))


def test_one_line_that_fills_four_holders_has_four_findings_and_its_row_none_of_them(play):
    one = play("--leaks --peak", "four_holders")
    sizes = {finding["held_by"]: finding["buffer"]["size_bytes"] for finding in one["findings"]}
    expected = {f"four_holders(): {name}[*]": 6e6 for name in ("first", "second", "third", "fourth")}
    assert sizes == pytest.approx(expected, rel=0.25)
    assert "held_by" not in one["peak"]["sites"][0]


@pytest.mark.parametrize("words, verdict", [("stopped", "leak"), ("stopped clean", "error")])
def test_a_job_that_is_told_to_stop_has_the_verdict_of_the_moment_before(scene, tmp_path, words, verdict):
    command = [BINARY, "run", "--leaks", "--json", "--output", tmp_path / "report", "--", *scene(words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        job.stdout.readline()
        job.terminate()
    (one,) = checked((tmp_path / "report").read_text(), job.returncode)["results"]
    assert outcome(one) == verdict
    assert verdict == "leak" or (one["obstacle"], "until then, there was no steady" in notes_of(one)) == (
        "interrupted",
        True,
    )


def test_a_report_no_longer_names_what_the_job_has_freed(scene):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([BINARY, "run", "--leaks", "--", *scene("frees_when_told")], bufsize=0, **pipes) as job:
        for verdict in "leak", "pass":
            job.stdout.readline()
            one = result(f"report {job.pid}")
            job.stdin.write(b"\n")
            assert (outcome(one), "has freed that since" in notes_of(one)) == (verdict, verdict == "pass")


@pytest.mark.parametrize(
    "words, mebibytes", [("writes_a_mapped_file", 40), ("writes_a_mapped_file clean", 0), ("system_v", 40)]
)
def test_pages_are_live_if_the_system_cannot_take_them_back(play, words, mebibytes):
    peak = play("--peak", words)["peak"]
    held = sum(site["bytes"] for site in peak["sites"] if is_at(site, words.split()[0]))
    assert held == pytest.approx(mebibytes * MIB, abs=MIB)
    assert peak["unexplained_bytes"] < 6 * MIB


def test_the_job_has_a_budget_of_its_own(scene, play):
    over, within = (play(f"--peak --job-budget {size}MiB", "three_workers") for size in (150, 250))
    assert (outcome(over), outcome(within), within["metrics"]["in_flight_bytes"]) == ("over-budget", "pass", 32 * MIB)
    lines = run("run --peak --budget 100MiB --", *scene("three_workers")).stderr.splitlines()
    assert lines[0].startswith("pass") and lines[0].endswith("which is over the budget")
    assert lines[1].startswith("  job peak") and "in 4 processes" in lines[1]
    assert "needs --peak" in usage_error("run --leaks --job-budget 1G -- true")


def test_no_spike_is_too_brief_for_the_jobs_budget(play):
    assert outcome(play("--peak --job-budget 200MiB", "brief_spike")) == "over-budget"


def test_a_brief_fork_does_not_take_over_the_peak(scene):
    assert " in the main process" in run("run --peak --", *scene("brief_fork")).stderr.partition("\n  peak")[2][:60]


def adds_up(account):
    parts = "live", "file", "static", "allocator", "unexplained"
    return sum(account[f"{part}_bytes"] for part in parts) - account["untouched_bytes"] == account["resident_bytes"]


@pytest.mark.parametrize("allocator", ["", "libjemalloc.so.2"])
def test_static_data_is_blamed_on_no_allocator(play, tmp_path, allocator):
    source = f"char table[{100 * MIB}];"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "tables.so"], input=source.encode(), check=True
    )
    one = play("--peak", "static_data", env={"LD_PRELOAD": allocator, "TABLES": str(tmp_path / "tables.so")})
    peak = one["peak"]
    assert (adds_up(peak), 100 * MIB < peak["static_bytes"] < 115 * MIB, notes_of(one)) == (True, True, "")
    assert peak["allocator_bytes"] < (1 if allocator else 4 * MIB)


def test_malloc_has_kept_memory_only_if_it_says_so(play):
    glibc, other = (play("--peak", "holes", env={"LD_PRELOAD": name}) for name in ("", "libtcmalloc_minimal.so.4"))
    assert glibc["peak"]["allocator_bytes"] == pytest.approx(100e6, rel=0.05)
    (tradeoff,) = glibc["peak"]["tradeoffs"]
    assert "set MALLOC_MMAP_THRESHOLD_=65536" in tradeoff["message"] and not other["peak"]["tradeoffs"]
    assert play("--peak", "holes clean")["peak"]["tradeoffs"] == [], "its blocks are too small for that setting"
    changed = play("--peak", "holes", env={"MALLOC_MMAP_THRESHOLD_": "65536"})["peak"]
    resident = [one.get("resident_peak", one)["resident_bytes"] for one in (glibc["peak"], changed)]
    assert (resident[0] - resident[1], changed["tradeoffs"]) == (pytest.approx(tradeoff["bytes"], rel=0.2), [])
    assert (other["peak"]["allocator_bytes"], other["peak"]["unexplained_bytes"] > 50e6) == (0, True)


def test_a_refusal_is_set_against_the_ulimit(play):
    one = play("--peak", "holes", **limited(resource.RLIMIT_DATA, 300 * MIB), env={"OPENBLAS_NUM_THREADS": "1"})
    assert "where ulimit -d allows 300 MiB" in one["findings"][0]["message"]
