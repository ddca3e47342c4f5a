"""A rehearsal of scripts/gpu-check. PyTorch's own kernels do nothing on the doubles, so not every step can pass."""

import json
import os
import shutil
import subprocess
import tarfile

import pytest
from support import BINARY, BUILD, ROOT


@pytest.fixture
def check(tmp_path):
    def start(env, *options, root=ROOT):
        finished = subprocess.run(
            [root / "scripts/gpu-check", tmp_path / "out", *options],
            env={**os.environ, "MEMPROBE_BINARY": str(BINARY), **env},
            capture_output=True,
            text=True,
        )
        assert finished.stdout == (tmp_path / "out/summary.txt").read_text(), finished.stderr
        assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["gpu-check.tar.gz", "summary.txt"]
        steps = {line.split()[1]: line.split()[0] for line in finished.stdout.partition("\n\n")[0].splitlines()}
        return finished, steps

    return start


def archived(tmp_path):
    with tarfile.open(tmp_path / "out/gpu-check.tar.gz") as archive:
        return {one.name.partition("/")[2]: archive.extractfile(one).read() for one in archive if one.isfile()}


def test_every_step_gives_a_report_from_a_carried_build(check, real_torch, tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "host/scripts")
    for folder in ("bin", "libexec", "share"):
        shutil.copytree(BUILD / folder, tmp_path / "host/build" / folder, symlinks=True)
    finished, steps = check({**real_torch, "MEMPROBE_BINARY": ""}, "--seconds=1000", "--jobs=2", root=tmp_path / "host")
    files = archived(tmp_path)
    assert len(steps) > 25
    assert all(json.loads(files[f"{step}/report.json"])["results"] for step in steps)
    # These judge what one of PyTorch's kernels has done, or need cuSPARSE.
    need_a_gpu = "selftest topk topk-bands topk-sweep roialign run-torch-fault assert assert-bands run-assert cusparse"
    assert {name for name, status in steps.items() if status != "pass"} == set(need_a_gpu.split()), finished.stdout
    assert finished.stdout.count("fit reserves +0.0%") == 3, "the double is the same card"
    assert any(name.startswith("run-planted/logs/") and b"write_past_end" in files[name] for name in files)
    assert (steps["assert"], finished.returncode) == ("FAIL", 1), "no kernel ran, so none refused the index"


@pytest.mark.parametrize(("mode", "status", "exit_code"), [("", "pass", 0), ("blind", "ERROR", 3)])
def test_it_is_green_only_when_each_planted_fault_is_found(check, real_torch, mode, status, exit_code):
    finished, steps = check({**real_torch, "SANITIZER_DOUBLE": mode}, "--only=run-planted")
    assert (steps, finished.returncode) == ({"align": "pass", "run-planted": status}, exit_code)


@pytest.mark.parametrize(
    ("env", "said"), [({"CUDA_VISIBLE_DEVICES": ""}, "no CUDA device"), ({"DRIVER_DOUBLE": "hangs"}, "not end in time")]
)
def test_without_a_working_gpu_it_stops_at_once_and_is_not_green(check, driver, env, said):
    finished, steps = check({**driver, **env}, "--seconds=8" if "hangs" in env.values() else "--jobs=1")
    assert (steps, finished.returncode, said in finished.stdout) == ({"align": "ERROR"}, 3, True)
