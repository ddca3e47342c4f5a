"""The shape of the source tree, and the guard library on its own."""

import collections
import subprocess

import pytest
from support import BUILD, ROOT


def check_layers(root):
    command = ["cmake", f"-DROOT={root}", "-P", ROOT / "cmake/check_layers.cmake"]
    return subprocess.run(command, capture_output=True, text=True).returncode == 0


@pytest.mark.parametrize(
    "file, header, allowed",
    [
        ("src/supervisor/engine/a.cpp", "supervisor/verdict/case.h", True),
        ("src/in_process/worker/leak/a.cpp", "common/base/text.h", True),
        ("src/supervisor/verdict/a.cpp", "supervisor/engine/trial.h", False),
        ("src/supervisor/verdict/a.cpp", "../engine/trial.h", False),
        ("src/supervisor/cli/a.cpp", "in_process/guard/arena.h", False),
        ("src/in_process/guard/a.h", "in_process/worker/context.h", False),
        ("src/in_process/program/hooks/a.cpp", "in_process/program/counting/peak/peak.h", True),
        ("src/in_process/program/runtime/a.cpp", "in_process/program/counting/peak/peak.h", False),
        ("src/supervisor/heap/python/a.cpp", "supervisor/verdict/case.h", False),
        ("src/common/base/a.h", "common/tensor/shape.h", False),
        ("include/memprobe/a.h", "common/base/text.h", False),
        ("src/supervisor/unlisted/a.cpp", "common/base/text.h", False),
    ],
)
def test_the_build_refuses_an_include_that_runs_upward(tmp_path, file, header, allowed):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f'#include "{header}"\n')
    assert check_layers(tmp_path) == allowed


def test_no_folder_or_file_has_grown_past_one_job():
    files = [path for top in ("src", "include") for path in (ROOT / top).rglob("*") if path.is_file()]
    assert [folder for folder, count in collections.Counter(path.parent for path in files).items() if count > 30] == []
    assert [path for path in files if path.read_bytes().count(b"\n") > 450] == []


@pytest.mark.parametrize("index, lines", [(19, ["proven"]), (20, ["proven", "fault at byte 20"])])
def test_another_program_can_carry_the_guard_library(index, lines):
    env = {"LD_PRELOAD": BUILD / "libexec/memprobe/libmemprobe-guard.so"}
    assert subprocess.check_output([BUILD / "tests/carrier", str(index)], env=env, text=True).splitlines() == lines
