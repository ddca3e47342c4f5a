"""The manuals in their real readers, and the packages as an ordinary user."""

import os
import pty
import re
import select
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from junitparser import JUnitXml
from support import BINARY, BUILD, ROOT, outcome, result, run
from test_formats import tool

MANUALS = {
    "man": "man/memprobe.1",
    "bash": "completions/memprobe.bash",
    "zsh": "completions/_memprobe",
    "fish": "completions/memprobe.fish",
}
NOBODY = 65534


@pytest.mark.parametrize(("name", "path"), MANUALS.items())
def test_the_committed_manuals_are_current(name, path):
    assert run(f"manual {name}").stdout == (ROOT / path).read_text(), "run scripts/update-manuals"


def test_mandoc_has_no_complaint():
    subprocess.run([tool("mandoc"), "-T", "lint", ROOT / MANUALS["man"]], check=True)


def completed(shell, line):
    """What the shell offers or inserts at the end of the line."""
    if shell == "fish":
        script = f"source '{ROOT / MANUALS['fish']}'; complete -C '{line}'"
        return subprocess.check_output([tool("fish"), "--no-config", "-c", script], text=True)
    if shell == "bash":
        command, setup = ["bash", "--norc", "-i"], f"source '{ROOT / MANUALS['bash']}'"
    else:
        command, setup = (
            [tool("zsh"), "-f", "-i"],
            f"fpath=('{ROOT}/completions' $fpath); autoload compinit; compinit -u -D",
        )
    ours, theirs = pty.openpty()
    env = {**os.environ, "HISTFILE": os.devnull, "TERM": "dumb"}
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True, env=env
    ) as process:
        shown = b""
        for keys, awaited in (
            (f'{setup}; memprobe() {{ echo "got:$*:"end; }}; echo re""ady\n', b"ready"),
            (f"{line}\t\n", b":end"),
        ):
            os.write(ours, keys.encode())
            while awaited not in shown and select.select([ours], [], [], 30)[0]:
                shown += os.read(ours, 65536)
        process.kill()
    return shown.decode().rpartition("got:")[2]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("memprobe roi", "roialign"),
        ("memprobe topk --unso", "--unsorted"),
        ("memprobe align --allocator posix", "posix_memalign"),
        ("memprobe topk --dtype bf", "bf16"),
        ("memprobe --json check --format prom", "prometheus"),
    ],
)
def test_shells_complete_subcommands_options_and_values(shell, line, word):
    assert word in completed(shell, line)


@pytest.fixture(scope="module")
def public(torch_facts):
    """A folder that any user can enter, with the packages and a LibTorch in it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        subprocess.run(["cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder / "packages"], check=True)
        root = Path(torch_facts["root"])
        (folder / "torch/lib").mkdir(parents=True)
        shutil.copy(root / "version.py", folder / "torch")
        shutil.copytree(root / "include", folder / "torch/include")
        linked = subprocess.check_output(["ldd", root / "lib/libtorch_cpu.so"], text=True).split()
        for library in [root / "lib/libtorch_cpu.so", *(word for word in linked if word.startswith(str(root.parent)))]:
            shutil.copy(library, folder / "torch/lib")
        (folder / "home").mkdir()
        (folder / "home").chmod(0o777)
        yield folder


@pytest.mark.parametrize("way", ["install", "tar", "deb"])
def test_each_package_serves_an_ordinary_user_from_anywhere(public, way):
    tree = public / way
    tree.mkdir()
    if way == "install":
        subprocess.run(["cmake", "--install", BUILD, "--prefix", public / "first"], check=True, capture_output=True)
        (public / "first").rename(tree / "moved")
    elif way == "tar":
        subprocess.run(["tar", "-xf", *public.glob("packages/*.tar.gz"), "-C", tree], check=True)
    else:
        subprocess.run(["dpkg-deb", "--extract", *public.glob("packages/*.deb"), tree], check=True)
    (prefix,) = tree.iterdir()
    assert (prefix / "share/man/man1/memprobe.1").exists()
    for program in [prefix / "bin/memprobe", *(prefix / "libexec/memprobe").glob("*memprobe-*")]:
        assert os.fsencode(BUILD) not in program.read_bytes(), f"{program} points into the build"
    env = {"HOME": str(public / "home"), "XDG_CACHE_HOME": "", "PATH": "/usr/bin:/bin"}
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    options = {"binary": prefix / "bin/memprobe", "env": env, "cwd": public, **user}
    assert outcome(result("align --allocator malloc", **options)) == "pass"
    assert outcome(result("topk --k 3 --torch", public / "torch", **options)) == "pass"


def configure(tmp_path, *options, **env):
    command = ["cmake", "-S", ROOT, "-B", tmp_path, *options]
    finished = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})
    assert finished.returncode != 0
    return " ".join(finished.stderr.split())


def test_a_build_names_all_the_packages_that_it_misses(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("CLI11", "fmt")]
    said = configure(tmp_path, *hidden, PKG_CONFIG_LIBDIR="/nonexistent", PKG_CONFIG_PATH="")
    assert "apt-get install libcli11-dev libfmt-dev libdw-dev Fedora" in said


def test_a_build_without_a_compiler_says_so(tmp_path):
    assert "needs a C++20 compiler" in configure(tmp_path, CXX="/nonexistent")


def test_the_ci_recipe_is_green_on_known_faults_and_red_on_new_ones(python, build_operators, tmp_path):
    once, each_time = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guides/ci.md").read_text(), re.DOTALL)
    (tmp_path / "mylib.py").write_text(
        f"import torch\ntorch.ops.load_library('{build_operators(ROOT / 'docs/window_sum.cpp')}')\n"
    )
    (tmp_path / "tests").mkdir()
    test = "import mylib, torch\ndef test_sum():\n    torch.ops.demo.window_sum(torch.ones({}), 8)\n"
    path = f"{BINARY.parent}:{python.parent}:{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "PYTHONPATH": str(Path(pytest.__file__).parents[1])}

    def failures(length):
        (tmp_path / "tests/test_sum.py").write_text(test.format(length))
        finished = subprocess.run(["sh", "-ec", each_time], cwd=tmp_path, env=env)
        counts = [
            JUnitXml.fromfile(str(tmp_path / name)).failures for name in ("memprobe-run.xml", "memprobe-hunt.xml")
        ]
        return finished.returncode, counts

    subprocess.run(["sh", "-ec", once], cwd=tmp_path, env=env, check=True)
    assert failures(64) == (0, [0, 0])
    assert failures(165) == (1, [1, 0])
    (tmp_path / "known-faults.json").write_text(run("align --json").stdout)
    assert failures(64) == (1, [0, 1])


def test_no_link_is_broken_in_the_installed_manual(tmp_path):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", tmp_path], check=True, capture_output=True)
    pages = list((tmp_path / "share/doc/memprobe").rglob("*.md"))
    broken = []
    for page in pages:
        for file, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\((?!http)([^) ]+)\)", page.read_text())
        ):
            target = page.parent / file if file else page
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert (broken, len(pages) > 20) == ([], True)
