"""Small jobs that are built on other people's code, each alone and in every mode. `scripts/test --real` runs them."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest
from jobs.known_moment import BALLAST_BYTES
from support import BINARY, checked

JOBS = Path(__file__).parent / "jobs"
SCRIPTS = ["lora_trainer", "generate", "lightning_timm", "whisper_tiny", "compiled", "served", "notebook"]
COMMANDS = {
    **{name: ["python", f"{JOBS / name}.py"] for name in SCRIPTS},
    "fsdp2": ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", f"{JOBS}/fsdp2.py"],
    "console_script": ["tiny-trainer"],
}
MODES = {"faults": "", "leaks": "--leaks", "peak": "--peak", "unset": "--unset", "record": "--record=calls.plan"}


@pytest.fixture(scope="module")
def printed_alone(env):
    @functools.cache
    def printed(job):
        return subprocess.check_output(COMMANDS[job], env={**os.environ, **env}, text=True)

    return printed


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("job", [pytest.param(job, marks=pytest.mark.xdist_group(job)) for job in COMMANDS])
def test_a_job_prints_what_it_does_alone(printed_alone, watch, job, mode):
    expected = printed_alone(job)
    printed, one = watch(MODES[mode], *COMMANDS[job])
    assert printed == expected != ""
    assert (one.get("obstacle") in (None, "too-short"), one["findings"]) == (True, [])
    assert mode != "peak" or any("held_by" in site for site in one["peak"]["sites"])


@pytest.mark.parametrize("job", [pytest.param(job, marks=pytest.mark.xdist_group(job)) for job in COMMANDS])
def test_the_figures_are_the_kernels_and_cover_the_parameters(watch, job, tmp_path, record_property):
    peak = watch("--peak", *COMMANDS[job], KNOWN_MOMENT=str(tmp_path / "moment"))[1]["peak"]
    known = json.loads((tmp_path / "moment").read_text())
    explained = sum(peak[f"{part}_bytes"] for part in ("live", "static", "allocator"))
    mapped = sum(one["bytes"] for one in peak["mapped_files"] if one["role"] == "parameters")
    of_kernel = (explained - BALLAST_BYTES) / (known["resident"] - BALLAST_BYTES)
    of_parameters = (peak["roles"]["parameters"] + mapped) / known["parameters"]
    record_property("shares", f"{of_kernel:.3f} {of_parameters:.3f}")
    assert (of_kernel, of_parameters) == (pytest.approx(1, rel=0.05), pytest.approx(1, rel=0.05))


TRAINING = ["lora_trainer", "lightning_timm", "fsdp2", "console_script"]


@pytest.mark.parametrize("job", [pytest.param(job, marks=pytest.mark.xdist_group(job)) for job in TRAINING])
def test_the_peak_of_a_training_job_has_its_phase_and_its_largest_tensors_their_module(watch, job):
    peak = watch("--peak", *COMMANDS[job])[1]["peak"]
    largest = next(site for site in peak["sites"] if site["role"] != "other" and site["python_stack"])
    assert peak["phase"] != "other" and largest["phase"] != "other"
    assert largest["module"].removeprefix("after ").startswith(("model", "Classifier"))
    assert job != "console_script" or any(frame.get("own") for frame in largest["python_stack"])


def test_the_weights_that_fsdp_gathers_are_parameters(watch):
    sites = watch("--peak", *COMMANDS["fsdp2"])[1]["peak"]["sites"]
    gathered = [
        site for site in sites if site["python_stack"][:1] and site["python_stack"][0]["function"] == "alloc_storage"
    ]
    assert {site["role"] for site in gathered if site["stack"]} == {"parameters"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_worker_that_has_changed_its_user_is_read(watch):
    command = *COMMANDS["served"], "leaks", "--user=nobody", "--group=nogroup"
    _, one = watch("--leaks", *command)
    assert {finding["held_by"] for finding in one["findings"]} == {"served.KEPT[*]"}


@pytest.mark.parametrize(
    "planted, leaks", [("views", {("the lru_cache of served.first_row", "view")}), ("none", set())]
)
def test_a_server_that_was_started_without_memprobe_is_watched_while_it_serves(env, planted, leaks):
    command = "python", JOBS / "inspected_server.py", BINARY, planted
    finished = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    results = checked(finished.stdout, finished.returncode)["results"]
    assert {(one["held_by"], one["held_as"]) for result in results for one in result["findings"]} == leaks
    assert [result["status"] for result in results] == ["pass"] + 2 * ["fail" if leaks else "pass"]
