"""Small jobs that are built on other people's code, each alone and in every mode. `scripts/test --real` runs them."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import checked, from_environment, run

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
    return {"PATH": path, "CONDA_PREFIX": base, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def printed_alone(env):
    @functools.cache
    def printed(job):
        return subprocess.check_output(COMMANDS[job], env={**os.environ, **env}, text=True)

    return printed


@pytest.fixture
def watch(env, tmp_path):
    def printed_and_result(options, *command):
        finished = run(f"run --json --output report.json {options} --", *command, env=env, cwd=tmp_path)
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
    assert one.get("obstacle") in (None, "too-short") and "crash" not in [each["kind"] for each in one["findings"]]
    assert mode != "peak" or any("held_by" in site for site in one["peak"]["sites"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_worker_that_has_changed_its_user_is_read(watch):
    command = *COMMANDS["served"], "leaks", "--user=nobody", "--group=nogroup"
    _, one = watch("--leaks", *command)
    assert {finding["held_by"] for finding in one["findings"]} == {"served.KEPT[*]"}
