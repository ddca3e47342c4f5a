"""`fit`, with the official CUDA wheel. tests/supervisor/verdict/fit_policy_test.cpp has the margins and the search."""

import ctypes
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from support import BINARY, BUILD, ROOT, checked, from_environment, outcome, outcomes, report, result, run, usage_error

SCENES = ROOT / "tests/fixtures/programs/simulated.py"
MIB = 1 << 20


@pytest.fixture
def fit(python, torch_facts, tmp_path):
    if "+cu" not in torch_facts["version"]:
        pytest.skip("needs a CUDA 13 wheel of torch, and that toolkit")

    def start(options, *scene, before=(), **more):
        finished = run(f"fit --json {options} --", python, *before, SCENES, *scene, cwd=tmp_path, **more)
        return finished.stderr, *checked(finished.stdout, finished.returncode)["results"]

    return start


@pytest.mark.quick
def test_a_job_is_ended_once_its_optimizer_has_settled_and_the_peak_is_pytorchs_own(fit):
    printed, large, small = fit("--gpu H100,t4:512MiB", "accumulates")
    assert (large["device"], large["simulated"], large["status"]) == ("h100", True, "pass")
    metrics, roles = large["metrics"], large["device_peak"]["roles"]
    assert f"max_memory_allocated {metrics['device_peak_bytes']}\n" in printed
    assert metrics["device_total_bytes"] == metrics["device_reserved_bytes"] + 770 * MIB
    assert (roles["parameters"], roles["optimizer"], roles["other"]) == (64 * MIB, 128 * MIB, 64 * MIB)
    assert any("such as an evaluation" in note for note in large["notes"])
    assert (small["device"], outcome(small)) == ("t4:512MiB", "out-of-memory")


def test_small_values_are_true_and_a_guess_that_sizes_nothing_is_harmless(fit):
    printed, one = fit("--gpu rtx-3090", "computes_small_values")
    assert "6 [0, 1, 2, 0, 0, 1] [1, 2, 3]\n2 False True\n" in printed
    assert (one["status"], one["metrics"]["runs"], one["device_peak"]["sites"][0]["held_by"]) == (
        "pass",
        2,
        "computes_small_values(): kept",
    )


@pytest.mark.parametrize(
    ("scene", "named"),
    [
        ("sizes_by_large_values", "not computed"),
        ("sizes_by_a_mask_of_floats", "not computed"),
        ("catches_an_unknown_call", "cudaStreamBeginCapture"),
        ("reads_rows_in_native_code", "a kernel's result"),
    ],
)
def test_what_is_not_simulated_is_never_a_pass(fit, scene, named):
    _, one = fit("--gpu h100", scene)
    assert one["obstacle"] == "not-simulated"
    assert named in one["reason"] and "simulated.py:" in one["reason"]


def test_what_autograds_own_thread_makes_has_the_line_that_called_backward(fit):
    peak = fit("--gpu h100", "checkpoints_in_a_thread")[1]["device_peak"]
    made_there = [peak, *(site for site in peak["sites"] if site["role"] in ("activations", "gradients"))]
    lines = [[frame.get("source") for frame in one["python_stack"]] for one in made_there if one["phase"] == "backward"]
    assert len(lines) > 2 and all("values.sum().backward()" in one for one in lines), lines
    assert peak["step"] == 1


def test_a_convolution_gets_the_workspace_that_it_took_on_a_real_h100(fit):
    sites = fit("--gpu h100", "convolves_by_a_product")[1]["device_peak"]["sites"]
    assert sites[0]["bytes"] == pytest.approx(619_315_200, rel=0.02)


def test_a_job_that_ends_right_after_its_backward_pass_does_not_abort(fit):
    assert outcome(fit("--gpu t4", "ends_before_autograd_does")[1]) == "pass"


def test_guessed_floats_pass_a_jobs_own_checks_at_every_size(fit):
    printed, one = fit("--gpu t4", "checks_its_values")
    assert outcome(one) == "pass", printed


def test_the_search_for_a_trainer_keeps_no_tensor_of_the_job_alive(fit):
    one = fit("--gpu t4", "reads_a_guess_in_each_step")[1]
    assert (outcome(one), one["metrics"]["runs"]) == ("pass", 2), one.get("reason")


def test_a_job_that_skips_every_update_is_no_pass(fit):
    assert "never made an update" in fit("--gpu t4", "never_updates")[1]["reason"]


def test_a_card_that_is_not_there_is_the_jobs_own_failure(fit):
    printed, one = fit("--gpu t4", "takes_a_second_card")
    assert (one["status"], "invalid device ordinal" in printed) == ("rejected", True)


@pytest.mark.parametrize("scene", [("accumulates", "1000000000"), ("keeps_each_output",)])
def test_a_timeout_before_the_peak_has_settled_is_no_pass(fit, scene):
    assert fit("--gpu h100 --timeout 8s", *scene)[1]["obstacle"] == "too-short"


def test_the_largest_value_is_found_though_the_job_hides_its_failure(fit, tmp_path):
    _, one = fit("--gpu t4:4GiB", "takes", "{}")
    assert (one["status"], one["metrics"]["largest_value"]) == ("pass", (4096 * 96 // 100 - 300) // 64)
    assert one["metrics"]["runs"] <= 4
    saved = {"schema": 1, "started": "2026-01-01T00:00:00Z", "platform": report("pin --size 1")["platform"]}
    (tmp_path / "fit.json").write_text(json.dumps({**saved, "results": [one]}))
    junit, gauges = (run(f"report --format {name}", tmp_path / "fit.json").stdout for name in ("junit", "prometheus"))
    assert "<system-out>the largest value that fits is 56," in junit and "on the host: peak" in junit
    assert re.search(r'^memprobe_fit_largest_value{device="t4:4GiB",.*} 56$', gauges, re.M)


def test_a_refusal_that_the_job_catches_is_a_failure_and_its_own_limit_is_named(fit):
    _, one = fit("--gpu h100", "limits_itself")
    (finding,) = one["findings"]
    assert (finding["kind"], "caught that error" in finding["message"]) == ("out-of-memory", True)
    assert not any("memprobe" in frame["module"] for frame in finding["stack"])
    assert [note for note in one["notes"] if "limit" in note or "refused" in note] == [
        "the card had room. The job has set itself a lower limit, as set_per_process_memory_fraction does"
    ]


def test_nothing_that_the_job_makes_lasts_unless_that_is_allowed(fit, tmp_path):
    for folder in ("old", "allowed", "scratch"):
        (tmp_path / folder).mkdir()
    for name in ("best.pt", "old/notes"):
        (tmp_path / name).write_text("precious")
    with socket.create_server(("127.0.0.1", 0)) as tracker:
        port = str(tracker.getsockname()[1])
        printed, one = fit(
            "--gpu l4 --allow-write allowed", "leaves_traces", port, env={"TMPDIR": f"{tmp_path}/scratch"}
        )
    assert (one["status"], "connected False" in printed) == ("pass", True), printed
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert left == {"best.pt", "old", "old/notes", "allowed", "allowed/new.pt", "scratch"}
    assert (tmp_path / "best.pt").read_text() == "precious"


def test_without_a_sandbox_the_job_is_not_started(tmp_path):
    jail = "bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"
    finished = subprocess.run(
        [*jail, BINARY, "fit", "--gpu=t4", "touch", tmp_path / "made"], capture_output=True, text=True
    )
    assert (finished.returncode, list(tmp_path.iterdir())) == (3, [])
    assert "--allow-write" in finished.stderr


@pytest.mark.parametrize("allowed", [(), ("--allow-write=/", "--allow-network")])
def test_a_real_gpu_is_hidden_whatever_else_is_allowed(allowed):
    """The card's file gives zeros here, and nothing once it is hidden."""
    jail = "bwrap", "--dev-bind", "/", "/", "--dev", "/dev", "--dev-bind", "/dev/zero", "/dev/nvidia0"
    job = "sh", "-c", "head -c 5 /dev/nvidia0 | wc -c"
    assert subprocess.check_output([*jail, *job]) == b"5\n"
    assert (
        subprocess.run([*jail, BINARY, "fit", "--gpu=t4", *allowed, "--", *job], capture_output=True).stdout == b"0\n"
    )


def test_torchrun_runs_one_rank_for_all(fit):
    printed, one = fit(
        "--gpu a100-40gb --gpus 4", "one_rank", before=("-m", "torch.distributed.run", "--nproc-per-node=4")
    )
    assert (one["status"], printed.count("ranks 4\n")) == ("pass", 1), printed
    assert one["metrics"]["device_peak_bytes"] > 6 * 64 * MIB, "the weight, its gradient, a bucket, and Adam's three"


def test_a_torch_without_cuda_gets_its_remedy():
    python = from_environment("MEMPROBE_TEST_PYTHON_3_12", "a Python 3.12 with torch")
    one = result("fit --gpu t4 --", python, "-c", "import torch")
    assert (one["obstacle"], "pip install torch" in one["reason"]) == ("no-gpu", True)


def test_the_stand_in_is_no_device_for_a_real_check(tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(BUILD / "libexec/memprobe/libmemprobe-simulated-gpu.so")
    count = ctypes.c_int(1)
    ctypes.CDLL(tmp_path / "libcuda.so.1").cuDeviceGetCount(ctypes.byref(count))
    assert count.value == 0
    assert outcomes(report("align --device cuda", env={"LD_LIBRARY_PATH": str(tmp_path)})) == {"error"}
    inner = run("fit --gpu h100 --", BINARY, "align", "--device", "cuda")
    assert (inner.returncode, "ERROR  align" in inner.stdout, "pass  " in inner.stdout) == (3, True, False)


def test_the_cards_are_listed_and_a_wrong_one_is_refused():
    listed = {line.split()[0] for line in run("fit --gpu list").stdout.splitlines()}
    assert listed >= {"rtx-3060", "rtx-3090", "rtx-4090", "a100-40gb", "a100-80gb", "h100", "h200", "b200", "t4", "l4"}
    for options, said in (
        ("--gpu a100", "a100-40gb"),
        ("--gpu 1MiB", "context"),
        ("", "--gpu list"),
        ("--gpu t4 --device cuda", "--device"),
        ("--gpu list --json", "no other option"),
    ):
        assert said in usage_error(f"fit {options} -- true")


@pytest.mark.parametrize("major", [12, 13])
def test_the_stand_ins_layouts_are_those_of_nvidias_headers(major):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    if not (toolkit / "cudnn_graph.h").exists():
        pytest.skip("needs a CUDA 13 wheel of torch, and that toolkit")
    old = Path(from_environment("MEMPROBE_TEST_OLD_TORCH", "an old torch"))
    folders = [*old.glob("lib/*/site-packages/nvidia/cuda_runtime/include")] * (major == 12)
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-DCUDA_MAJOR={major}", f"-I{ROOT}/src"]
    command += [f"-isystem{folder}" for folder in (*folders, toolkit)]
    finished = subprocess.run(
        [*command, ROOT / "tests/fixtures/layouts/nvidia_layout.cpp"], capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
