import fcntl
import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from support import BINARY, BUILD, ROOT, from_environment

DESCRIBE_TORCH = """
import json, os, sysconfig, torch
print(json.dumps({"root": os.path.dirname(torch.__file__), "version": torch.__version__,
                  "abi": int(torch._C._GLIBCXX_USE_CXX11_ABI), "python_headers": sysconfig.get_path("include")}))
"""

# The tests keep every core busy, so their programs should not spin.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything that a test can need, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report


def pytest_collection_modifyitems(config, items):
    if os.environ.get("MEMPROBE_TEST_ASAN"):
        lines = (ROOT / "tests/data/not_under_asan.txt").read_text().splitlines()
        names = {line for line in lines if line.startswith("test_")}
        config.hook.pytest_deselected(items=[item for item in items if item.originalname in names])
        items[:] = [item for item in items if item.originalname not in names]


def pytest_sessionfinish(session, exitstatus):
    """All of a file's quick tests may be left out under ASan."""
    if os.environ.get("MEMPROBE_TEST_ASAN") and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


@pytest.fixture(scope="session")
def python():
    """The Python of the LibTorch under test."""
    path = Path(from_environment("MEMPROBE_TORCH", "a Python environment with torch and torchvision"))
    return path / "bin/python3" if path.is_dir() else path


@pytest.fixture(scope="session")
def old_torch():
    return from_environment("MEMPROBE_TEST_OLD_TORCH", "torch 2.1")


@pytest.fixture(scope="session")
def torch_facts(python):
    facts = json.loads(subprocess.check_output([python, "-c", DESCRIBE_TORCH], text=True))
    own, in_conda = Path(facts["root"], "include"), Path(facts["root"], "../../../../include")
    return facts | {"headers": own if (own / "c10").is_dir() else in_conda}


@pytest.fixture(scope="session")
def build_operators(torch_facts):
    """Compiles a source of custom operators, once for all test files."""

    def build(source, *libraries, link=True, shared=True):
        root = Path(torch_facts["root"])
        flags = ["-std=c++20", "-g", "-O0", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch_facts['abi']}"]
        flags += ["-shared"] if shared else [f"-Wl,-rpath,{root}/lib"]
        flags += [f"-I{torch_facts['headers']}", f"-I{torch_facts['python_headers']}", source, f"-L{root}/lib"]
        flags += ["-Wl,--no-as-needed", "-lc10", "-ltorch_cpu", *libraries] if link else []
        digest = hashlib.sha256(source.read_bytes() + repr(flags).encode()).hexdigest()[:12]
        library = BUILD / f"{source.stem}-{digest}{'.so' * shared}"
        with open(f"{library}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                subprocess.run(["c++", *flags, "-o", f"{library}.new"], check=True)
                os.rename(f"{library}.new", library)
        return library

    return build


@pytest.fixture(scope="session")
def faulty(build_operators):
    """The words that load tests/fixtures/faulty_operators.cpp."""
    return "--load", build_operators(ROOT / "tests/fixtures/faulty_operators.cpp")


@pytest.fixture(scope="session")
def hunted(build_operators):
    """The words that load tests/fixtures/hunted_operators.cpp."""
    return "--load", build_operators(ROOT / "tests/fixtures/hunted_operators.cpp")


@pytest.fixture(scope="session")
def tensor_program(build_operators):
    """It starts much faster than Python, and reads the element of a tensor of five that its argument names."""
    return build_operators(ROOT / "tests/fixtures/programs/tensor_program.cpp", shared=False)


@pytest.fixture(scope="session")
def with_extension(build_operators, tmp_path_factory):
    """The variables with which Python can import tests/fixtures/programs/extension.cpp."""
    folder = tmp_path_factory.mktemp("extension")
    (folder / "extension.so").symlink_to(build_operators(ROOT / "tests/fixtures/programs/extension.cpp", link=False))
    return {"PYTHONPATH": str(folder)}


@pytest.fixture
def bare_node(tmp_path):
    """An installation with no LibTorch to be found, and no GPU."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "libexec/memprobe").mkdir(parents=True)
    (tmp_path / "bin/memprobe").write_bytes(BINARY.read_bytes())
    (tmp_path / "bin/memprobe").chmod(0o755)
    for helper in (BINARY.parents[1] / "libexec/memprobe").glob("*memprobe-*"):
        (tmp_path / "libexec/memprobe" / helper.name).symlink_to(helper)
    env = {"MEMPROBE_TORCH": "", "PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    return {"binary": tmp_path / "bin/memprobe", "env": env}
