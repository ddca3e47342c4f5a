"""The library that `memprobe run` preloads does a program no harm, and hides none of its faults."""

import json
import os
import platform
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from guests import SOURCES, build_guests
from support import BINARY, BUILD, ROOT, checked, limited, outcome, result, run, supervisor_of, wait_until

pytestmark = pytest.mark.quick

OVERREAD = "out-of-bounds-read"
WAYS_TO_START = ["system", "popen", "posix_spawn", "execl", "execlp", "execle", "fexecve", "execveat"]
SCENES = {
    "signals jumps": "crash",
    "signals jumps_on_thread_and_is_killed": "crash",
    "signals jumps_without_its_mask": OVERREAD,
    "signals switches_context": "crash",
    "signals mends_once": "crash",
    "signals returns_for_ever": "crash",
    "signals mends_one_address_often": OVERREAD,
    "signals raises_again": "crash",
    "signals returns_from_abort": "crash",
    "signals jumps_out_of_abort": "crash",
    "signals has_its_mask": OVERREAD,
    "signals blocks_every_signal": OVERREAD,
    "loader lock_is_held": OVERREAD,
    "loader lock_is_held_at_fork": OVERREAD,
    "loader frees_through_a_handle": "use-after-free",
    "loader binds_deep_to_malloc": OVERREAD,
    "loader binds_deep_to_new": OVERREAD,
    "loader reloads": OVERREAD,
    "mappings outlives_its_mapping": "crash",
    "mappings outlives_a_move": "crash",
    "mappings asks_for_the_address": "crash",
    "mappings takes_the_address_by_system_call": "crash",
    "mappings limits_its_own_addresses": OVERREAD,
    "mappings file_is_cut_short": "crash",
    "mappings splits_blocks": OVERREAD,
    "mappings locks_pages": OVERREAD,
    "mappings locks_all_pages": OVERREAD,
    "kernels threads_share_a_fault": OVERREAD,
    **{f"children {way}": OVERREAD for way in WAYS_TO_START},
}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


@pytest.fixture(scope="module")
def guests():
    """Unlike pytest's own folders, another user can read this one."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield build_guests(Path(folder))


@pytest.fixture
def command(guests, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda words: [guests / words.split()[0], *words.split()[1:]]


@pytest.fixture
def play(command):
    return lambda words, options="", **more: result(f"run --timeout 60 {options} --", *command(words), **more)


def kinds(one):
    return [finding["kind"] for finding in one["findings"]]


@pytest.mark.parametrize("scene", SCENES)
def test_a_planted_fault_is_found_and_its_twin_passes_as_it_does_alone(play, command, scene):
    assert subprocess.run(command(scene)).returncode == 0
    clean = play(scene)
    assert (clean["status"], clean["findings"], clean["notes"]) == ("pass", [], [])
    assert kinds(play(f"{scene} planted")) == [SCENES[scene]]


@pytest.mark.parametrize("scene", [one for one in SCENES if one.startswith(("signals", "loader"))])
def test_counting_does_no_harm_either(play, scene):
    one = play(scene, "--leaks")
    assert (one["findings"], one["metrics"]["exit_code"]) == ([], 0)


@pytest.mark.parametrize("malloc", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_deep_binding_is_watched_over_another_malloc(play, malloc):
    scenes = "loader binds_deep_to_malloc", "loader binds_deep_to_malloc planted"
    assert [outcome(play(scene, env={"LD_PRELOAD": malloc})) for scene in scenes] == ["pass", OVERREAD]


def test_a_handler_that_raises_its_signal_again_runs_to_its_end(command):
    assert run("run --", *command("signals raises_again planted")).stdout == "handler ended\n"


def test_a_crash_after_recoveries_still_has_its_own_stack(play):
    (finding,) = play("signals jumps planted")["findings"]
    assert [frame["function"] for frame in finding["stack"][:2]] == ["read_at", "jumps"]
    assert [one["message"] for one in play("signals aborts_after_a_switch planted")["findings"]] == ["SIGABRT"]


def test_a_crash_says_where_its_range_was_unmapped_or_which_file_was_cut_short(command, tmp_path):
    said = run("run --", *command("mappings outlives_its_mapping planted")).stderr
    lines = (SOURCES / "mappings.c").read_text().splitlines()
    line = 1 + next(i for i, text in enumerate(lines) if text.endswith("// unmapped here"))
    assert "SIGSEGV reading byte 100 of a mapping (1048576 bytes) after it was unmapped" in said
    assert f"unmapped in unmapped  ({SOURCES}/mappings.c:{line})" in said
    (finding,) = result("run --", *command("mappings file_is_cut_short planted"))["findings"]
    assert finding["message"].endswith(f"the mapped file {tmp_path}/weights.bin, which was cut short to 100 bytes")


def test_closed_ranges_go_back_to_a_program_that_runs_short(play):
    scenes = "mappings runs_short_of_addresses", "mappings runs_short_of_addresses planted"
    assert [outcome(play(one, **limited(resource.RLIMIT_AS, 2 << 30))) for one in scenes] == ["pass", "crash"]


@needs_root
@pytest.mark.parametrize("way", ["other_user", "other_user_without_exec"])
def test_a_child_of_another_user_is_followed_even_if_it_cannot_read_memprobe(play, tmp_path, way):
    for part in "bin", "libexec", "share":
        shutil.copytree(BUILD / part, tmp_path / "private" / part, symlinks=True)
    (tmp_path / "private").chmod(0o700)
    hidden = {"binary": tmp_path / "private/bin/memprobe"}
    assert [outcome(play(f"children {way} {word}", **hidden)) for word in ("", "planted")] == ["pass", OVERREAD]


@needs_root
def test_a_setuid_program_is_named(command, guests):
    if os.statvfs(guests).f_flag & os.ST_NOSUID or "NoNewPrivs:\t1" in Path("/proc/self/status").read_text():
        pytest.skip("setuid has no effect here")
    program = shutil.copy("/bin/true", guests / "setuid")
    os.chown(program, 65534, 65534)
    os.chmod(program, 0o4755)
    one = result("run -- sh -c", f'"$0" two_kernels; PATH={guests} /usr/bin/env setuid', *command("kernels"))
    assert (one["status"], f"{program}' is setuid" in one["notes"][0]) == ("pass", True)


@pytest.mark.parametrize("way", ["system_call", "system_call_with_preload"])
def test_a_watched_launcher_proves_nothing_about_a_child_that_escaped(play, guests, way):
    one = play(f"children {way} planted")
    assert (one["status"], one["obstacle"], one["metrics"]["processes"]) == ("error", "not-watched", 1)
    assert f"({guests}/children child planted) loaded LibTorch and was not watched" in one["reason"]


@pytest.fixture
def start(command):
    """Starts a scene that waits, in a process group of its own."""
    jobs = []

    def start_job(words, *options):
        line = [BINARY, "run", *options, "--", *command(words)]
        jobs.append(subprocess.Popen(line, stderr=subprocess.PIPE, text=True, start_new_session=True))
        wait_until(Path("ready").exists)
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.kill()
        job.communicate()


def test_a_stranger_is_not_listened_to(start):
    job = start("kernels waits")
    prefix = f"@memprobe-run-{supervisor_of(job.pid)}-"
    (name,) = {word for word in Path("/proc/net/unix").read_text().split() if prefix in word}
    join = os.getpid().to_bytes(4, sys.byteorder) + (2).to_bytes(4, sys.byteorder)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(name.replace("@", "\0"))
        try:
            stranger.sendall(join)
            stranger.shutdown(socket.SHUT_WR)
            answer = stranger.recv(1)
        except ConnectionError:
            answer = b""
    assert answer == b""


@pytest.mark.parametrize("name", ["json", "jsonl"])
def test_a_kill_of_the_group_loses_no_finding(start, tmp_path, name):
    (tmp_path / "report").write_text("the last run's pass")
    job = start("kernels waits planted", "--format", name, "--output", "report")
    os.killpg(job.pid, signal.SIGKILL)
    assert job.stderr.read().count("out-of-bounds-read: read the first byte past the end of a tensor") == 1
    text = (tmp_path / "report").read_text()
    saved = checked(text, 1) if name == "json" else json.loads(text)
    assert (saved["partial"], saved["status"], kinds(saved.get("results", [saved])[0])) == (True, "fail", [OVERREAD])


@pytest.mark.parametrize("options", [(), ("--ignore", OVERREAD), ("--expect", OVERREAD), ("--baseline", "known.json")])
def test_the_file_is_left_alone_until_there_is_a_finding(start, command, tmp_path, options):
    run("run --json --timeout 0.5 --output known.json --", *command("kernels waits planted"))
    (tmp_path / "ready").unlink()
    (tmp_path / "report").write_text("the last run's pass")
    job = start("kernels waits" + " planted" * bool(options), "--json", "--output", "report", *options)
    os.killpg(job.pid, signal.SIGKILL)
    assert (job.stderr.read(), (tmp_path / "report").read_text()) == ("", "the last run's pass")


def test_a_finished_report_is_not_partial_and_a_pipe_gets_only_that(command):
    finished = run("run --json --output /dev/stdout --", *command("kernels two_kernels planted"))
    assert "partial" not in checked(finished.stdout, 1)


@pytest.mark.parametrize(
    "scene", ["two_kernels_after_a_long_loop"] + ["two_kernels"] * (platform.machine() == "x86_64")
)
def test_a_second_kernels_fault_on_a_block_is_seen(play, scene):
    findings = play(f"kernels {scene} planted")["findings"]
    assert [(one["stack"][0]["function"], one["count"]) for one in findings] == [
        ("first_kernel", 1),
        ("second_kernel", 1),
    ]


def test_a_kernel_that_reads_back_its_overrun_has_one_finding(play):
    assert kinds(play("kernels writes_past planted")) == ["out-of-bounds-write"]


def test_side_both_sees_each_side_and_each_fault_once(play):
    assert [outcome(play("kernels reads_before planted", side)) for side in ("", "--side both")] == ["pass", OVERREAD]
    assert play("kernels reads_before", "--side both")["status"] == "pass"
    for scene, message in ("writes_past", "wrote the first byte past"), ("reads_freed", "read byte 0"):
        (finding,) = play(f"kernels {scene} planted", "--side both")["findings"]
        assert (finding["message"].startswith(message), "canary" in finding["message"]) == (True, False)
        assert finding["count"] == 1


def test_side_both_gives_stdin_to_the_first_run_and_needs_both_to_be_watched(command):
    shell = "sh", "-c", 'echo "got $(cat)"; test -e done || "$0" two_kernels; touch done', *command("kernels")
    finished = run("run --side both --", *shell, input="typed")
    assert (finished.returncode, finished.stdout) == (3, "got typed\ngot \n")
    assert "in the second run" in finished.stderr and "nothing was watched" in " ".join(finished.stderr.split())


def test_side_both_keeps_a_crash_without_a_record_beside_the_second_runs_finding(command):
    shell = '"$0" reads_before planted; test -e done || { touch done; kill -SEGV $$; }'
    assert sorted(kinds(result("run --side both -- sh -c", shell, *command("kernels")))) == ["crash", OVERREAD]


def test_side_both_makes_no_second_run_after_a_signal(command):
    shell = 'trap "exit 0" TERM; "$0" two_kernels; kill $PPID; while :; do sleep 0.1; done'
    one = result("run --side both -- sh -c", shell, *command("kernels"))
    assert (one["obstacle"], one["metrics"]["processes"]) == ("interrupted", 1)


@pytest.mark.parametrize("side, words", [("end", "reads before"), ("start", "reads past"), ("both", "")])
def test_a_pass_says_which_side_it_did_not_watch(command, side, words):
    line = run(f"run --side {side} --", *command("kernels two_kernels")).stderr.splitlines()[0]
    assert line.startswith("pass") and words in line and ("--side both" in line) == bool(words)


def test_side_start_is_advised_only_on_evidence(play, command):
    def reason(complaint):
        shell = f'"$0" two_kernels; {sys.executable} -c "assert False, {complaint!r}"'
        return result("run -- sh -c", shell, *command("kernels"))["reason"]

    assert "--side start" in reason("the pointer must be aligned to 64 bytes")
    assert "--side" not in reason("the loss is too high") + reason("shapes (2,3) and (2,3) not aligned")
    assert "passed with --side start" in play("kernels needs_alignment planted", "--side both")["reason"]


def test_the_users_frame_is_shown_however_deep_the_fault_lies(play, command):
    assert "from deep_in_libtorch  (" in run("run --", *command("kernels deep_in_libtorch planted")).stderr
    assert play("kernels deep_in_libtorch planted")["findings"][0]["caller"]["function"] == "deep_in_libtorch"


def test_rust_is_demangled_and_an_older_baseline_still_knows_it(play):
    names = [one["stack"][0]["function"] for one in play("kernels in_rust planted")["findings"]]
    assert names == ["<demo::Grid as demo::Cells>::peek", "demo::grid::peek"]
    saved = ROOT / "tests/data/baseline_with_rust.json"
    assert play("kernels in_rust planted", f"--baseline {saved}")["status"] == "pass"
