"""What scripts/release writes, used by an ordinary user on a system that has glibc 2.28, a Python and no compiler."""

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from guests import build_guests
from support import ROOT, checked, from_environment, outcome, outcomes, run
from test_formats import tool

NOBODY = 65534
AS_NOBODY = (
    f"import os, sys; os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY}); os.execv(sys.argv[1], sys.argv[1:])"
)
OVERRUN = "import ctypes, torch; x = torch.ones(5); ctypes.string_at(x.data_ptr(), {})"
SUITE = """import ctypes, pytest, torch
pytestmark, kept = pytest.mark.memprobe(budget="50MiB", retained="1MiB"), []
def test_first_training_step():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.Flatten(), torch.nn.LazyLinear(64))
    model(torch.ones(8, 3, 32, 32)).sum().backward()
    torch.optim.Adam(model.parameters()).step()
def test_fault():
    x = torch.ones(5)
    ctypes.string_at(x.data_ptr(), 21)
def test_spike():
    torch.ones(2**24)
def test_kept():
    kept.append(torch.ones(2**20))
"""
MEMPROBE = "/home/venv/bin/memprobe"


@pytest.fixture(scope="module")
def cache():
    return Path(from_environment("MEMPROBE_TEST_RELEASE", "conda, and the scripts' cache folder"))


@pytest.fixture(scope="module")
def wheel(cache):
    (only,) = ROOT.glob("dist/torch_memprobe-*.whl")
    return only


class OldLinux:
    """Its root holds the real glibc 2.28 of conda-forge's sysroot, and nothing of this machine's /usr."""

    def __init__(self, cache, home, packages):
        self.home = home
        self.compiler = cache / "toolchain/bin/x86_64-conda-linux-gnu-g++"
        shown = {
            "/lib64": cache / "toolchain/x86_64-conda-linux-gnu/sysroot/lib64",
            "/usr/lib64": cache / "old-linux/lib",
            "/python": cache / "old-linux",
            "/packages": packages,
            "/dist": ROOT / "dist",
            "/sys": "/sys",
        }
        self.command = [
            shutil.which(tool("bwrap")),
            "--dir",
            "/usr",
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--bind",
            home,
            "/home",
        ]
        self.command += ["--perms", "1777", "--tmpfs", "/tmp", "--perms", "1777", "--tmpfs", "/dev/shm"]
        self.command += [word for inside, outside in shown.items() for word in ("--ro-bind", outside, inside)]
        if os.geteuid() == 0:
            os.chown(home, NOBODY, NOBODY)
            self.command += ["--cap-add", "ALL", "/python/bin/python3", "-c", AS_NOBODY]

    def run(self, *words):
        env = {"HOME": "/home", "PATH": "/python/bin", "USER": "nobody"}
        return subprocess.run([*self.command, *words], env=env, cwd="/", capture_output=True, text=True)

    def do(self, *words):
        finished = self.run(*words)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout

    def report(self, line, *more, binary=MEMPROBE):
        finished = self.run(binary, "--json", *line.split(), *more)
        assert finished.stdout, finished.stderr
        return checked(finished.stdout, finished.returncode)


@pytest.fixture(scope="module")
def old(cache, wheel, torch_facts, tmp_path_factory):
    """The wheel is in a venv that has torch and is never activated. The Python on the PATH has none."""
    system = OldLinux(cache, tmp_path_factory.mktemp("home"), Path(torch_facts["root"]).parent)
    assert (
        system.do("/python/bin/python3", "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))") == "glibc 2.28\n"
    )
    system.do("/python/bin/python3", "-m", "venv", "/home/venv")
    system.do("/home/venv/bin/pip", "install", "--no-index", f"/dist/{wheel.name}")
    (next(system.home.glob("venv/lib/python3*/site-packages")) / "torch.pth").write_text("/packages\n")
    return system


def test_auditwheel_confirms_the_tag(cache, wheel):
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    shown = json.loads(subprocess.check_output([cache / "release/bin/auditwheel", "show", "--json", wheel]))
    assert int(shown["overall_tag"].split("_")[2]) <= 28
    assert shown["external_libs"] == {}


def test_the_wheel_needs_no_package_and_has_the_licences_of_what_it_links(cache, wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    (metadata,) = (text for name, text in files.items() if name.endswith("/METADATA"))
    assert b"Requires-Dist" not in metadata
    licences = {name.partition(".dist-info/licenses/")[2]: text for name, text in files.items()}
    assert {"elfutils", "zlib", "bzip2", "zstd", "fmt", "cli11", "nlohmann_json", "pugixml", "xxhash", "LICENSE"} <= {
        name.split("/")[0].split("-")[0] for name in licences
    }
    assert any(b"GNU LESSER GENERAL" in text for name, text in licences.items() if name.startswith("elfutils"))
    (expression,) = (line for line in metadata.splitlines() if line.startswith(b"License-Expression:"))
    assert {b"Apache-2.0", b"LGPL-3.0-or-later", b"LGPL-2.1-or-later"} <= set(expression.split())
    assert any(b"sha256" in text for name, text in licences.items() if name.startswith("elfutils"))
    assert any(b"GNU LESSER GENERAL" in text for name, text in licences.items() if name.startswith("libiberty"))
    assert [name for name, text in files.items() if os.fsencode(ROOT / "src") in text] == []
    (worker,) = (text for name, text in files.items() if name.endswith("/memprobe-worker"))
    assert b"libcuda.so.1" in worker and os.fsencode(cache) not in worker


def test_align_pin_and_compare_need_no_compiler(old):
    assert outcomes(old.report("align --size 2 --alignment 16")) == {"pass"}
    assert outcomes(old.report("pin")) == {"pass"}
    old.do(MEMPROBE, "align", "--json", "--output", "/home/node.json")
    assert "1 host" in old.do(MEMPROBE, "compare", "/home/node.json")


def test_the_examples_in_the_help_keep_their_layout(old):
    assert (
        old.do(MEMPROBE, "--help").partition("Examples:")[2].strip()
        == run("--help").stdout.split("Examples:")[1].strip()
    )


@pytest.mark.parametrize(("size", "expected"), [(20, "pass"), (21, "out-of-bounds-read")])
def test_run_needs_none_either(old, size, expected):
    assert outcomes(old.report("run -- /home/venv/bin/python -c", OVERRUN.format(size))) == {expected}


def test_its_unwinder_takes_no_lock_and_deep_binding_is_watched_on_that_glibc(old):
    build_guests(old.home / "guests", ["loader"], str(old.compiler).replace("g++", "gcc"))
    for scene in "lock_is_held", "lock_is_held_at_fork", "binds_deep_to_malloc", "binds_deep_to_new":
        line = f"run --timeout 60 -- /home/guests/loader {scene}"
        assert outcomes(old.report(line)) == {"pass"}
        (finding,) = old.report(f"{line} planted")["results"][0]["findings"]
        assert (finding["kind"], "main" in [one["function"] for one in finding["stack"]]) == (
            "out-of-bounds-read",
            True,
        )


def test_run_finds_the_leak_of_the_manual(old):
    script = "/home/venv/share/doc/memprobe/docs/grow.py"
    (one,) = old.report("run --leaks -- /home/venv/bin/python", script)["results"]
    assert outcome(one) == "leak"
    assert script in [frame["file"] for frame in one["findings"][0]["python_stack"]]


def test_the_peak_a_report_and_the_plugin_need_no_compiler(old):
    asks = f"import subprocess, torch; x = torch.ones(2**26)\nx + x; subprocess.run(['{MEMPROBE}', 'report'])"
    assert "held by x" in old.do(MEMPROBE, "run", "--peak", "--", "/home/venv/bin/python", "-c", asks)
    for name in "pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments":
        shutil.copytree(Path(pytest.__file__).parents[1] / name, old.home / "pytest" / name)
    shutil.copy(Path(pytest.__file__).parents[1] / "py.py", old.home / "pytest")
    (next(old.home.glob("venv/lib/python3*/site-packages")) / "pytest.pth").write_text("/home/pytest\n")
    (old.home / "test_planted.py").write_text(SUITE)
    for mode, expected in ("--memprobe", ["test_fault"]), ("--memprobe-memory", ["test_spike", "test_kept"]):
        finished = old.run("/home/venv/bin/python", "-m", "pytest", "-q", mode, "/home/test_planted.py")
        assert (finished.returncode, re.findall(r"FAILED \S+::(\w+)", finished.stdout)) == (1, expected), (
            finished.stdout + finished.stderr
        )


@pytest.mark.parametrize("line", ["topk", "leak", "roialign", "op aten::neg f32:2", "hunt aten::neg", "ops aten::neg"])
def test_the_others_say_in_one_line_that_they_need_one(old, torch_facts, line):
    finished = old.run(MEMPROBE, *line.split())
    said = f"there is no C++ compiler to build the adapter for torch {torch_facts['version']}; install g++ or set CXX\n"
    assert (finished.returncode, (finished.stdout + finished.stderr).count(said)) == (3, 1)


def test_the_deb_and_the_tarball_run_there_and_every_detector_works(old, python):
    (deb,) = ROOT.glob("dist/*.deb")
    assert subprocess.check_output(["dpkg-deb", "--field", deb, "Depends"], text=True) == "libc6 (>= 2.28)\n"
    subprocess.run(["dpkg-deb", "--extract", deb, old.home / "deb"], check=True)
    assert outcomes(old.report("align", binary="/home/deb/usr/bin/memprobe")) == {"pass"}
    shutil.unpack_archive(*ROOT.glob("dist/*.tar.gz"), old.home / "tar")
    (binary,) = old.home.glob("tar/*/bin/memprobe")
    assert run("prepare --torch", python, binary=binary, env={"CXX": str(old.compiler)}).returncode == 0
    inside = Path("/home") / binary.relative_to(old.home)
    assert old.report("topk", binary=inside)["results"][0]["obstacle"] == "no-torch"
    for line in ("selftest", "topk"):
        results = old.report(f"{line} --torch /home/venv", binary=inside)["results"]
        assert {(outcome(one), one.get("reason")) for one in results} == {("pass", None)}
