"""Small jobs that are built on other people's code, each alone and in every mode. `scripts/test --real` runs them."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from jobs.known_moment import BALLAST_BYTES
from support import BINARY, checked, from_environment, run

JOBS = Path(__file__).parent / "jobs"
SCRIPTS = ["lora_trainer", "generate", "lightning_timm", "whisper_tiny", "compiled", "served", "notebook"]
COMMANDS = {
    **{name: ["python", f"{JOBS / name}.py"] for name in SCRIPTS},
    "fsdp2": ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", f"{JOBS}/fsdp2.py"],
    "console_script": ["tiny-trainer"],
}
MODES = {"faults": "", "leaks": "--leaks", "peak": "--peak", "unset": "--unset", "record": "--record=calls.plan"}


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """The variables of an environment that has the jobs' libraries, and the package with the console script."""
    base = from_environment("MEMPROBE_TEST_REAL", "an environment with the jobs' libraries")
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([f"{base}/bin/python", "-m", "venv", "--system-site-packages", "--without-pip", folder], check=True)
    package = shutil.copytree(JOBS / "package", folder / "source")
    install = "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation", package
    subprocess.run([folder / "bin/python", *install], check=True)
    path = os.pathsep.join([f"{folder}/bin", f"{base}/bin", os.environ["PATH"]])
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return {"PATH": path, "CONDA_PREFIX": base, "PYTHONPATH": str(JOBS), **settings}


@pytest.fixture(scope="module")
def printed_alone(env):
    @functools.cache
    def printed(job):
        return subprocess.check_output(COMMANDS[job], env={**os.environ, **env}, text=True)

    return printed


@pytest.fixture
def watch(env, tmp_path):
    def printed_and_result(options, *command, **more):
        finished = run(f"run --json --output report.json {options} --", *command, env=env | more, cwd=tmp_path)
        (one,) = checked((tmp_path / "report.json").read_text(), finished.returncode)["results"]
        assert one["metrics"].get("exit_code") == 0, finished.stderr
        return finished.stdout, one

    return printed_and_result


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
