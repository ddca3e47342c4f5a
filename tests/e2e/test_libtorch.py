"""Finding a LibTorch, and using several."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import BUILD, outcome, report, result, run

NO_COMPILER = {"CXX": "/nonexistent"}


def test_every_way_to_name_an_install_shares_one_adapter(python, torch_facts, tmp_path):
    root = Path(torch_facts["root"])
    unpacked = tmp_path / "libtorch"
    unpacked.mkdir()
    for name in ("lib", "include"):
        (unpacked / name).symlink_to(root / name)
    (unpacked / "build-version").write_text(torch_facts["version"] + "\n")
    assert outcome(result("topk --k 1")) == "pass"
    for path in (python, python.parents[1], root, root.parent, unpacked):
        one = result("topk --k 1 --torch", path, env=NO_COMPILER)
        assert (one["status"], one["torch"]) == ("pass", torch_facts["version"])
    assert "torchvision is not installed" in result("roialign --rois 1 --torch", unpacked)["reason"]
    assert "no Python" in result("pin --batch f32:2 --torch", unpacked)["reason"]


def test_the_default_is_what_python3_imports(old_torch):
    env = {"MEMPROBE_TORCH": "", "PATH": f"{old_torch}/bin:{os.environ['PATH']}"}
    assert result("topk --k 1", env=env)["torch"].startswith("2.1.")


def test_several_installs_show_where_a_bug_went(python, old_torch):
    line = "op aten::native_channel_shuffle f32:1x2x1 0"
    parsed = report(line, "--torch", old_torch, "--torch", python)
    assert [outcome(one) for one in parsed["results"]] == ["crash", "rejected"]
    assert old_torch in parsed["results"][0]["reproduce"]
    header, row = run(line, "--torch", old_torch, "--torch", python).stdout.splitlines()[-4:-2]
    assert header.split()[1:] == [one["torch"] for one in parsed["results"]]
    assert row.split()[-2:] == ["crash", "rejected"]


def test_an_operator_that_one_install_lacks_is_an_error_there_only(python, old_torch):
    parsed = report("op aten::rms_norm f32:2x4 [4] --torch", old_torch, "--torch", python)
    assert [outcome(one) for one in parsed["results"]] == ["error", "pass"]


def test_a_prepared_installation_moves_and_needs_no_compiler_or_cache(python, tmp_path):
    first, moved = tmp_path / "first", tmp_path / "moved: here"
    for folder in ("bin", "libexec", "share"):
        shutil.copytree(BUILD / folder, first / folder, ignore=shutil.ignore_patterns("default-torch", "adapters"))
    bare = {**NO_COMPILER, "XDG_CACHE_HOME": str(tmp_path / "empty")}
    assert "no C++ compiler" in result("topk --k 1", binary=first / "bin/memprobe", env=bare)["reason"]
    assert run("prepare", binary=first / "bin/memprobe").returncode == 0
    first.rename(moved)
    assert outcome(result("topk --k 1", binary=moved / "bin/memprobe", env=bare)) == "pass"


def python3_that(tmp_path, script):
    (tmp_path / "python3").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "python3").chmod(0o755)
    return {"MEMPROBE_TORCH": "", "PATH": f"{tmp_path}:{os.environ['PATH']}"}


@pytest.mark.parametrize("damage", ["no library", "cut library", "python aborts"])
def test_a_broken_pytorch_is_an_error_that_names_it_and_no_other_stands_in(python, torch_facts, tmp_path, damage):
    package, root = tmp_path / "torch", Path(torch_facts["root"])
    (package / "lib").mkdir(parents=True)
    for name in ("__init__.py", "version.py", "include", "lib/libc10.so"):
        (package / name).symlink_to(root / name)
    if damage == "cut library":
        (package / "lib/libtorch_cpu.so").write_bytes(b"\x7fELF")
    script = "kill -ABRT $$" if damage == "python aborts" else f'PYTHONPATH={tmp_path} exec {sys.executable} "$@"'
    env = python3_that(tmp_path, script)
    for line in ("check --level quick --only topk", "check --only align --require torch", "pin"):
        parsed = report(line, env=env)
        assert parsed["status"] == "error", line
        assert all(str(tmp_path) in one["reason"] for one in parsed["results"] if one["status"] == "error"), parsed


def test_an_environments_own_cxx_runtime_wins_over_the_one_that_a_preload_brings(python, torch_facts, faulty, tmp_path):
    """conda's Python finds the libstdc++ of its prefix first, even for a preloaded library."""
    for folder in ("bin", "lib"):
        (tmp_path / folder).mkdir()
    runtime = subprocess.check_output(["c++", "-print-file-name=libstdc++.so.6"], text=True).strip()
    shutil.copy(runtime, tmp_path / "lib")
    python3_that(tmp_path / "bin", f'exec {python} "$@"')
    line = "op faulty::run f32:1 throw_cxx_runtime --torch"
    one = result(line, tmp_path / "bin/python3", *faulty, env={"LD_PRELOAD": "libjemalloc.so.2"})
    assert one["reason"] == str(tmp_path / "lib/libstdc++.so.6")


def test_a_compiler_that_is_too_old_is_named(tmp_path):
    compiler = tmp_path / "g++-8"
    compiler.write_text("#!/bin/sh\necho \"g++: error: unrecognized command line option '-std=c++20'\" >&2; exit 1\n")
    compiler.chmod(0o755)
    said = result("topk --k 1", env={"CXX": str(compiler), "XDG_CACHE_HOME": str(tmp_path)})["reason"]
    assert said.startswith(f"{compiler} is too old to build the adapter")
