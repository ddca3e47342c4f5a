"""Every CUDA verdict, both ways, through the real executable and doubles of the driver, LibTorch's CUDA half and the
sanitizer. Where the real thing can answer without a GPU, it is used."""

import ctypes.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import from_environment
from support import BUILD, ROOT, again, checked, outcome, outcomes, report, result, run, usage_error

NO_TORCH = {"MEMPROBE_TORCH": "/nonexistent"}


@pytest.fixture(scope="session")
def driver():
    folder = BUILD / "tests/driver"
    if not (folder / "libcuda.so.1").exists():
        pytest.skip("the driver double needs cuda.h")
    return {"LD_LIBRARY_PATH": str(folder)}


def install_like(torch_facts, folder):
    """The LibTorch under test, without its CUDA libraries."""
    root = Path(torch_facts["root"])
    (folder / "lib").mkdir()
    for name in ("include", "version.py", "lib/libc10.so", "lib/libtorch_cpu.so"):
        (folder / name).symlink_to(root / name)
    return folder


@pytest.fixture(scope="session")
def gpu(driver, torch_facts, build_operators, tmp_path_factory):
    """An environment with all three doubles."""
    if not torch_facts["version"].startswith("2.13."):
        pytest.skip("the LibTorch double is written for 2.13")
    torch = install_like(torch_facts, tmp_path_factory.mktemp("torch"))
    shutil.copy(build_operators(ROOT / "tests/fixtures/torch_cuda_double.cpp"), torch / "lib/libtorch_cuda.so")
    path = f"{ROOT}/tests/fixtures/sanitizer_double:{os.environ['PATH']}"
    return {**driver, "MEMPROBE_TORCH": str(torch), "PATH": path, "CUDA_VISIBLE_DEVICES": "0"}


def on_gpu(gpu, line, **env):
    library = f"{gpu['MEMPROBE_TORCH']}/lib/libtorch_cuda.so"
    return report(line, "--device", "cuda", "--load", library, env={**gpu, **env})


def one_on_gpu(gpu, line, **env):
    (only,) = on_gpu(gpu, line, **env)["results"]
    return only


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
    ("how", "expected"),
    [
        ("clean", "pass"),
        ("write_past", "out-of-bounds-write"),
        ("modify", "input-modified"),
        ("sticky", "device-error"),
        ("launch_error", "device-error"),
        ("no_memory", "error"),
        ("refuse", "rejected"),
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


@pytest.mark.parametrize(
    ("mode", "said"),
    [
        ("never_starts", "without starting"),
        ("blind", "planted"),
        ("no_summary", "without its summary"),
        ("gibberish", "Flux capacitor"),
    ],
)
def test_a_sanitizer_that_cannot_vouch_is_never_green(gpu, mode, said):
    one = one_on_gpu(gpu, "op on_gpu::run f32:5 clean", SANITIZER_DOUBLE=mode)
    assert one["status"] == "error"
    assert said in one["reason"]
    assert mode == "gibberish" or "--sanitizer none" in one["reason"]


def test_without_the_sanitizer_a_finding_is_still_a_fail(gpu):
    assert (
        outcome(one_on_gpu(gpu, "op on_gpu::run f32:5 write_past", SANITIZER_DOUBLE="never_starts"))
        == "out-of-bounds-write"
    )


@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "racecheck", "synccheck"])
def test_the_real_sanitizer_takes_our_flags_and_its_no_device_answer_is_an_error(gpu, tool):
    folder = from_environment("MEMPROBE_TEST_SANITIZER", "the folder of NVIDIA's compute-sanitizer")
    one = one_on_gpu(gpu, f"topk --k 1 --sanitizer compute-sanitizer:{tool}", PATH=f"{folder}:{os.environ['PATH']}")
    assert one["status"] == "error"
    assert "========= COMPUTE-SANITIZER" in one["reason"], "it writes its log only once it has taken the flags"
    assert "--sanitizer none" in one["reason"]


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


def test_the_planted_and_proof_kernels_compile():
    if not shutil.which("ptxas"):
        pytest.skip("needs the CUDA Toolkit")
    subprocess.run(
        ["ptxas", "-arch=sm_90", "-Werror", ROOT / "src/target/worker/cuda/proof_kernels.ptx", "-o", os.devnull],
        check=True,
    )
    assert ctypes.CDLL(BUILD / "libexec/memprobe/libmemprobe-planted-kernels.so").memprobe_launch_planted


def test_the_cuda_selftest_has_twins_and_is_not_green_without_a_gpu():
    parsed = report("selftest --device cuda:99")
    assert {"race", "device-error", "out-of-bounds-read"} <= {one["params"]["kind"] for one in parsed["results"]}
    assert outcomes(parsed) == {"error"}


def test_gpu_check_prints_one_report_and_is_not_green_without_a_gpu(tmp_path):
    env = {**NO_TORCH, "CUDA_VISIBLE_DEVICES": "", "MEMPROBE_BINARY": str(BUILD / "bin/memprobe")}
    finished = run("", tmp_path, binary=ROOT / "scripts/gpu-check", env=env)
    assert finished.returncode == 3
    assert "0 passed, 0 failed" in finished.stdout
    assert checked((tmp_path / "selftest.json").read_text(), 3)["counts"]["error"] > 0


def test_the_cpu_line_of_a_run_on_all_devices_runs_again(gpu):
    results = report("topk --k 1 --device all --sanitizer compute-sanitizer:initcheck", env=gpu)["results"]
    assert ["initcheck" in one["reproduce"] for one in results] == [False, True]
    assert again(results[0])["status"] == "pass"
