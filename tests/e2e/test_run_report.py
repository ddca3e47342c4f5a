"""`memprobe report` and `run --every`, on a job that goes on."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from guests import build_guests
from support import BINARY, ROOT, VALIDATOR, checked, outcome, report, result, run, usage_error

pytestmark = pytest.mark.quick
MIB = 2**20


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    return build_guests(tmp_path_factory.mktemp("guests"), [])


@contextlib.contextmanager
def serving(guests, *options):
    command = [BINARY, "run", *options, "--", sys.executable, ROOT / "tests/fixtures/programs/server.py", guests]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        yield job


def serve(job, *orders):
    """Returns the pid of a worker."""
    for order in orders:
        job.stdin.write(f"{order}\n".encode())
        job.stdin.flush()
        answer = job.stdout.readline()
    return int(answer)


def test_two_reports_name_the_dict_that_leaks_and_the_job_goes_on(guests):
    with serving(guests, "--leaks") as job:
        first = report(f"report {serve(job, 'keep', 'keep')}")
        serve(job, "keep", "keep")
        second = report(f"report {job.pid}")
        assert "held by sessions[*]" in run(f"report {job.pid}").stdout
        serve(job, "keep")
    for said, mebibytes in (first, 31), (second, 62):
        (finding,) = said["results"][0]["findings"]
        assert (said["partial"], finding["held_by"], finding["count"]) == (True, "sessions[*]", 2)
        assert mebibytes * MIB < said["results"][0]["metrics"]["live_bytes"] < (mebibytes + 12) * MIB
    assert job.returncode == 1


def test_a_healthy_server_passes_and_idle_time_does_not_hide_a_leak(guests):
    with serving(guests, "--leaks") as healthy, serving(guests, "--leaks") as leaking:
        serve(healthy, "drop", "drop")
        serve(leaking, *["keep"] * 6)
        time.sleep(12)
        assert [outcome(result(f"report {job.pid}")) for job in (healthy, leaking)] == ["pass", "leak"]
        listed = usage_error("report")
        assert all(f" {job.pid} " in listed for job in (healthy, leaking))


def test_inside_a_job_no_pid_is_needed_and_nothing_watched_is_no_pass():
    finished = run("run --leaks -- sh -c", f'"{BINARY}" report --json; echo $? >&2')
    one = checked(finished.stdout, int(finished.stderr.split()[0]))["results"][0]
    assert (one["obstacle"], one["reason"].endswith("LibTorch yet")) == ("not-watched", True)


def test_a_process_that_is_not_under_memprobe_is_told_how_to_start():
    finished = run("report 1")
    assert (finished.returncode, "memprobe run --leaks -- COMMAND" in finished.stderr) == (3, True)


def test_another_user_may_not_ask(guests):
    if os.geteuid() != 0:
        pytest.skip("needs root, to be another user")
    with serving(guests) as job, open(BINARY) as binary:
        assert outcome(result(f"report {serve(job, 'drop')}")) == "pass"
        as_nobody = {"user": 65534, "pass_fds": [binary.fileno()]}
        finished = run(f"report {job.pid}", binary=f"/proc/self/fd/{binary.fileno()}", **as_nobody)
        assert (finished.returncode, finished.stdout, "only that user and root" in finished.stderr) == (3, "", True)


@pytest.mark.parametrize("form", ["json", "prometheus"])
def test_every_rewrites_the_output_with_the_verdict_so_far(guests, tmp_path, form):
    output = tmp_path / "now"
    with serving(guests, "--leaks", "--every", "0.1", "--format", form, "--output", output) as job:
        serve(job, "drop", "drop")
        for _ in range(300):
            time.sleep(0.1)
            text = output.read_text() if output.exists() else ""
            if 'memprobe_success{report="now"} 1' in text or '"status": "pass"' in text:
                break
    if form == "json":
        VALIDATOR.validate(json.loads(text))
        assert (json.loads(text)["status"], json.loads(text)["partial"]) == ("pass", True)
        assert "partial" not in json.loads(output.read_text())
        return
    gauges = {line.split("{")[0].split()[0] for line in text.splitlines()}
    names = "running live_bytes resident_bytes job_bytes limit_bytes peak_live_bytes leaked_bytes_per_second"
    assert {f"memprobe_{name}" for name in names.split()} <= gauges
    if not shutil.which("promtool"):
        pytest.skip("needs promtool")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


@pytest.mark.parametrize("words", ["run --every 5 -- true", "run --every 5 --output /dev/stdout -- true"])
def test_every_needs_a_file(words):
    assert "needs --output with a regular file" in usage_error(words)
