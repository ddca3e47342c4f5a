"""`memprobe run` leaves a program its streams, signals and environment, and gives the right verdict on how it ended."""

import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import junitparser
import pytest
from support import BINARY, ROOT, again, checked, outcome, report, result, run, usage_error, wait_until


@pytest.fixture
def watched(tensor_program):
    """A shell line in which one process is watched, and clean."""
    return lambda rest: ("sh", "-c", f"{tensor_program} 4 >/dev/null; {rest}")


def test_a_cpp_program_is_watched_and_its_again_line_runs(tensor_program):
    clean, faulty = (result("run --side end --", tensor_program, index) for index in "45")
    assert (clean["status"], clean["probe"], clean["torch"][:2]) == ("pass", "run", "2.")
    assert {name: clean["metrics"][name] for name in ("exit_code", "processes", "guarded_tensors")} == {
        "exit_code": 0,
        "processes": 1,
        "guarded_tensors": 1,
    }
    assert (outcome(faulty), faulty["findings"][0]["stack"][0]["function"]) == ("out-of-bounds-read", "main")
    assert (outcome(again(faulty)), again(faulty)["id"]) == ("out-of-bounds-read", faulty["id"])


def test_the_program_keeps_its_streams_and_its_options(watched):
    command = *watched('cat; echo "$1" >&2'), "name", "--json"
    finished = run("run", *command, input="typed\n")
    assert (finished.returncode, finished.stdout) == (0, "typed\n")
    assert finished.stderr.startswith("--json\npass  run  cpu")
    finished = run("run --json --", *command, input="typed\n")
    assert (checked(finished.stdout, 0)["status"], finished.stderr) == ("pass", "typed\n--json\n")


def test_with_an_output_file_stdout_stays_the_programs(tensor_program, tmp_path):
    finished = run("run --format junit --output", tmp_path / "out.xml", "--", tensor_program, "5")
    ((case,),) = junitparser.JUnitXml.fromfile(str(tmp_path / "out.xml"))
    assert (finished.returncode, finished.stdout, case.result[0].type) == (1, "0\n", "out-of-bounds-read")


def test_a_program_that_failed_is_no_green_skip_in_junit(watched):
    ((case,),) = junitparser.JUnitXml.fromstring(run("run --format junit --", *watched("exit 1")).stdout.encode())
    assert (type(case.result[0]), case.result[0].message[:9]) == (junitparser.Error, "rejected:")


@pytest.mark.parametrize(
    "name, text",
    [
        ("jsonl", '"status":"fail"'),
        ("prometheus", 'memprobe_findings{probe="run",device="cpu",kind="out-of-bounds-read",report='),
    ],
)
def test_the_other_formats(tensor_program, name, text):
    assert text in run(f"run --format {name} --", tensor_program, "5").stdout


def test_the_program_keeps_its_environment_descriptors_and_signal_dispositions():
    command = ["sh", "-c", "env; ls /proc/self/fd; exec grep -E 'SigBlk|SigIgn' /proc/self/status"]
    start = {"capture_output": True, "text": True, "preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    alone, under = (
        set(subprocess.run([*prefix, *command], **start).stdout.splitlines()) for prefix in ([], [BINARY, "run"])
    )
    assert {line.partition("=")[0] for line in alone ^ under} == {"LD_PRELOAD", "MEMPROBE_RUN"}


def test_python_keeps_its_own_sitecustomize_and_search_path(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    command = python, "-c", "import faulthandler, sys; print(sys.path, sys.meta_path[0], faulthandler.is_enabled())"
    env = {"PYTHONPATH": str(tmp_path)}
    alone = subprocess.check_output(command, env={**os.environ, **env}, text=True)
    assert alone.startswith("customized")
    assert run("run --", *command, env=env).stdout.split(" at 0x")[0] == alone.split(" at 0x")[0]


@pytest.mark.parametrize(
    "rest, status, obstacle, exit_code",
    [
        ("exit 7", "rejected", None, 7),
        ("kill -KILL $$", "error", "interrupted", 137),
        ("kill -TERM $$", "error", "interrupted", 143),
        ("kill -SEGV $$", "fail", None, 139),
    ],
)
def test_how_the_program_ends(watched, rest, status, obstacle, exit_code):
    one = result("run --", *watched(rest))
    assert (one["status"], one.get("obstacle"), one["metrics"]["exit_code"]) == (status, obstacle, exit_code)


def test_a_program_that_was_not_watched_never_passes(python, tensor_program):
    assert result("run -- true")["obstacle"] == result("run --", python, "-c", "pass")["obstacle"] == "not-watched"
    assert "No such file" in result("run -- /no/such/program")["reason"]
    assert result("run --unset --", tensor_program, "4")["obstacle"] == "detector-failed"


def test_a_fault_that_cannot_be_reported_is_no_pass(python):
    code = "import ctypes, resource, torch; x = torch.ones(1); resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))\n"
    code += "ctypes.string_at(x.data_ptr(), 5)"
    assert "could not be reported" in result("run --", python, "-c", code)["reason"]


def test_a_process_that_outlives_the_command_is_waited_for(tensor_program):
    assert outcome(result("run -- sh -c", f"(sleep 0.2; {tensor_program} 5) &")) == "out-of-bounds-read"


def test_a_timeout_is_a_hang_that_ends_every_process(tmp_path):
    one = result("run --timeout 0.5 -- sh -c", "setsid sleep 1000 & echo $! >pid; wait", cwd=tmp_path)
    assert outcome(one) == "hang"
    assert not Path(f"/proc/{(tmp_path / 'pid').read_text().strip()}").exists()


COUNTS_SIGNALS = """
import ctypes, signal, sys, time, torch
received = []
signal.signal(int(sys.argv[1]), lambda *_: received.append(1))
values = torch.ones(1)
ctypes.string_at(values.data_ptr(), 5)
open("ready", "w").close()
while not received:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(received))
"""


@pytest.mark.parametrize("number, send", [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)])
def test_a_signal_reaches_the_program_once_and_the_report_follows(python, tmp_path, number, send):
    command = [BINARY, "run", "--json", "--", python, "-c", COUNTS_SIGNALS, str(number.value)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path, start_new_session=True) as process:
        wait_until((tmp_path / "ready").exists)
        send(process.pid, number)
        (one,) = checked(process.communicate()[0], process.returncode)["results"]
    assert (outcome(one), one["metrics"]["exit_code"]) == ("out-of-bounds-read", 11)


def test_the_program_has_the_terminal_and_ctrl_c_ends_it(watched, tmp_path):
    command = watched(f"test -t 0 -a -t 1 && read -r line </dev/tty && touch {tmp_path}/$line; exec sleep 1000")
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(BINARY, [BINARY, "run", "--json", "--output", tmp_path / "report", "--", *command])
    os.write(terminal, b"typed\n")
    wait_until((tmp_path / "typed").exists)
    os.write(terminal, b"\x03")
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    (one,) = checked((tmp_path / "report").read_text(), exit_code)["results"]
    assert (one["obstacle"], one["metrics"]["exit_code"]) == ("interrupted", 130)


def test_ranks_are_told_apart_and_compared(tensor_program, tmp_path):
    for rank in "012":
        command = "sh", "-c", f"{tensor_program} $((4 + RANK / 2))"
        run(
            "run --json --output",
            tmp_path / "{host}-{rank}.json",
            "--",
            *command,
            env={"RANK": rank, "SLURMD_NODENAME": "n1"},
        )
    assert json.loads((tmp_path / "n1-2.json").read_text())["results"][0]["findings"][0]["rank"] == "2"
    finished = run("compare --json --hosts 3", tmp_path)
    groups = [group["hosts"] for group in json.loads(finished.stdout)["groups"]]
    assert (finished.returncode, groups) == (1, [["n1 rank 0", "n1 rank 1"], ["n1 rank 2"]])
    assert "rank" not in report("align --size 2", env={"RANK": "1"})["platform"]


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("run", "needs a command"),
        ("run --guard some -- true", "tensors, extensions, all"),
        ("run --torch /opt -- true", "--torch is not for run"),
        ("run --sanitizer valgrind -- true", "takes no other"),
        ("run --sweep 5 -- true", "--sweep is not for run"),
    ],
)
def test_bad_usage(line, complaint):
    assert complaint in usage_error(line)


def test_a_plan_cannot_start_a_program():
    assert "a plan holds only" in usage_error("check -", input="run -- true\n")


def test_the_example_gives_the_finding_that_the_help_and_the_docs_show(python):
    said = run("run --", python, "train.py", cwd=ROOT / "docs").stderr
    for text in run("--help").stdout, (ROOT / "README.md").read_text(), (ROOT / "docs/run.md").read_text():
        lines = [line.strip().replace("docs/", "") for line in text.splitlines()]
        shown = [line for line in lines if line.startswith("use-after-free: ") or "at train.py:" in line]
        assert len(shown) >= 3 and all(line in said for line in shown), said


@pytest.mark.parametrize(
    "mode, kind, code",
    [
        ("", "out-of-bounds-read", "x = torch.ones(4); ctypes.string_at(x.data_ptr(), 16 + planted)"),
        ("--unset", "uninitialized", "(torch.empty if planted else torch.ones)(4).tolist()"),
        ("--leaks", "leak", "kept = [torch.ones(2048 * planted + 1) for _ in range(1000)]"),
    ],
)
@pytest.mark.quick
def test_each_mode_finds_its_fault_with_this_release(python, mode, kind, code):
    scripts = (f"import ctypes, torch; planted = {planted}; {code}" for planted in (1, 0))
    assert [outcome(result(f"run {mode} --", python, "-c", script)) for script in scripts] == [kind, "pass"]


def test_under_torchrun_a_finding_names_its_rank(python, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import ctypes, os, torch\nx = torch.ones(4)\nctypes.string_at(x.data_ptr(), 16 + int(os.environ['RANK']))\n"
    )
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    one = result("run --", python, *launch.split(), "--local-addr", "127.0.0.1", script)
    assert [(finding["kind"], finding["rank"]) for finding in one["findings"]] == [("out-of-bounds-read", "1")]
    assert one["metrics"]["processes"] == 3
