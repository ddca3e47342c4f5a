"""The report survives whatever the code under test does, and memprobe leaves nothing behind."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import BINARY, outcome, result, run, wait_until

pytestmark = pytest.mark.usefixtures("python")


@pytest.mark.parametrize(
    ("how", "expected", "said"),
    [
        ("abort", "crash", "giving up"),
        ("exit", "crash", "exit() was called"),
        ("quick_exit", "crash", "status 0"),
        ("stack_overflow", "crash", "SIGSEGV"),
        ("hang --timeout 0.5", "hang", "0.5 s"),
        ("flood_forever --timeout 0.5", "hang", "0.5 s"),
        ("flood", "pass", ""),
        ("killed", "error", "SIGKILL"),
        ("kill_parent", "error", "SIGKILL"),
        ("huge", "error", "--max-memory"),
        ("map_and_touch --max-memory 100MiB", "error", "--max-memory"),
    ],
)
def test_the_report_is_whole(faulty, how, expected, said):
    one = result(f"op faulty::run f32:4 {how}", *faulty)
    assert outcome(one) == expected
    assert said in (one["findings"][0]["message"] if one["findings"] else one.get("reason", ""))
    if expected in ("crash", "hang") and how != "quick_exit":
        assert any(frame["function"].startswith("faulty::") for frame in one["findings"][0]["stack"])


def test_a_message_with_control_bytes_and_invalid_utf8_stays_text(faulty):
    assert result("op faulty::run f32:4 throw", *faulty)["reason"] == "bad \ufffd\x1b[31m input"
    assert r"bad \xff\x1b[31m input" in run("op faulty::run f32:4 throw", *faulty).stdout


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_no_temporary_file_and_the_old_report(faulty, tmp_path, number):
    marker, folder = tmp_path / "pids", tmp_path / "out"
    folder.mkdir()
    (folder / "report").write_text("old")
    command = [BINARY, "op", "faulty::run", "f32:4", "hang", *faulty, "--timeout", "600", "--output", folder / "report"]
    with subprocess.Popen(command, env={**os.environ, "FAULTY_MARKER": str(marker), "TMPDIR": str(folder)}) as process:
        wait_until(lambda: marker.exists() and marker.read_text())
        process.send_signal(number)
        assert process.wait() == -number
    pids = marker.read_text().split()
    if number == signal.SIGKILL:  # the kernel ends them, a moment later
        wait_until(lambda: not any(map(is_running, pids)))
    assert not any(map(is_running, pids))
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"report": "old"}


def test_the_adapter_is_built_once_by_many_processes_and_a_killed_build_does_no_harm(tmp_path):
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    adapters = tmp_path / "memprobe/adapters"

    def start():
        return subprocess.Popen(
            [BINARY, "topk", "--k", "1"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )

    for number, leftovers in ((signal.SIGTERM, 0), (signal.SIGKILL, 1)):
        with start() as victim:
            wait_until(lambda: list(adapters.glob(".*.building-*")))
            victim.send_signal(number)
        assert len(list(adapters.glob(".*.building-*"))) == leftovers
    processes = [start() for _ in range(4)]
    assert sum(b"building the adapter" in process.communicate()[1] for process in processes) == 1
    assert [process.returncode for process in processes] == [0] * 4
    assert sorted(path.suffix for path in adapters.iterdir()) == [".lock", ".so"]
