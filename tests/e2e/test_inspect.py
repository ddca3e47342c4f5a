"""`memprobe inspect`, on processes that know nothing of it. `scripts/test-versions` tries each Python and LibTorch."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from support import BINARY, ROOT, checked, report, result, run, usage_error, wait_until

SCENES = ROOT / "tests/fixtures/programs/inspected.py"
MIB = 2**20
PARTS = "live", "file", "static", "allocator", "unexplained"


@contextlib.contextmanager
def started(*command, **options):
    """The process has the `facts` that it printed when it was ready."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as process:
        process.facts = json.loads(process.stdout.readline())
        yield process


def scene(name, *more, python=sys.executable, **options):
    return started(python, SCENES, name, *more, **options)


@pytest.fixture(params=os.environ.get("MEMPROBE_TEST_PYTHONS", sys.executable).split(":"))
def any_python(request):
    return request.param


def large_rows(holders, what=None):
    chosen = [one for one in holders if one["bytes"] >= MIB and what in (None, one["what"])]
    return {
        (one["held_by"], one["held_as"], *[one["role"]] * (what == "tensors")): one["bytes"] / MIB
        for one in chosen
        if not one["held_by"].startswith("imports")
    }


def expected_objects(facts):
    sizes = {
        ("server.index", "reference"): 9,
        ("the lru_cache of rendered", "reference"): 8,
        ("server.sessions[*]", "reference"): 7,
        ("error.__traceback__.tb_next.tb_frame.f_locals['batch']", "traceback"): 6,
        ("server.recent[*]", "reference"): 5,
        ("the lru_cache of bounded", "reference"): 4,
        ("objects(): numbers", "reference"): 4,
        ("<Box>.itself", "cycle"): 3,
        ("collections.of_a_library", "reference"): 2,
    }
    expected = {row: pytest.approx(size, rel=0.01) for row, size in sizes.items()}
    return {**expected, ("records[*]", "reference"): pytest.approx(facts["records"] / MIB, rel=0.15)}


@pytest.mark.quick
def test_each_holder_of_objects_has_its_name_and_its_size(any_python):
    with scene("objects", python=any_python) as process:
        finished = run(f"inspect {process.pid} --json")
    (one,) = checked(finished.stdout, finished.returncode)["results"]
    heap, expected = one["heap"], expected_objects(process.facts)
    if process.facts["is_free_threaded"]:  # no malloc says there how large an array.array is
        del expected["objects(): numbers", "reference"]
    assert {row: size for row, size in large_rows(heap["holders"]).items() if size > 1.9} == expected
    bounds = {row["held_by"]: (row["entries"], row["max_entries"]) for row in heap["holders"] if "max_entries" in row}
    assert bounds == {"the lru_cache of bounded": (32, 64), "server.recent[*]": (5, 8)}
    assert heap["resident_bytes"] == sum(heap[f"{part}_bytes"] for part in PARTS) - heap["untouched_bytes"]
    assert heap["unexplained_bytes"] < 0.2 * heap["resident_bytes"] and heap["untouched_bytes"] < MIB
    assert "lovelace" not in finished.stdout


def check_tensors(python, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(3 * MIB))
    with scene("tensors", tmp_path / "weights", python=python) as process:
        heap = result(f"inspect {process.pid}")["heap"]
    parameters = process.facts["parameters"] / MIB
    assert large_rows(heap["holders"], "tensors") == pytest.approx(
        {
            ("model", "reference", "parameters"): parameters,
            ("model", "reference", "gradients"): parameters,
            ("optimizer.state[*]", "reference", "optimizer"): 2 * parameters,
            ("losses[*].grad_fn", "graph", "activations"): 6,
            ("rows[*]", "view", "tensors"): 10,
            ("mapped", "reference", "tensors"): 3,
            ("sparse", "reference", "tensors"): 3,
            ("unused", "reference", "tensors"): 64,
            ("orphaned.param_groups[0]['params'][0]", "reference", "parameters"): 4,
            ("native code", "native", "tensors"): 5,
            ("<Linear>.everything[0]", "cycle", "parameters"): 2,
        },
        rel=0.01,
    )
    assert large_rows(heap["holders"], "arrays") == pytest.approx(
        {("table['features']", "reference"): 8, ("table['corner']", "view"): 4, ("wrapped", "view"): 4}, rel=0.01
    )
    by_name = {one["held_by"].partition(".")[0]: one for one in heap["holders"] if one["what"] == "tensors"}
    assert "Delete it too" in by_name["orphaned"]["advice"] and "advice" not in by_name["optimizer"]
    assert by_name["unused"]["absent_bytes"] > 60 * MIB and by_name["mapped"]["mapped_bytes"] == 3 * MIB
    assert [one["file"] for one in heap["mapped_files"]] == [str(tmp_path / "weights")]
    assert list(heap["devices"]) == ["cpu"]
    assert [one["held_by"] for one in heap["holders"] if one["held_as"] == "cycle"] == ["<Linear>.everything[0]"]


def test_each_holder_of_tensors_has_its_name_role_and_size(python, tmp_path):
    check_tensors(python, tmp_path)


def test_the_same_with_an_old_libtorch(old_torch, tmp_path):
    check_tensors(f"{old_torch}/bin/python3", tmp_path)


@pytest.mark.quick
def test_a_process_that_is_stuck_or_stopped_is_read_and_stays_so(any_python):
    with scene("stuck", python=any_python) as process:
        assert result(f"inspect {process.pid}")["heap"]["holders"][0]["held_by"] == "stuck(): kept"
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        assert result(f"inspect {process.pid}")["heap"]["holders"][0]["held_by"] == "stuck(): kept"
        assert os.waitpid(process.pid, os.WCONTINUED | os.WNOHANG) == (0, 0)
        process.send_signal(signal.SIGCONT)
    assert process.returncode == 0


def test_what_malloc_keeps_is_told_from_what_is_held():
    with scene("freed") as process:
        heap = result(f"inspect {process.pid}")["heap"]
    assert heap["allocator_bytes"] == pytest.approx(500 * 100_000, rel=0.05) and heap["live_bytes"] < 8 * MIB


def test_a_job_counts_shared_pages_once_and_shows_like_workers_once():
    with started("sh", "-c", '"$@"; true', "sh", sys.executable, SCENES, "family") as shell:
        first, *pythons = report(f"inspect {shell.pid}")["results"]
        text = run(f"inspect {shell.pid}").stdout
        alone = result(f"inspect {pythons[0]['params']['pid']} --no-children")
    assert (first["status"], [one["status"] for one in pythons]) == ("skip", ["pass"] * 4)
    assert 0 < first["metrics"]["job_bytes"] - (64 + 100 + 8 + 8) * MIB < 40 * MIB
    assert text.count("family(): model  (shared with other processes)") == 3 and "and 1 more like it" in text
    assert alone["metrics"]["processes"] == 1


@pytest.mark.quick
def test_a_watch_names_what_grows_and_its_healthy_twin_passes(tmp_path):
    with scene("leaking") as leaking, scene("healthy") as healthy:
        found = result(f"inspect {leaking.pid} --watch 3")
        assert result(f"inspect {healthy.pid} --watch 3")["status"] == "pass"
        (tmp_path / "known.json").write_text(json.dumps({"schema": 1, "results": [found]}))
        known = result(f"inspect {leaking.pid} --watch 2 --baseline", tmp_path / "known.json")
    (finding,) = found["findings"]
    assert (finding["kind"], finding["held_by"]) == ("leak", "serving(): history[*]")
    row = found["heap"]["holders"][0]
    assert finding["buffer"]["size_bytes"] == pytest.approx(row["change_bytes"], rel=0.25)
    assert 0.9 < row["bytes"] / (20_050 * row["entries"]) < 1.02 and "a second" in finding["message"]
    assert (known["status"], len(known["expected_findings"])) == ("pass", 1)


def test_a_watch_that_is_held_up_does_not_take_its_late_looks_for_the_end_of_a_leak():
    with scene("leaking") as leaking:
        command = [BINARY, "inspect", str(leaking.pid), "--watch", "3"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as watch:
            for seconds, number in (0.3, signal.SIGSTOP), (4, signal.SIGCONT):
                time.sleep(seconds)
                watch.send_signal(number)
    assert watch.returncode == 1


@pytest.mark.parametrize("name, holder", [("joined", "state.log"), ("generated", "classes[*]")])
def test_a_watch_follows_what_is_replaced_at_each_step_or_made_under_new_names(name, holder):
    with scene(name) as process:
        findings = result(f"inspect {process.pid} --watch 3")["findings"]
    assert any(holder in one["held_by"] for one in findings)
    assert len(findings) == (2 if name == "generated" else 1)


def test_a_look_makes_a_forked_process_copy_nothing():
    with scene("forked_objects") as parent:
        rollup = Path(f"/proc/{parent.facts['child']}/smaps_rollup")
        assert len(report(f"inspect {parent.pid}")["results"]) == 2
        assert int(re.search(r"Private_Dirty: +(\d+)", rollup.read_text())[1]) * 1024 < 4 * MIB


def test_a_look_makes_no_page_of_a_library_resident(python):
    with started(python, "-c", "import torch; print(0, flush=True); input()", stderr=subprocess.DEVNULL) as process:
        status = Path(f"/proc/{process.pid}/status")
        before = int(re.search(r"VmRSS:\s+(\d+)", status.read_text())[1])
        assert result(f"inspect {process.pid}")["status"] == "pass"
        assert (int(re.search(r"VmRSS:\s+(\d+)", status.read_text())[1]) - before) * 1024 < 4 * MIB


def test_a_process_that_ends_too_soon_for_a_watch_is_no_pass():
    with scene("objects") as process:
        command = [BINARY, "inspect", str(process.pid), "--watch", "8", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
            wait_until(lambda: os.getpriority(os.PRIO_PROCESS, watch.pid) > 0)
            process.stdin.close()
            watch.communicate()
    assert watch.returncode == 3


def test_a_baseline_shows_what_has_changed_in_every_format(tmp_path):
    saved = tmp_path / "monday.json"
    with scene("stuck") as process:
        assert run(f"inspect {process.pid} --format jsonl --output", saved).returncode == 0
    with scene("objects") as process:
        rows = result(f"inspect {process.pid} --baseline", saved)["heap"]["holders"]
        shown = {
            name: run(f"inspect {process.pid} --format {name} --baseline", saved).stdout
            for name in ("text", "html", "junit", "prometheus")
        }
        saved.write_text(run("align --json").stdout)
        assert "has no look at a process" in usage_error(f"inspect {process.pid} --baseline", saved)
    changes = {one["held_by"]: one["change_bytes"] / MIB for one in rows}
    assert (changes["stuck(): kept"], changes["server.index"]) == pytest.approx((-8, 9), rel=0.01)
    assert "-8.00 MiB      gone  objects  stuck(): kept" in shown["text"] and "&lt;Box&gt;.itself" in shown["html"]
    assert "<testcase" in shown["junit"] and 'memprobe_held_bytes{device="cpu",what="objects",' in shown["prometheus"]


@pytest.fixture
def dumped(tmp_path):
    """A core file of a copy of Python, and the facts of its scene."""
    python = shutil.copy(os.path.realpath(sys.executable), tmp_path / "python3")
    options = {"cwd": tmp_path, "env": {"PYTHONHOME": sys.base_prefix}}
    with scene("objects", python=python, **options) as process:
        subprocess.run(["gcore", "-o", tmp_path / "core", str(process.pid)], capture_output=True, check=True)
    return tmp_path / f"core.{process.pid}", process.facts


def test_a_core_file_is_read_like_its_process_and_one_with_gaps_is_no_pass(dumped, tmp_path):
    core, facts = dumped
    one = result("inspect", core)
    rows = {row: size for row, size in large_rows(one["heap"]["holders"]).items() if size > 1.9}
    assert (rows, one["params"]["pid"]) == (expected_objects(facts), int(core.suffix[1:]))
    assert "does not change" in usage_error("inspect --watch 1", core)
    (tmp_path / "python3").write_bytes(b"another program" * 1000)
    assert f"missing or have changed: {tmp_path}/python3" in json.dumps(result("inspect", core))
    os.truncate(core, core.stat().st_size // 2)
    finished = run("inspect", core)
    assert finished.returncode == 3 and "cut off" in finished.stdout + finished.stderr


def test_what_cannot_be_read_gets_its_remedy(tmp_path):
    def said(line, *more, **options):
        finished = run(line, *more, **options)
        assert finished.returncode == 3
        return " ".join((finished.stdout + finished.stderr).split())

    with started("sh", "-c", "echo 0; read -r line") as shell:
        assert "has no Python" in said(f"inspect {shell.pid}")
        assert f"memprobe inspect {shell.pid}" in said(f"report {shell.pid}")
    assert f"there is no process {shell.pid}" in said(f"inspect {shell.pid}")
    assert "is not a core file" in said("inspect", SCENES)
    assert "No such file" in said("inspect", tmp_path / "core")
    (tmp_path / "newer.c").write_text(
        "#include <stdio.h>\nchar _PyRuntime[8192]; const unsigned long Py_Version = 0x036300f0;\n"
        'int main(void) { puts("0"); fflush(stdout); return getchar() != EOF; }'
    )
    for hashes in "gnu", "sysv":
        link = "-rdynamic", f"-Wl,--hash-style={hashes}"
        subprocess.run(["cc", *link, tmp_path / "newer.c", "-o", tmp_path / "newer"], check=True)
        with started(tmp_path / "newer") as newer:
            assert "does not know the layout of Python 3.99. It reads CPython 3.8 to" in said(f"inspect {newer.pid}")
    for line in "inspect", "inspect 1 2", "inspect 1 --device cuda", "inspect 1 --tolerance 1M", "inspect 1 --watch 0":
        assert usage_error(line)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_users_process_is_not_read():
    with scene("stuck") as process, open(BINARY, "rb") as binary:
        command = [f"/proc/self/fd/{binary.fileno()}", "inspect", str(process.pid)]
        finished = subprocess.run(command, user="nobody", pass_fds=[binary.fileno()], capture_output=True, text=True)
    assert finished.returncode == 3 and "belongs to user 0" in " ".join(finished.stdout.split())
    assert "kept" not in finished.stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a container")
def test_a_process_in_a_container_whose_python_has_been_deleted_is_read(tmp_path):
    inside = 'mount -t tmpfs none "$1" && cp "$2" "$1/python3" && exec "$1/python3" "$3" stuck'
    command = "unshare", "--mount", "--pid", "--fork", "sh", "-c", inside, "sh", tmp_path, sys.executable, SCENES
    with started(*command, env={**os.environ, "PYTHONHOME": sys.base_prefix}) as container:
        os.unlink(f"/proc/{container.pid}/root{tmp_path}/python3")
        _, python = report(f"inspect {container.pid}")["results"]
    assert python["heap"]["holders"][0]["held_by"] == "stuck(): kept"


def test_a_busy_job_is_never_said_to_have_garbage_or_native_holders(python):
    with scene("busy", python=python) as process:
        for _ in range(int(os.environ.get("MEMPROBE_TEST_LOOKS", "3"))):
            rows = large_rows(result(f"inspect {process.pid} --no-children")["heap"]["holders"], "tensors")
            assert rows["busy(): net", "reference", "parameters"] == pytest.approx(2, rel=0.01)
            # A backward pass does hold a few MiB in C++ alone.
            assert [row for row, size in rows.items() if row[1] == "cycle" or (row[1] == "native" and size >= 4)] == []


NOTEBOOK = [
    "import gc, torch, torch_memprobe",
    "model = torch.nn.Linear(2048, 2048)\nadam = torch.optim.Adam(model.parameters())",
    "torch.ones(2**21)",
    "def fails():\n    batch = torch.ones(3 * 2**20)\n    raise ValueError\nfails()",
    "del model",
]


def test_a_notebook_asks_from_inside_and_each_advice_frees_its_row(python, tmp_path, monkeypatch):
    packages = subprocess.check_output([python, "-c", "import torch; print(torch.__path__[0])"], text=True)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "python"), os.path.dirname(packages.strip())]))
    monkeypatch.setenv("PATH", os.pathsep.join([str(BINARY.parent), os.environ["PATH"]]))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel(cwd=tmp_path)

    def shown_after(*cells):
        messages = []
        for cell in (*cells, "heap = torch_memprobe.inspect(); print(__import__('json').dumps(heap)); heap"):
            messages.clear()
            client.execute_interactive(cell, output_hook=messages.append, timeout=120)
        heap = json.loads("".join(one["content"]["text"] for one in messages if one["msg_type"] == "stream"))
        (data,) = [one["content"]["data"] for one in messages if one["msg_type"] == "execute_result"]
        return large_rows(heap["holders"], "tensors"), data

    try:
        before, data = shown_after(*NOTEBOOK)
        hidden = re.search(r"get_ipython.*", data["text/plain"])[0]
        after, _ = shown_after("%reset -f out", hidden, "1/0", "del adam; gc.collect();")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert before == pytest.approx(
        {
            ("adam.param_groups[0]['params'][0]", "reference", "parameters"): 16,
            ("sys.last_traceback.tb_next.tb_next.tb_frame.f_locals['batch']", "traceback", "tensors"): 12,
            ("Out[*]", "reference", "tensors"): 8,
        },
        rel=0.01,
    )
    assert "<td" in data["text/html"] and "%reset -f out" in data["text/html"] and "Delete it too" in data["text/plain"]
    assert after == {}


def test_a_peak_says_what_was_still_held_at_the_end(python):
    cached = "import functools, torch\n@functools.cache\ndef f(i): return torch.ones(2**22)\nkept = torch.ones(2**20)\n"
    with_cache = run("run --peak --", python, "-c", cached + "[f(i) for i in range(8)]").stderr
    assert "128 MiB tensors the lru_cache of f (8 entries)" in " ".join(with_cache.split()).partition("script ended")[2]
    peak = result("run --peak --", python, "-c", cached + "torch.optim.kept = f.__wrapped__(0).repeat(4)")["peak"]
    assert large_rows(peak["held_at_end"], "tensors") == {
        ("torch.optim.kept", "reference", "tensors"): 64,
        ("kept", "reference", "tensors"): 4,
    }
