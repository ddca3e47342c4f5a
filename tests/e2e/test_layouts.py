"""The offsets in src/common/layouts are those of the real headers. `scripts/test-versions` tries each version."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT

PRINTERS = ROOT / "tests/fixtures/layouts"


def columns_of_table():
    rows = re.findall(r"\.(\w+) = +at\(\{(.*)\}\)", (ROOT / "src/common/layouts/python_layout.h").read_text())
    names, values = [name for name, _ in rows], zip(*(row.replace(" ", "").split(",") for _, row in rows))
    return [{name: value for name, value in zip(names, column) if value != "kNone"} for column in values]


@pytest.mark.quick
@pytest.mark.parametrize("interpreter", os.environ.get("MEMPROBE_TEST_PYTHONS", sys.executable).split(":"))
def test_pythons_headers_give_one_column_of_the_table(interpreter, tmp_path):
    headers = subprocess.check_output([interpreter, "-c", "import sysconfig; print(sysconfig.get_path('include'))"])
    subprocess.run(["cc", b"-I" + headers.strip(), PRINTERS / "python_layout.c", "-o", tmp_path / "print"], check=True)
    printed = dict(line.split() for line in subprocess.check_output(tmp_path / "print", text=True).splitlines())
    assert printed in columns_of_table()


def test_libtorchs_headers_fit_its_layout(torch_facts):
    command = ["c++", "-std=c++20", "-fsyntax-only", "-fno-access-control", "-w", f"-I{ROOT}/src"]
    command += [f"-I{torch_facts['headers']}", f"-D_GLIBCXX_USE_CXX11_ABI={torch_facts['abi']}"]
    finished = subprocess.run([*command, PRINTERS / "torch_layout.cpp"], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
