"""Every CUDA verdict, both ways, through the real executable and doubles of the driver, LibTorch's CUDA half and the
sanitizer. Where the real thing can answer without a GPU, it is used."""

import ctypes.util
import os
import shutil
from pathlib import Path

import pytest
from doubles import install_like, on_gpu, one_on_gpu, with_starts
from support import again, outcome, outcomes, report, result, usage_error

NO_TORCH = {"MEMPROBE_TORCH": "/nonexistent"}


def reason(line, env):
    parsed = report(line, env=env)
    assert outcomes(parsed) == {"error"}
    return parsed["results"][0]["reason"]


def test_without_a_driver_the_report_names_the_cause():
    if ctypes.util.find_library("cuda") and os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has a driver")
    assert "no CUDA driver" in reason("topk --device cuda", NO_TORCH)
    assert outcomes(report("align --device all")) == {"pass", "error"}


def test_each_obstacle_has_its_own_message(driver, torch_facts, tmp_path):
    assert "stub" in reason("align --device cuda", {**driver, "DRIVER_DOUBLE": "stub"})
    assert "(803)" in reason("align --device cuda", {**driver, "DRIVER_DOUBLE": "mismatch"})
    assert "CUDA_VISIBLE_DEVICES=''" in reason("align --device cuda", {**driver, "CUDA_VISIBLE_DEVICES": ""})
    assert "no cuda:2: the driver sees 2 GPUs" in reason("align --device cuda:2", driver)
    assert "CPU-only" in reason(
        "topk --device cuda", {**driver, "MEMPROBE_TORCH": str(install_like(torch_facts, tmp_path))}
    )


def test_the_toolkits_real_stub_is_told_from_a_driver(tmp_path):
    stub = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64/stubs/libcuda.so")
    if not stub.exists():
        pytest.skip("needs the CUDA Toolkit")
    (tmp_path / "libcuda.so.1").symlink_to(stub)
    assert "stub" in reason("align --device cuda", {"LD_LIBRARY_PATH": str(tmp_path)})


def test_devices_are_listed_and_chosen(driver):
    parsed = report("align --size 8 --device all", env=driver)
    assert [*dict.fromkeys(one["device"] for one in parsed["results"])] == ["cpu", "cuda:0", "cuda:1"]
    second = parsed["platform"]["gpus"][1]
    assert (second["name"], second["driver_cuda"]) == ("Double GPU", "12.4")
    assert second["uuid"] == "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"
    assert len(report("align --device cuda", env={**driver, "CUDA_VISIBLE_DEVICES": "1"})["platform"]["gpus"]) == 1
    assert "--device cuda" in usage_error("topk --sanitizer compute-sanitizer")


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("", ["pass"] * 4),
        ("misalign", ["misaligned"] * 4),
        ("odd_pitch", ["pass", "misaligned", "pass", "pass"]),
        ("no_pools", ["pass", "pass", "skip", "pass"]),
        ("refuse", ["error"] * 4),
    ],
)
def test_align_on_each_of_the_drivers_allocators(driver, mode, expected):
    parsed = report("align --size 100 --device cuda:1", env={**driver, **NO_TORCH, "DRIVER_DOUBLE": mode})
    assert [outcome(one) for one in parsed["results"]] == expected


@pytest.mark.parametrize(("mode", "expected"), [("", "pass"), ("misalign", "misaligned")])
def test_align_on_libtorchs_allocator(gpu, mode, expected):
    assert outcome(one_on_gpu(gpu, "align --allocator torch", DRIVER_DOUBLE=mode)) == expected


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("", ["pass"] * 3),
        ("unpinned", ["not-pinned"] * 3),
        ("corrupt", ["wrong-result"] * 3),
        ("refuse", ["not-pinned", "not-pinned", "error"]),
        ("all_pinned", ["error"] * 3),
    ],
)
def test_pin_by_allocation_registration_and_libtorch(gpu, mode, expected):
    assert [outcome(one) for one in on_gpu(gpu, "pin --size 1MiB", DRIVER_DOUBLE=mode)["results"]] == expected


def test_memory_that_stays_pinned_is_a_leak(gpu):
    assert outcome(on_gpu(gpu, "pin --size 4KiB", DRIVER_DOUBLE="never_unpins")["results"][0]) == "leak"


@pytest.mark.parametrize(
    ("how", "mode", "leaking"),
    [
        ("clean", "", None),
        ("clean", "other_process", None),
        ("leak_tensor", "", "device-tensors"),
        ("leak_driver", "", "device-driver"),
    ],
)
def test_leak_tells_tensors_the_driver_and_other_processes_apart(gpu, how, mode, leaking):
    one = one_on_gpu(gpu, f"leak on_gpu::run f32:100 {how}", DRIVER_DOUBLE=mode, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert (one["findings"][0]["buffer"]["name"] if one["findings"] else None) == leaking, one
    assert one["metrics"]["device_leaked_bytes_per_iteration"] == {"leak_tensor": 400, "leak_driver": 65536}.get(how, 0)
    assert ("driver-bytes" in one["detectors"]) == (mode == "")


def test_topk_passes_in_one_sanitized_process_with_caching_off(gpu, tmp_path):
    parsed = on_gpu(gpu, "topk", SANITIZER_DOUBLE_CALLS=str(tmp_path / "calls"))
    assert outcomes(parsed) == {"pass"}
    assert [65536, 400] in [one["params"]["shape"] for one in parsed["results"]]
    assert "compute-sanitizer:memcheck" in parsed["results"][0]["detectors"]
    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert call.endswith("caching-off=1")


def test_garbage_indices_in_the_surplus_rows_are_a_wrong_result(gpu):
    (failed,) = [one for one in on_gpu(gpu, "topk", WRONG_TOPK="1")["results"] if one["status"] != "pass"]
    assert (failed["params"]["shape"], outcome(failed)) == ([65536, 400], "wrong-result")


def test_a_topk_sweep_adds_both_sides_of_each_threshold(gpu):
    parsed = on_gpu(gpu, "topk --k 1 --sweep 2 --max-memory 64MiB")
    shapes = [one["params"]["shape"] for one in parsed["results"]]
    assert all(shape in shapes for shape in ([20, 19999], [20, 20000], [4001, 399], [4001, 400], [65535, 400]))
    assert outcomes(parsed) == {"pass", "skip"}


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("clean", "pass"),
        ("write_past", "out-of-bounds-write"),
        ("modify", "input-modified"),
        ("sticky", "device-error"),
        ("launch_error", "device-error"),
        ("no_memory", "error"),
        ("refuse", "rejected"),
        ("cublas_refuses", "rejected"),
        ("cublaslt_refuses", "rejected"),
        ("cusparse_refuses", "rejected"),
        ("cublas_fails", "device-error"),
        ("cublas_is_broken", "error"),
    ],
)
def test_the_weaker_checks_alone(gpu, how, expected):
    one = one_on_gpu(gpu, f"op on_gpu::run f32:5 {how} --sanitizer none")
    assert outcome(one) == expected
    if how in ("write_past", "modify"):
        assert one["findings"][0]["buffer"] == {
            "name": "x",
            "size_bytes": 20,
            "offset_bytes": 20 if how == "write_past" else 4,
        }


def test_the_adapter_loads_with_the_official_cuda_wheel_and_gets_as_far_as_the_runtime(driver, torch_facts):
    if "+cu" not in torch_facts["version"]:
        pytest.skip("needs a CUDA wheel of torch")
    parsed = report("roialign --dtype f32,qu8 --device cuda:0 --sanitizer none", env=driver)
    floating, quantized = parsed["results"]
    assert floating["status"] == "error"
    assert "LibTorch could not make" in floating["reason"], "the real runtime refuses the driver double"
    assert (quantized["status"], quantized["reason"]) == ("skip", "quantized roi_align has no CUDA kernel")
    assert parsed["platform"]["gpus"][0]["runtime"]
    assert "cannot pin memory for cuda:0" in result("pin --batch f32:2 --device cuda:0", env=driver)["reason"]


def test_the_cuda_selftest_has_twins_and_is_not_green_without_a_gpu():
    parsed = report("selftest --device cuda:99")
    assert {"race", "device-error", "out-of-bounds-read"} <= {one["params"]["kind"] for one in parsed["results"]}
    assert outcomes(parsed) == {"error"}


def test_the_cpu_line_of_a_run_on_all_devices_runs_again(gpu):
    results = report("topk --k 1 --device all --sanitizer compute-sanitizer:initcheck", env=gpu)["results"]
    assert ["initcheck" in one["reproduce"] for one in results] == [False, True]
    assert again(results[0])["status"] == "pass"


@pytest.mark.parametrize("how", ["assert", "assert_late"])
@pytest.mark.parametrize(
    "line", ["op {} --sanitizer none", "op {}", "op {} --sanitizer compute-sanitizer:racecheck", "leak {}"]
)
def test_a_device_side_assert_is_a_refusal_with_its_text(gpu, line, how):
    one = one_on_gpu(gpu, line.format(f"on_gpu::run f32:5 {how}"))
    assert (one["status"], one["findings"]) == ("rejected", [])
    assert one["reason"] == "a device-side assert failed: Assertion `index < size` failed. (Indexing.cu:1255)"


@pytest.mark.parametrize("sanitizer", ["auto", "none"])
def test_the_cases_beside_an_assert_still_get_their_own_verdicts(gpu, sanitizer):
    parsed = on_gpu(gpu, f"op on_gpu::run f32:4 assert_on_3 --sweep 40 --sanitizer {sanitizer}")
    asserted = {
        one["params"]["args"][0].split(":")[1].split("=")[0]
        for one in parsed["results"]
        if "assert" in one.get("reason", "")
    }
    assert asserted and asserted <= {"3", "1x3", "3x1"}
    assert (parsed["status"], parsed["counts"]["pass"] > 20) == ("pass", True)


def test_nvrtc_finds_its_helpers_in_the_wheels(gpu, torch_facts, tmp_path):
    assert "nvrtc: error" in one_on_gpu(gpu, "op on_gpu::run f32:5 compile")["reason"]
    packages = Path(gpu["MEMPROBE_TORCH"]).parent
    shutil.copytree(packages, tmp_path / "packages", symlinks=True)
    (tmp_path / "packages/nvidia").symlink_to(Path(torch_facts["root"]).parent / "nvidia")
    assert (
        outcome(one_on_gpu({**gpu, "MEMPROBE_TORCH": str(tmp_path / "packages/torch")}, "op on_gpu::run f32:5 compile"))
        == "pass"
    )


def test_the_real_nvrtc_compiles_a_kernel_in_the_worker(real_torch, tmp_path):
    parsed = report(
        "op aten::exp2 f32:100 --device cuda", env={**real_torch, "PYTORCH_KERNEL_CACHE_PATH": str(tmp_path)}
    )
    assert outcomes(parsed) == {"pass"}
    assert any("exp2" in kernel.name for kernel in tmp_path.iterdir())


def test_the_real_caching_allocator_is_aligned_and_does_not_leak(real_torch):
    assert outcomes(report("align --allocator torch --size 2,1KiB --samples 20 --device cuda", env=real_torch)) == {
        "pass"
    }
    one = result("leak aten::clone f32:100 --device cuda", env=real_torch)
    assert (outcome(one), one["metrics"]["device_allocated_bytes"]) == ("pass", 0)


def test_a_hunt_keeps_one_process_and_puts_lengths_on_the_cpu(gpu, tmp_path):
    parsed, starts = with_starts(gpu, "hunt on_gpu::pack --cases 150", tmp_path)
    (one,) = parsed["results"]
    assert (outcome(one), one["device"]) == ("pass", "cuda:0")
    assert starts <= 1 + one["metrics"]["skipped_cases"] < 10, "only a case that cannot be made ends the process"
    assert one["metrics"]["passed_cases"] > 20
    assert "compute-sanitizer:memcheck" in one["detectors"]


@pytest.mark.parametrize("mode", ["", "buffers"])
def test_a_hunt_finds_and_shrinks_a_fault_however_late_the_log_is_written(gpu, mode):
    first = on_gpu(gpu, f"hunt on_gpu::pairs --cases {2 if mode else 60}", SANITIZER_DOUBLE=mode)["results"][0]
    assert (outcome(first), first["findings"][0]["buffer"]["name"]) == ("out-of-bounds-read", "x")
    assert first["findings"][0]["buffer"]["size_bytes"] <= 8
    assert "--device cuda:0" in first["reproduce"]


def test_a_hunt_leaves_an_operator_that_keeps_asserting(gpu):
    (one,) = on_gpu(gpu, "hunt on_gpu::lookup --cases 500")["results"]
    assert (outcome(one), one["metrics"]["cases"] < 500) == ("pass", True)
    assert "device-side asserts" in one["notes"][0]


@pytest.mark.parametrize("mode", ["blind", "refuses"])
def test_a_hunt_is_not_green_under_a_sanitizer_that_cannot_vouch(gpu, mode):
    assert outcomes(on_gpu(gpu, "hunt on_gpu::pack --cases 20", SANITIZER_DOUBLE=mode)) == {"error"}


def test_an_argument_stays_on_the_cpu_when_it_says_so(gpu):
    assert outcome(one_on_gpu(gpu, "op on_gpu::pack f32:4 i64:4:cpu")) == "pass"
    assert outcome(one_on_gpu(gpu, "op on_gpu::pack f32:4 i64:4")) == "rejected"
