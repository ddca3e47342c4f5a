"""Calls under compute-sanitizer: what it reports, how it is proven, and what happens when it cannot be used."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from doubles import SANITIZER_DOUBLE, TOOLS, on_gpu, one_on_gpu, with_starts
from support import ROOT, from_environment, outcome, outcomes, report


def test_a_sanitizer_record_becomes_one_finding_on_the_argument(gpu):
    (finding,) = one_on_gpu(gpu, "op on_gpu::run f32:5 read_past")["findings"]
    assert (finding["kind"], finding["buffer"]) == (
        "out-of-bounds-read",
        {"name": "x", "size_bytes": 20, "offset_bytes": 20},
    )
    assert finding["stack"][0] == {"function": "gather<float>", "module": "device", "file": "gather.cu", "line": 7}
    assert "thread (0,0,0) in block (3,1,0)" in finding["message"]


@pytest.mark.parametrize(("how", "sanitizer"), [("read_past_odd", "auto"), ("sticky_odd", "none")])
def test_a_fault_ends_its_worker_only_and_is_pinned_on_its_own_case(gpu, how, sanitizer):
    parsed = on_gpu(gpu, f"op on_gpu::run f32:4 {how} --sweep 12 --sanitizer {sanitizer}")
    (failed,) = [one for one in parsed["results"] if one["status"] == "fail"]
    assert failed["params"]["args"][0] in ("f32:1", "f32:scalar")
    assert parsed["counts"]["pass"] > 1
    assert parsed["counts"]["error"] == 0


@pytest.mark.parametrize(
    ("mode", "said"),
    [
        ("never_starts", "without starting"),
        ("blind", "planted"),
        ("no_summary", "without its summary"),
        ("refuses", "Device not supported"),
        ("gibberish", "Flux capacitor"),
    ],
)
def test_a_sanitizer_that_cannot_vouch_is_never_green(gpu, mode, said):
    one = one_on_gpu(gpu, "op on_gpu::run f32:5 clean", SANITIZER_DOUBLE=mode)
    assert one["status"] == "error"
    assert said in one["reason"]
    assert mode == "gibberish" or "--sanitizer none" in one["reason"]


def test_a_case_that_harms_a_proven_sanitizer_costs_no_other_case_its_check(gpu, tmp_path):
    lines = (f"op on_gpu::run f32:{size} blind_on_3 --device cuda\n" for size in (*range(4, 70), 3, *range(70, 80)))
    (tmp_path / "plan").write_text("".join(lines))
    results = report("check --load", f"{gpu['MEMPROBE_TORCH']}/lib/libtorch_cuda.so", tmp_path / "plan", env=gpu)[
        "results"
    ]
    assert [one["params"]["args"][0] for one in results if one["status"] != "pass"] == ["f32:3"]


def test_without_the_sanitizer_a_finding_is_still_a_fail(gpu):
    assert (
        outcome(one_on_gpu(gpu, "op on_gpu::run f32:5 write_past", SANITIZER_DOUBLE="never_starts"))
        == "out-of-bounds-write"
    )


@pytest.mark.parametrize("tool", TOOLS)
def test_the_real_sanitizer_takes_our_flags_and_its_no_device_answer_is_an_error(gpu, tool):
    folder = from_environment("MEMPROBE_TEST_SANITIZER", "the folder of NVIDIA's compute-sanitizer")
    one = one_on_gpu(gpu, f"topk --k 1 --sanitizer compute-sanitizer:{tool}", PATH=f"{folder}:{os.environ['PATH']}")
    assert one["status"] == "error"
    assert "========= COMPUTE-SANITIZER" in one["reason"], "it writes its log only once it has taken the flags"
    assert "--sanitizer none" in one["reason"]


def test_the_real_sanitizer_takes_the_flags_of_a_hunt(gpu):
    line = "hunt on_gpu::pack --cases 3"
    folder = from_environment("MEMPROBE_TEST_SANITIZER", "the folder of NVIDIA's compute-sanitizer")
    assert "========= COMPUTE-SANITIZER" in one_on_gpu(gpu, line, PATH=f"{folder}:{os.environ['PATH']}")["reason"]


def test_a_refused_device_costs_one_start_and_the_weaker_checks_still_run(gpu, tmp_path):
    parsed, starts = with_starts(gpu, "topk", tmp_path, SANITIZER_DOUBLE="refuses", WRONG_TOPK="1")
    assert (outcomes(parsed), starts) == ({"error", "wrong-result"}, 1)


@pytest.mark.parametrize("tool", TOOLS)
def test_each_tool_is_proven_by_its_own_fault(gpu, tool):
    line = f"op on_gpu::run f32:5 clean --sanitizer compute-sanitizer:{tool}"
    assert outcome(one_on_gpu(gpu, line)) == "pass"
    assert outcome(one_on_gpu(gpu, line, SANITIZER_DOUBLE="wrong_tool")) == ("pass" if tool == "memcheck" else "error")


def test_initcheck_blames_an_unset_output_and_not_the_room_after_one(gpu):
    line = "op on_gpu::run f32:5 {} --sanitizer compute-sanitizer:initcheck"
    assert outcome(one_on_gpu(gpu, line.format("roomy"))) == "pass"
    assert outcome(one_on_gpu(gpu, line.format("roomy --then on_gpu::run %0 clean"))) == "pass"
    (finding,) = one_on_gpu(gpu, line.format("unset"))["findings"]
    assert (finding["kind"], finding["buffer"]["name"]) == ("uninitialized", "output")


def test_the_planted_kernels_load_on_a_cuda_12_driver_and_each_tool_finds_its_fault(gpu, tmp_path):
    (tmp_path / "plan").write_text("selftest --device cuda\n")
    faults = ["topk-surplus-blocks", "write-past-end", "trap", "read-unset", "missing-barrier"]
    parsed = report("check", tmp_path / "plan", *(f"--only=*/{fault}/*" for fault in faults), env=gpu)
    assert [outcome(one) for one in parsed["results"]] == ["pass"] * 10


@pytest.mark.parametrize("name", ["proof", "planted"])
def test_nvidias_assembler_takes_the_kernels(name):
    if not shutil.which("ptxas"):
        pytest.skip("needs the CUDA Toolkit")
    source = ROOT / f"src/in_process/kernels/{name}_kernels.ptx"
    assert subprocess.run(["ptxas", "-arch=sm_90", "-Werror", source, "-o", os.devnull]).returncode == 0


@pytest.mark.parametrize(
    ("place", "mode", "said"),
    [
        ("cu13/compute-sanitizer", 0o755, None),
        ("cu13/bin", 0o755, "has no working copy"),
        ("cuda_sanitizer_api/compute-sanitizer", 0o644, "has no working copy"),
        ("elsewhere/none", 0o755, "beside torch; install"),
    ],
)
def test_only_a_whole_wheel_of_the_sanitizer_is_used(gpu, tmp_path, place, mode, said):
    if shutil.which("compute-sanitizer") or Path("/usr/local/cuda/bin/compute-sanitizer").exists():
        pytest.skip("this machine has a compute-sanitizer of its own")
    shutil.copytree(Path(gpu["MEMPROBE_TORCH"]), tmp_path / "torch", symlinks=True)
    (tmp_path / "nvidia" / place).mkdir(parents=True)
    Path(shutil.copy(SANITIZER_DOUBLE / "compute-sanitizer", tmp_path / "nvidia" / place)).chmod(mode)
    env = {**gpu, "MEMPROBE_TORCH": str(tmp_path / "torch"), "PATH": os.environ["PATH"]}
    one = one_on_gpu(env, "op on_gpu::run f32:5 clean")
    assert outcome(one) == ("error" if said else "pass")
    assert not said or (said in one["reason"] and "nvidia-cuda-sanitizer-api>=13.4.92" in one["reason"])


def test_logs_are_kept_on_request(gpu, tmp_path):
    one_on_gpu(gpu, "op on_gpu::run f32:5 read_past", MEMPROBE_KEEP_LOGS=str(tmp_path / "logs"))
    (log,) = (tmp_path / "logs").iterdir()
    assert "gather.cu:7" in log.read_text()
