"""Unmodified GPU jobs on the simulated GPU. `scripts/test --real` runs them."""

import subprocess
from pathlib import Path

import pytest
from support import from_environment, outcome, report, result

JOBS = Path(__file__).parent / "jobs/gpu_jobs.py"
MIB = 1 << 20
# The parameters of each, in MiB, by arithmetic. FSDP has an eighth of four layers, and has gathered two of those.
PARAMETERS = {
    "lora_trainer": 313,
    "generate": 156,
    "timm_amp": 97.5,
    "lightning_timm": 18.8,
    "compiled": 16.2,
    "fsdp2": 120,
    "mixtral": 327,
}


@pytest.fixture(scope="module")
def python():
    path = f"{from_environment('MEMPROBE_TEST_GPU_JOBS', 'a CUDA wheel with the libraries')}/bin/python"
    fetch = "for kind in t.AutoTokenizer, t.AutoModel: kind.from_pretrained('distilbert/distilgpt2')"
    subprocess.run([path, "-c", f"import transformers as t\n{fetch}"], check=True)  # fit has no network
    return path


@pytest.mark.parametrize("job", PARAMETERS)
def test_a_job_fits_and_leaves_nothing(python, job, tmp_path):
    one = result(f"fit --gpu h100 --gpus {8 if job == 'fsdp2' else 1} --", python, JOBS, job, cwd=tmp_path)
    assert (one["status"], one.get("reason"), list(tmp_path.iterdir())) == ("pass", None, [])
    assert one["device_peak"]["roles"]["parameters"] / MIB == pytest.approx(PARAMETERS[job], rel=0.05)


@pytest.mark.parametrize("job", ["late_evaluation", "late_validation"])
def test_a_trainers_evaluation_is_reached(python, job, tmp_path):
    results = report("fit --gpu t4,h100 --", python, JOBS, job, cwd=tmp_path)["results"]
    assert [outcome(one) for one in results] == ["out-of-memory", "pass"]
