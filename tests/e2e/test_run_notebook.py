"""A real ipykernel, started by the manual's kernel spec. It stands on the double of libc10."""

import contextlib
import json
import os
import re
import sys
import textwrap

import pytest
from guests import build_guests
from jupyter_client.manager import start_new_kernel
from support import BINARY, ROOT

pytestmark = pytest.mark.quick

FIRST_CELL = """import ctypes, numpy
for name in "libc10.so.1.13", "libplugin.so":
    ctypes.CDLL("{guests}/" + name, ctypes.RTLD_GLOBAL)
process, sessions = ctypes.CDLL(None), {{}}
alloc_cpu, free_cpu = process._ZN3c109alloc_cpuEm, process._ZN3c108free_cpuEPv
alloc_cpu.restype, free_cpu.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
def work():
    for _ in range(100):
        free_cpu(alloc_cpu(1024))"""
SERVE = """for _ in range(100):
    work()
    sessions[len(sessions) * keeps] = bytearray(100_000)  # größer"""


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    guests = build_guests(tmp_path / "guests", [])
    spec = textwrap.dedent(
        re.search(r'^    \{"argv".*?\}$', (ROOT / "docs/guides/servers.md").read_text(), re.M | re.S)[0]
    )
    monkeypatch.setenv(
        "PATH", os.pathsep.join([str(BINARY.parent), os.path.dirname(sys.executable), os.environ["PATH"]])
    )
    for name in "JUPYTER_DATA_DIR", "IPYTHONDIR":
        monkeypatch.setenv(name, str(tmp_path))

    @contextlib.contextmanager
    def start(mode):
        (tmp_path / "kernels/watched").mkdir(parents=True)
        (tmp_path / "kernels/watched/kernel.json").write_text(spec.replace("--leaks", mode))
        manager, client = start_new_kernel(kernel_name="watched", cwd=tmp_path)

        def run(*cells):
            """Returns what they print."""
            messages = []
            for cell in cells:
                client.execute_interactive(cell, output_hook=messages.append, timeout=120)
            return "".join(one["content"]["text"] for one in messages if one["msg_type"] == "stream")

        try:
            run(FIRST_CELL.format(guests=guests))
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel()

    monkeypatch.chdir(tmp_path)
    return start


def asked(run):
    return json.loads(run("!memprobe report --json"))["results"][0]


def test_a_healthy_notebook_passes_and_then_two_reports_name_the_dict_and_the_cell(notebook):
    with notebook("--leaks") as run:
        run("keeps = 0", SERVE)
        assert asked(run)["status"] == "pass"
        run("keeps = 1", SERVE, SERVE)
        (finding,) = asked(run)["findings"]
        frame = finding["python_stack"][0]
        assert (finding["held_by"], frame["line"], frame["source"]) == ("sessions[*]", 3, SERVE.split("\n    ")[-1])
        assert frame["cell"] in (3, 6, 7)
        text = run(SERVE, "!memprobe report")
        assert "held by sessions[*]" in text and re.search(r"at Cell In\[\d\], line 3  sessions", text)


def test_the_values_of_cells_are_held_by_out(notebook):
    with notebook("--leaks") as run:
        run(*["work()\nnumpy.ones(100_000)"] * 40)
        (finding,) = asked(run)["findings"]
    assert (finding["held_by"], "%reset -f out" in finding["message"]) == ("Out[*]", True)


def test_the_last_value_and_the_last_traceback_are_holders_and_no_variable_is_idle(notebook):
    with notebook("--peak") as run:
        run("numpy.ones(4_000_000)", "def fail():\n    batch = numpy.ones(5_000_000)\n    1 / 0\nfail()")
        run("mine = numpy.ones(6_000_000)", "for turn in range(3):\n    numpy.ones(3_000_000).sum()")
        peak = asked(run)["peak"]
    holders = {
        frame["cell"]: site.get("held_by")
        for site in peak["sites"][:5]
        for frame in site["python_stack"]
        if "cell" in frame
    }
    assert (holders[2], holders[4]) == ("_", "mine")
    assert re.fullmatch(r"sys\.last_traceback.*f_locals\['batch'\]", holders[3])
    assert [saving["kind"] for saving in peak["savings"]] == ["traceback"]
