"""`run` on a GPU: the official CUDA wheel of PyTorch, with its own allocators, on doubles of what lies below."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from doubles import TOOLS
from support import BINARY, ROOT, checked, from_environment, outcome, result, run, usage_error

SCENES = ROOT / "tests/fixtures/programs/on_gpu.py"
MIB = 2**20


@pytest.fixture
def play(real_torch, python):
    def start(scene, options="--device cuda", **env):
        return result(f"run {options} --", python, SCENES, scene, env={**real_torch, **env})

    return start


def marked(name):
    return 1 + next(i for i, line in enumerate(SCENES.read_text().splitlines()) if line.endswith(f"# {name}"))


def lines_of(one):
    return [finding["python_stack"][0]["line"] for finding in one["findings"]]


@pytest.mark.parametrize("tool", TOOLS)
def test_a_clean_program_passes_once_the_tool_is_proven_in_it(play, tool):
    one = play("clean", f"--device cuda --sanitizer compute-sanitizer:{tool}")
    assert outcome(one) == ("uninitialized" if tool == "initcheck" else "pass")
    assert (one["device"], one["detectors"][0], one["metrics"]["processes"]) == ("cuda", f"compute-sanitizer:{tool}", 1)
    assert (tool in one["reproduce"]) == (tool != "memcheck")


def test_faults_fold_by_line_and_name_the_kernel_and_the_operator(play):
    one = play("overruns")
    assert lines_of(one) == [marked("first overrun"), marked("second overrun")]
    first = one["findings"][0]
    assert (first["kind"], first["operator"]) == ("out-of-bounds-read", "aten::index.Tensor")
    assert first["buffer"] == {"name": "tensor", "size_bytes": 20, "offset_bytes": 20}, "caching is off"
    assert first["stack"][0]["function"] == "at::native::index_kernel<float>"
    assert "launch(x, 5)" in first["python_stack"][0]["source"]
    assert outcome(play("overruns", "--device cuda --ignore out-of-bounds-read")) == "pass"


def test_a_child_with_a_cleared_environment_is_followed_and_does_not_cache(play):
    one = play("child_overruns")
    assert (one["findings"][0]["buffer"]["size_bytes"], one["metrics"]["processes"]) == (20, 2)


@pytest.mark.parametrize(
    ("scene", "mode", "said"),
    [
        ("clean", "blind", "in 0 of 1 process"),
        ("clean", "never_starts", "without starting the program"),
        ("clean", "no_summary", "without its summary"),
        ("clean", "gibberish", "Flux capacitor"),
        ("clean", "refuses", "Device not supported"),
        ("unwatched_child", "", "in 1 of 2 processes"),
        ("host_only", "", "nothing was watched"),
        ("caches", "", "turned PyTorch's caching on"),
        ("flood", "", "stopped printing"),
    ],
)
def test_no_pass_without_proof(play, scene, mode, said):
    one = play(scene, "--device cuda --ignore out-of-bounds-read", SANITIZER_DOUBLE=mode)
    assert (one["status"], said in one["reason"]) == ("error", True), one["reason"]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_a_program_that_fails_an_assert_is_rejected(play, tool):
    one = play("bad_index", f"--device cuda --sanitizer compute-sanitizer:{tool}")
    assert (outcome(one), "device-side assert" in one["reason"]) == ("rejected", True)


def test_a_timeout_is_a_hang(play):
    assert outcome(play("waits", "--device cuda --timeout 1")) == "hang"


def test_a_signal_to_memprobe_reaches_the_program(real_torch, python):
    command = [BINARY, "run", "--json", "--device", "cuda", "--", python, SCENES, "waits"]
    with subprocess.Popen(
        command, env={**os.environ, **real_torch}, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr.readline() == "waiting\n"
        process.send_signal(signal.SIGTERM)
        (one,) = checked(process.stdout.read(), process.wait())["results"]
    assert (outcome(one), one["metrics"]["exit_code"]) == ("error", 128 + signal.SIGTERM)


@pytest.mark.parametrize(("device", "seen"), [("cuda", "5,7"), ("cuda:1", "7")])
def test_the_program_runs_once_on_the_gpus_that_were_asked_for(real_torch, device, seen):
    finished = run(
        f"run --device {device} -- printenv CUDA_VISIBLE_DEVICES", env={**real_torch, "CUDA_VISIBLE_DEVICES": "5,7"}
    )
    assert finished.stdout == f"{seen}\n"


def test_nvidias_own_launcher_takes_the_flags_and_leaves_the_program_its_streams_and_status(driver, tmp_path):
    """With an empty library in place of the one that needs a GPU, the real tool starts programs."""
    real = Path(from_environment("MEMPROBE_TEST_SANITIZER", "the folder of NVIDIA's compute-sanitizer"))
    for file in real.iterdir():
        (tmp_path / file.name).symlink_to(file) if file.name != "compute-sanitizer" else shutil.copy(file, tmp_path)
    (tmp_path / "libsanitizer-collection.so").unlink()
    subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", tmp_path / "libsanitizer-collection.so"], check=True)
    env = {**driver, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    script = "cat; env -i printenv PYTORCH_NO_CUDA_MEMORY_CACHING; exit 7"
    finished = run("run --json --device cuda -- sh -c", script, env=env, input="typed\n")
    (one,) = checked(finished.stdout, finished.returncode)["results"]
    assert (finished.stderr, one["metrics"]["exit_code"]) == ("typed\n1\n", 7)
    assert "nothing was watched" in one["reason"]


def test_leaks_counts_tensors_on_the_gpu(play):
    one = play("hoards", "--leaks")
    (finding,) = one["findings"]
    assert (finding["buffer"]["name"], lines_of(one)) == ("device-tensors", [marked("device tensor")])
    assert finding["held_by"] == "train(): kept[*]"
    assert one["metrics"]["device_leaked_bytes"] == pytest.approx(3000 * 4096 * 4, rel=0.2)
    steady = play("steady", "--leaks --device cuda")
    assert (outcome(steady), steady["metrics"]["device_leaked_bytes"], steady["notes"]) == ("pass", 0, [])


def test_a_gpus_peak_is_pytorchs_own_figure_and_is_judged_like_the_hosts(real_torch, python, play, tmp_path):
    saved = tmp_path / "before.json"
    finished = run("run --peak --budget 200MiB --json --output", saved, "--", python, SCENES, "step", env=real_torch)
    (one,) = checked(saved.read_text(), finished.returncode)["results"]
    peak = one["device_peak"]
    assert [peak["live_bytes"], peak["reserved_bytes"]] == [int(word) for word in finished.stdout.split()]
    assert (peak["device"], peak["python_stack"][0]["line"]) == ("cuda:0", marked("device spike"))
    roles = {"parameters": 16, "gradients": 16, "optimizer": 16, "activations": 16, "tensors": 166, "other": 0}
    assert {role: round(size / MIB) for role, size in peak["roles"].items()} == roles
    (gradient,) = (site for site in peak["sites"] if site["role"] == "gradients")
    assert any(".backward(" in frame.get("source", "") for frame in gradient["python_stack"])
    assert (peak["sites"][0]["shape"], peak["sites"][1]["held_by"]) == ([100, 2**18], "step(): unused")
    assert (peak["savings"][0]["kind"], round(peak["savings"][0]["bytes"] / MIB)) == ("idle", 50)
    assert (one["metrics"]["pinned_bytes"], one["metrics"]["pinned_rounding_bytes"]) == (12 * MIB, 4 * MIB)
    assert "--device cuda judges" in " ".join(one["notes"])
    larger = play("larger_step", f"--peak --device cuda --budget 280MiB --baseline {saved}")
    assert [finding["kind"] for finding in larger["findings"]] == ["over-budget", "peak-growth"]
    assert (lines_of(larger), larger["device_peak"]["sites"][0]["change_bytes"]) == (
        [marked("device spike")] * 2,
        60 * MIB,
    )


def test_pinned_batches_that_are_kept_are_a_leak(play):
    one = play("keeps_pinned_batches", "--leaks")
    assert (outcome(one), lines_of(one), "/dev/shm" in " ".join(one["notes"])) == (
        "leak",
        [marked("pinned batches")],
        False,
    )


def test_cuda_out_of_memory_is_a_finding_only_if_it_ends_the_program(play):
    one = play("runs_out", "--peak")
    assert (outcome(one), lines_of(one)) == ("out-of-memory", [marked("device refusal")])
    assert "200 MiB was refused, where cuda:0 had 100 MiB in tensors" in one["findings"][0]["message"]
    assert outcome(play("recovers", "--peak --device cuda --budget 101MiB")) == "pass"


def test_an_old_sanitizers_flaws_are_a_note_and_a_core_dump_variable_is_no_error(play, tmp_path):
    calls = tmp_path / "calls"
    one = play(
        "clean", SANITIZER_DOUBLE_VERSION="2026.2.1.0", CUDA_COREDUMP_FILE="x", SANITIZER_DOUBLE_CALLS=str(calls)
    )
    (note,) = one["notes"]
    assert (outcome(one), "cp.async" in note, "TMA" in note) == ("pass", True, False)
    assert "--max-connections 256" in calls.read_text()


def test_leaks_says_when_it_could_not_count_them(play):
    uncached = play("steady", "--leaks", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert (uncached["obstacle"], "GPU was not counted" in uncached["reason"]) == ("not-watched", True)
    assert "the program used none" in play("host_only", "--leaks --device cuda")["reason"]


def test_a_plain_run_says_that_device_memory_was_not_checked(play):
    assert "device memory was not checked" in play("clean", "")["notes"][0]
    assert play("host_only", "")["notes"] == []


@pytest.mark.parametrize(
    "options",
    ["--device all", "--device cuda --unset", "--device cuda --sanitizer none", "--device cuda --record plan"],
)
def test_options_that_make_no_sense_on_a_gpu_are_refused(options, tmp_path):
    assert "memprobe: " in usage_error(f"run {options} -- true", cwd=tmp_path)


def test_without_a_gpu_the_program_is_not_started(driver):
    finished = run("run --device cuda -- echo started", env={**driver, "CUDA_VISIBLE_DEVICES": ""})
    assert (finished.returncode, finished.stdout, "no CUDA device" in finished.stderr) == (3, "", True)
