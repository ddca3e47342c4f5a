import json
import os
import stat

import pytest
from support import checked, outcomes, report, run, usage_error


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("", "subcommand"),
        ("algin", "did you mean align"),
        ("align --sizes 2", "did you mean --size"),
        ("align stray", "stray"),
        ("align --size", "--size"),
        ("align --size=", "--size"),
        ("align --size -1", "--size"),
        ("align --size 1.5", "--size"),
        ("align --size 1..99999 --alignment 1..64", "limit"),
        ("align --alignment 24", "--alignment"),
        ("align --alignment 0", "--alignment"),
        ("align --allocator brk", "posix_memalign"),
        ("align --malloc fastmalloc", "--malloc"),
        ("align --samples 0", "--samples"),
        ("align --offset 8", "--file"),
        ("align --file /", "--file"),
        ("align --sweep 5", "--sweep"),
        ("align --format xml", "--format"),
        ("align --json=no", "json"),
        ("align --device tpu", "--device"),
        ("align --timeout 0", "--timeout"),
        ("align --timeout nan", "--timeout"),
        ("align --threads 0", "--threads"),
        ("align --max-memory lots", "--max-memory"),
        ("align --expect trouble", "rejected"),
        ("align --ignore trouble", "--ignore"),
        ("topk --shape 256x100,000", "thousands separator"),
        ("topk --shape 100,000", "thousands separator"),
        ("topk --k 1,000", "thousands separator"),
        ("pin --size 1,048,576", "thousands separator"),
        ("align --size 1,024KiB", "thousands separator"),
        ("pin --batch f32:1,000", "thousands separator"),
        ("topk --shape 2x-3", "--shape"),
        ("topk --shape 9999999999x9999999999", "--shape"),
        ("topk --shape 2x3 --k 4", "--k"),
        ("topk --k -1", "--k"),
        ("topk --shape 2x3 --dim 2", "--dim"),
        ("topk --dtype f33", "--dtype"),
        ("topk --values odd", "--values"),
        ("roialign --shape 8x8", "NxCxHxW"),
        ("roialign --box 0,1,2", "--box"),
        ("roialign --box 0,0,0,1,1 --rois 2", "--rois"),
        ("roialign --output-size 0x2", "--output-size"),
        ("roialign --dtype qu8 --backward", "--backward"),
        ("leak --shape 2x2 --nnz 5", "--nnz"),
        ("leak --nnz 2 aten::neg f32:2", "--nnz"),
        ("leak --iterations 0", "--iterations"),
        ("pin --size 0", "--size"),
        ("pin --batch 'list(f32:2'", "--batch"),
        ("pin --pin-fn nocolon", "--pin-fn"),
        ("op", "operator"),
        ("op aten::neg f32:2 --then", "--then"),
    ],
)
def test_nonsense_exits_2_and_names_the_option_before_any_libtorch_is_needed(line, named):
    assert named in usage_error(line, env={"MEMPROBE_TORCH": "/nonexistent"})


def test_common_options_go_before_or_after_the_subcommand():
    finished = run("--format json --jobs 1 align --size 4k --allocator malloc --timeout 5")
    assert checked(finished.stdout, finished.returncode)["results"][0]["params"]["size_bytes"] == 4096


@pytest.mark.parametrize("name", ["align", "leak", "topk", "roialign", "pin", "op", "selftest", "check", "compare"])
def test_help_lists_the_subcommand_and_its_options(name):
    assert name in run("--help").stdout
    finished = run(f"{name} --help")
    assert finished.returncode == 0
    assert f"memprobe {name}" in finished.stdout
    assert "--json" in finished.stdout
    assert "Examples:" in finished.stdout


def test_ids_are_stable_and_leave_the_allocator_in_use_out():
    ids = [[r["id"] for r in report(f"align --size 2 {more}")["results"]] for more in ("", "--malloc jemalloc")]
    assert ids[0] == ids[1]
    assert ids[0][0] == "align/cpu/allocator=malloc,size=2,alignment=16"


@pytest.mark.parametrize("line", ["topk --device cuda:99", "topk --torch /nonexistent", "leak --torch /tmp"])
def test_what_cannot_be_checked_is_an_error_with_a_whole_report(line):
    assert outcomes(report(line)) == {"error"}


def test_output_replaces_a_links_target_with_the_umasks_permissions(tmp_path):
    (tmp_path / "link").symlink_to("report.json")
    finished = run("align --json --output link", cwd=tmp_path, umask=0o027)
    assert finished.stdout == ""
    checked((tmp_path / "report.json").read_text(), finished.returncode)
    assert stat.S_IMODE((tmp_path / "report.json").stat().st_mode) == 0o640
    assert sorted(os.listdir(tmp_path)) == ["link", "report.json"]


def test_a_pipe_is_written_directly():
    assert json.loads(run("align --json --output /dev/stdout").stdout)["status"] == "pass"


def test_an_unwritable_output_is_found_before_the_work_starts(tmp_path):
    setup = tmp_path / "setup"
    setup.write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
    setup.chmod(0o755)
    for path in (tmp_path, tmp_path / "no/such/folder", "/proc/version/x"):
        assert "--output" in usage_error("topk --torch", setup, "--output", path)
    assert not (tmp_path / "started").exists()


def test_a_report_that_cannot_be_written_goes_to_stdout_and_is_not_green():
    finished = run("align --json --output /dev/full")
    assert finished.returncode == 3
    assert json.loads(finished.stdout)["results"]
    assert "No space" in finished.stderr


def test_three_digit_items_are_still_a_list():
    results = report("align --allocator malloc --size 64,128,256,0x100,0064,100")["results"]
    assert [one["params"]["size_bytes"] for one in results] == [64, 128, 256, 100]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_output_keeps_the_mode_of_the_file_that_it_replaces(tmp_path, mode):
    (tmp_path / "report").touch()
    (tmp_path / "report").chmod(mode)
    assert run("align --output report", cwd=tmp_path, umask=0o022).returncode == 0
    assert stat.S_IMODE((tmp_path / "report").stat().st_mode) == mode


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("align --json --format text", "another format"),
        ("align --sanitizer valgrind", "--sanitizer is not for align"),
        ("compare a.json --load lib.so", "--load is not for compare"),
        ("align --timeout 5x", "10s"),
    ],
)
def test_an_option_that_conflicts_or_would_do_nothing_is_refused(line, said):
    assert said in usage_error(line)


def test_a_plan_and_check_may_still_have_such_options():
    assert run("check - --threads 2", input="align --size 8 --sanitizer valgrind --seed 1").returncode == 0


def test_help_shows_the_arguments_and_only_the_options_that_are_taken():
    text = run("help run").stdout
    assert (text, run("-V").stdout) == (run("run --help").stdout, run("--version").stdout)
    assert "memprobe run [OPTIONS] -- COMMAND..." in text
    assert ("\n  --timeout" in text, "\n  --torch" in text, "\n  --sweep" in text) == (True, False, False)


@pytest.mark.parametrize(("time", "seconds"), [("90", "90"), ("500ms", "0.5"), ("5m", "300"), ("1.5H", "5400")])
def test_a_time_takes_a_unit(time, seconds):
    assert f'--timeout {seconds}"' in run(f"align --size 8 --json --timeout {time}").stdout
