"""Counting gets in no program's way, and the end of one of memprobe's processes costs no more than it must."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from guests import build_guests
from support import (
    BINARY,
    ROOT,
    checked,
    from_environment,
    is_running,
    outcome,
    result,
    run,
    supervisor_of,
    wait_until,
)

UNHARMED = ROOT / "tests/fixtures/programs/unharmed.py"


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    return build_guests(tmp_path_factory.mktemp("guests"), ["memory"])


@pytest.fixture
def scene(guests):
    libraries = guests / "libc10.so.1.13", guests / "libplugin.so"
    return lambda name, python=sys.executable: [python, UNHARMED, name, *libraries]


@pytest.fixture
def start():
    """Starts a command with pipes for all its streams."""
    started = []

    def start_command(*command, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        started.append(subprocess.Popen(command, text=True, bufsize=1, **pipes, **options))
        return started[-1]

    yield start_command
    for one in started:
        one.kill()
        one.communicate()


def holders_of(one):
    return {entry.get("held_by") for entry in one["findings"] + one.get("peak", {}).get("sites", [])}


@pytest.mark.quick
@pytest.mark.parametrize("python", os.environ.get("MEMPROBE_TEST_PYTHONS", sys.executable).split(":"))
@pytest.mark.parametrize("name", ["forks", "threads", "environment"])
def test_a_program_that_checks_its_own_health_passes_and_has_its_holders(scene, name, python):
    one = result("run --peak --", *scene(name, python))
    assert (outcome(one), any(str(path).startswith("kept[") for path in holders_of(one))) == ("pass", True)


@pytest.mark.parametrize("mode", ["--peak", "--leaks --peak"])
def test_workers_are_forked_safely_on_python_3_12(mode):
    python = from_environment("MEMPROBE_TEST_PYTHON_3_12", "a Python 3.12 with torch")
    one = result(f"run {mode} --", python, UNHARMED, "forks_with_torch")
    assert (one["metrics"]["exit_code"], "kept[*]" in holders_of(one)) == (0, True)


def test_a_worker_that_barely_overtakes_its_twin_and_is_killed_has_its_sites(scene):
    assert "kept[0]" in holders_of(result("run --peak --", *scene("twins")))


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["", "--leaks", "--peak"])
def test_no_hook_is_a_cancellation_point(guests, mode):
    assert result(f"run --timeout 60 {mode} --", guests / "memory", "cancelled")["metrics"]["exit_code"] == 0


def test_a_supervisor_that_gets_no_time_never_gives_a_pass(start, scene, tmp_path):
    job = start(BINARY, "run", "--leaks", "--json", "--output", tmp_path / "report", "--", *scene("leaks_when_told"))
    program, supervisor = int(job.stdout.readline()), supervisor_of(job.pid)
    os.kill(supervisor, signal.SIGSTOP)
    print(file=job.stdin)
    assert job.stdout.readline() == "done\n"
    wait_until(lambda: not is_running(program))
    os.kill(supervisor, signal.SIGCONT)
    exit_code = job.wait()
    assert outcome(checked((tmp_path / "report").read_text(), exit_code)["results"][0]) in ("leak", "error")


@pytest.mark.parametrize("mode", ["--side=end", "--leaks", "--peak"])
def test_a_job_outlives_its_supervisor_and_memprobe_exits_with_3(start, scene, mode):
    job = start(BINARY, "run", mode, "--", *scene("leaks_when_told"))
    job.stdout.readline()
    os.kill(supervisor_of(job.pid), signal.SIGSEGV)
    assert "there will be no report. The program goes on" in job.stderr.readline()
    assert (job.communicate("\n")[0], job.returncode) == ("done\n", 3)


def test_killing_the_process_that_was_started_ends_the_job_and_its_supervisor(start, scene):
    job = start(BINARY, "run", "--leaks", "--", *scene("waits"))
    family = int(job.stdout.readline()), supervisor_of(job.pid)
    job.kill()
    wait_until(lambda: not any(map(is_running, family)))


@pytest.mark.parametrize("is_jupyter", [True, False])
def test_a_kernel_ends_with_jupyter_and_a_job_under_nohup_outlives_its_shell(start, scene, is_jupyter):
    launch = "JPY_PARENT_PID=$$" if is_jupyter else "nohup"
    shell = start("sh", "-c", f'{launch} "$@" <&1 & wait', "sh", BINARY, "run", "--leaks", "--", *scene("waits"))
    program = int(shell.stdout.readline())
    shell.send_signal(signal.SIGHUP)
    shell.wait()
    if not is_jupyter:
        assert json.loads(run(f"report --json {program}").stdout)["partial"]
        with pytest.raises(subprocess.TimeoutExpired):
            shell.communicate(timeout=2)
        os.kill(program, signal.SIGKILL)
    wait_until(lambda: not is_running(program))


def test_report_gives_the_holders_of_now_though_the_job_is_idle(start, scene):
    job = start(BINARY, "run", "--leaks", "--", *scene("moves_its_leak"))
    for holder in "kept[*]", "moved[*]":
        job.stdout.readline()
        assert holders_of(json.loads(run(f"report --json {job.pid}").stdout)["results"][0]) == {holder}
        print(file=job.stdin)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_where_it_may_not_read_the_verdict_stands_and_a_note_says_how_to_allow_it(scene):
    command = scene("leaks_as_another_user")
    assert holders_of(result("run --leaks --", *command)) == {"kept[*]"}
    as_in_a_container = ["setpriv", "--bounding-set=-sys_ptrace", BINARY, "run", "--leaks", "--json", "--", *command]
    finished = subprocess.run(as_in_a_container, capture_output=True, text=True)
    (one,) = checked(finished.stdout, finished.returncode)["results"]
    assert (outcome(one), holders_of(one), "--cap-add SYS_PTRACE" in "".join(one["notes"])) == ("leak", {None}, True)


@pytest.mark.parametrize("name", ["text", "json", "jsonl", "junit", "html", "prometheus"])
def test_no_format_shows_a_key_or_a_secret(scene, tmp_path, name):
    command = "env", "HF_TOKEN=hf_12345", "DB=mysql://ada:hunter2@db", *scene("leaks_under_a_secret")
    finished = run(f"run --leaks --format {name} --output {tmp_path}/report --", *command)
    said = finished.stderr + (tmp_path / "report").read_text()
    assert (finished.returncode, [word for word in ("my_token", "hf_12345", "hunter2") if word in said]) == (1, [])
    assert name == "prometheus" or ("HF_TOKEN=REDACTED" in said and "sessions[*][*]" in said)


def test_a_global_whose_name_came_from_the_input_is_not_shown(scene):
    assert holders_of(result("run --peak --", *scene("names_a_global"), env={"CUSTOMER": "ada"})) >= {"globals()[*]"}


def test_a_project_in_a_folder_named_torch_is_the_users_code(scene, tmp_path):
    (tmp_path / "torch/nn").mkdir(parents=True)
    python, script, *arguments = scene("leaks")
    copy = shutil.copy(script, tmp_path / "torch/nn")
    usual, moved = (result("run --leaks --", python, path, *arguments)["findings"] for path in (script, copy))
    assert [(one["held_by"], one["python_stack"][0]["source"]) for one in moved] == [
        ("kept[*]", usual[0]["python_stack"][0]["source"])
    ]


def test_a_baseline_that_shows_a_key_and_a_secret_still_matches(scene, tmp_path):
    """It has two peaks, so the id must tell them apart, and its finding is at another line."""
    command = "env", "HF_TOKEN=hf_12345", "A=" + "long" * 50, *scene("leaks_under_a_secret")
    saved = json.loads(run("--json run --leaks --peak --", *command).stdout.replace("REDACTED", "hf_12345"))
    (one,) = saved["results"]
    one["id"] = one["id"][:-16] + "0" * 16
    one["findings"][0].update(held_by="sessions['my]token'][*]", stack=[])
    one["findings"][0]["python_stack"][0].update(function="earlier", source="earlier()")
    saved["results"].append({**one, "id": "run/cpu/peak,other", "params": {"command": ["other"]}, "findings": []})
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    again = result(f"run --leaks --peak --baseline {tmp_path}/saved.json --", *command)
    assert (again["status"], len(again["expected_findings"])) == ("pass", 1)
