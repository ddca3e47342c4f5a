import os
import shutil

import pytest
from doubles import SANITIZER_DOUBLE, install_like
from support import BUILD, ROOT


@pytest.fixture(scope="session")
def driver():
    folder = BUILD / "tests/driver"
    if not (folder / "libcuda.so.1").exists():
        pytest.skip("the driver double needs cuda.h")
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture(scope="session")
def gpu(driver, torch_facts, build_operators, tmp_path_factory):
    """An environment with all three doubles."""
    if not torch_facts["version"].startswith("2.13."):
        pytest.skip("the LibTorch double is written for 2.13")
    torch = install_like(torch_facts, tmp_path_factory.mktemp("packages") / "torch")
    shutil.copy(build_operators(ROOT / "tests/fixtures/torch_cuda_double.cpp"), torch / "lib/libtorch_cuda.so")
    path = f"{SANITIZER_DOUBLE}:{os.environ['PATH']}"
    return {**driver, "MEMPROBE_TORCH": str(torch), "PATH": path, "CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture(scope="session")
def real_torch(driver, torch_facts):
    """An environment in which the official CUDA wheel runs, with its own allocators and kernels that do nothing."""
    runtime = BUILD / "tests/libruntime_double.so"
    if "+cu13" not in torch_facts["version"] or not runtime.exists():
        pytest.skip("needs a CUDA 13 wheel of torch, and that toolkit")
    return {
        **driver,
        "LD_PRELOAD": str(runtime),
        "PATH": f"{SANITIZER_DOUBLE}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "0",
    }
