import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import checked, from_environment, run

JOBS = Path(__file__).parent / "jobs"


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


@pytest.fixture
def watch(env, tmp_path):
    def printed_and_result(options, *command, **more):
        finished = run(f"run --json --output report.json {options} --", *command, env=env | more, cwd=tmp_path)
        (one,) = checked((tmp_path / "report.json").read_text(), finished.returncode)["results"]
        assert one["metrics"].get("exit_code") == 0, finished.stderr
        return finished.stdout, one

    return printed_and_result
