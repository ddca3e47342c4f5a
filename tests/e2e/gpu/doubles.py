"""Runs memprobe on the doubles of the driver, of LibTorch's CUDA half and of the sanitizer."""

from pathlib import Path

from support import ROOT, report

SANITIZER_DOUBLE = ROOT / "tests/fixtures/sanitizer_double"
TOOLS = ["memcheck", "initcheck", "racecheck", "synccheck"]


def install_like(torch_facts, folder):
    """The LibTorch under test, without its CUDA libraries."""
    root = Path(torch_facts["root"])
    (folder / "lib").mkdir(parents=True)
    for name in ("include", "version.py", "lib/libc10.so", "lib/libtorch_cpu.so"):
        (folder / name).symlink_to(root / name)
    return folder


def on_gpu(gpu, line, **env):
    library = f"{gpu['MEMPROBE_TORCH']}/lib/libtorch_cuda.so"
    return report(line, "--device", "cuda", "--load", library, env={**gpu, **env})


def one_on_gpu(gpu, line, **env):
    (only,) = on_gpu(gpu, line, **env)["results"]
    return only


def with_starts(gpu, line, tmp_path, **env):
    """The report, and how often the sanitizer was started for it."""
    calls = tmp_path / "calls"
    return on_gpu(gpu, line, SANITIZER_DOUBLE_CALLS=str(calls), **env), len(calls.read_text().splitlines())
