"""What the machine does to a worker is never the operator's fault, and never a pass without having looked."""

import contextlib
import os
import resource
import signal
import subprocess
import time

import pytest
from support import BINARY, BUILD, ROOT, checked, limited, outcome, outcomes, report, result, run, wait_until

pytestmark = pytest.mark.usefixtures("python")


@contextlib.contextmanager
def working(faulty, tmp_path, how, **options):
    """Gives memprobe's process, and the id of the one that is in the call."""
    marker = tmp_path / "pids"
    command = [BINARY, "op", "faulty::run", "f32:4", *how.split(), *faulty, "--json"]
    env = {**os.environ, "FAULTY_MARKER": str(marker)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, **options) as process:
        pids = []
        wait_until(lambda: marker.exists() and (pids.extend(marker.read_text().split()) or pids))
        yield process, int(pids[0])


def result_of(process):
    (only,) = checked(process.communicate()[0], process.returncode)["results"]
    return only


def test_a_blocked_signal_is_not_inherited(faulty):
    blocked = {"preexec_fn": lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())}
    assert outcome(result("op aten::relu f32:4", **blocked)) == "pass"
    assert outcome(result("op faulty::run f32:4 read_past", *faulty, **blocked)) == "out-of-bounds-read"


@pytest.mark.parametrize("supervisor_too", [False, True])
def test_a_suspended_call_is_no_hang(faulty, tmp_path, supervisor_too):
    with working(faulty, tmp_path, "work --timeout 1") as (process, pid):
        suspended = [pid, process.pid] if supervisor_too else [pid]
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for each in suspended:
                os.kill(each, number)
            time.sleep(2 if number == signal.SIGSTOP else 0)
        assert outcome(result_of(process)) == "pass"


def test_a_call_that_stays_suspended_ends_as_an_error(faulty, tmp_path):
    with working(faulty, tmp_path, "work --timeout 0.3") as (process, pid):
        os.kill(pid, signal.SIGSTOP)
        one = result_of(process)
    assert (one["status"], one["obstacle"]) == ("error", "busy-machine")


def test_a_starved_call_is_no_hang_and_a_starved_endless_loop_still_is(faulty, tmp_path):
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})}
    with working(faulty, tmp_path, "work --timeout 0.5", **one_core) as (process, _):
        hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"], **one_core) for _ in range(5)]
        try:
            assert outcome(result_of(process)) == "pass"
            assert (
                outcome(result("op faulty::run f32:4 spin --timeout 0.2 --sanitizer none", *faulty, **one_core))
                == "hang"
            )
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGSEGV, signal.SIGXCPU])
def test_a_signal_from_outside_is_no_crash(faulty, tmp_path, number):
    with working(faulty, tmp_path, "hang --timeout 600") as (process, pid):
        os.kill(pid, number)
        one = result_of(process)
    assert (one["status"], one["obstacle"]) == ("error", "busy-machine")


@pytest.mark.parametrize("allowed", [0, 3, 5])
def test_a_refused_thread_is_an_error_that_names_the_limit(allowed):
    env = {"LD_PRELOAD": str(BUILD / "tests/libfew_threads.so"), "THREADS_ALLOWED": str(allowed)}
    one = result("op aten::exp f32:1000000 --threads 8 --timeout 5", env=env, timeout=120)
    assert (one["status"], one["obstacle"]) == ("error", "busy-machine")
    assert "ulimit -u" in one["reason"]


def test_memprobes_own_threads_are_optional():
    env = {"LD_PRELOAD": str(BUILD / "tests/libfew_threads.so"), "THREADS_ALLOWED": "0"}
    assert outcome(result("op aten::sum f32:20000000", env=env)) == "pass"


def test_a_small_stack_is_named(faulty):
    assert outcome(result("op faulty::run f32:4 deep_stack", *faulty)) == "pass"
    one = result("op faulty::run f32:4 deep_stack", *faulty, **limited(resource.RLIMIT_STACK, 512 << 10))
    assert "ulimit -s" in one["reason"]


def test_a_sweep_that_runs_out_of_descriptors_skips_nothing():
    assert outcome(result("topk --k 1")) == "pass"
    statuses = []
    for descriptors in range(8, 28, 2):
        parsed = report("topk --shape 8x64 --k 4 --sweep 40 --jobs 2", **limited(resource.RLIMIT_NOFILE, descriptors))
        assert outcomes(parsed) <= {"pass", "error"}
        assert parsed["status"] == "error" or parsed["counts"]["pass"] == 40
        statuses.append(parsed["status"])
    assert (statuses[0], statuses[-1]) == ("error", "pass")


def health_check(folder, memprobe, env):
    scripts = {
        "scontrol": f'echo "$@" >{folder}/drained',
        "logger": f'echo "$@" >{folder}/logged',
        "memprobe": memprobe,
    }
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return run("", binary=ROOT / "deploy/slurm/health-check", env={**env, "PATH": f"{folder}:{os.environ['PATH']}"})


@pytest.mark.parametrize(
    ("line", "env", "drained"),
    [
        ("pin --size 4k", {}, False),
        ("op aten::exp f32:1000000 --threads 4", {"THREADS_ALLOWED": "0"}, False),
        ("align --malloc jemalloc", {}, True),
        ("topk --torch /nonexistent", {}, True),
    ],
)
def test_the_health_check_drains_a_faulty_node_and_not_a_busy_one(tmp_path, line, env, drained):
    health_check(tmp_path, f"LD_PRELOAD={BUILD}/tests/libfew_threads.so exec {BINARY} {line}", env)
    assert (tmp_path / "drained").exists() == drained


def test_the_health_check_drains_a_node_whose_driver_hangs_before_slurm_ends_it(tmp_path):
    env = {"LD_LIBRARY_PATH": str(BUILD / "tests/driver"), "DRIVER_DOUBLE": "hangs", "MEMPROBE_SECONDS": "1"}
    if not (BUILD / "tests/driver/libcuda.so.1").exists():
        pytest.skip("the driver double needs cuda.h")
    health_check(tmp_path, f'exec {BINARY} "$@" --only align', env)
    assert "no answer in 1 s" in (tmp_path / "drained").read_text()


def test_the_health_check_drains_no_node_for_compiling(tmp_path):
    finished = health_check(
        tmp_path, "echo memprobe: building the adapter >&2; exec sleep 600", {"MEMPROBE_SECONDS": "1"}
    )
    assert ("memprobe prepare" in finished.stderr, (tmp_path / "drained").exists()) == (True, False)


@pytest.mark.parametrize("options", ["", "--require torch"])
def test_the_health_check_notices_that_it_sees_no_torch(tmp_path, bare_node, options):
    variables = " ".join(f"{name}={value}" for name, value in bare_node["env"].items())
    finished = health_check(tmp_path, f'{variables} exec {bare_node["binary"]} "$@"', {"MEMPROBE_OPTIONS": options})
    assert (tmp_path / "drained").exists() == bool(options)
    assert options or "no PyTorch was found" in (tmp_path / "logged").read_text()
    assert finished.returncode == bool(options)
