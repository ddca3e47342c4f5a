"""Every `again` line and every script runs, and shows what was found."""

import os
import subprocess

import numpy
import pytest
from support import ROOT, outcome, report, report_from_shell, result, run

pytestmark = pytest.mark.usefixtures("python")


@pytest.mark.parametrize(
    "line",
    [
        "align",
        "align --size 2 --malloc jemalloc --samples 10 --allocator new,torch",
        "pin",
        "pin --batch 'list(dataclass(image=f32:2))' --batch 'dict(a=str,b=i64:2=0,1)'",
        "selftest --quick",
        "leak --sweep 24 --iterations 10 --shape 4x4 --tolerance 1k",
        "topk --sweep 40 --seed 3 --threads 2",
        "roialign --sweep 40",
        "roialign --box=-1,0,0,4,4 --ignore crash --sanitizer none",
        "op aten::index_select f32:4x3 0 i64:2=0,1 --then aten::cat [%0,f32:1x3] --sweep 40",
        "op aten::gelu f32:3 approximate=tanh --sweep 20 --expect crash",
    ],
)
def test_the_again_lines_of_every_probe_give_the_same_cases_and_outcomes(line):
    first = report(line)["results"]
    lines = [*dict.fromkeys(one["reproduce"] for one in first)]
    second = {one["id"]: outcome(one) for one in report("check -", input="\n".join(lines))["results"]}
    assert {one["id"]: outcome(one) for one in first}.items() <= second.items()
    assert report_from_shell(lines[-1])["results"][-1]["id"] in second


@pytest.mark.parametrize("name", ["a\tb", "a\nb", "\x1b[31m", os.fsdecode(b"\xff%s\\"), "it's\u00a0x", "a b,c"])
def test_an_again_line_survives_any_path(tmp_path, name):
    (tmp_path / name).mkdir()
    numpy.save(tmp_path / name / "x.npy", numpy.ones(2))
    words = "op aten::neg", f"@{tmp_path / name}/x.npy", "--expect", "crash"
    (shown,) = [line for line in run(*words).stdout.splitlines() if line.startswith("  again: ")]
    assert shown == "  again: " + result(*words)["reproduce"]
    assert outcome(report_from_shell(shown.removeprefix("  again: "))["results"][0]) == "unexpected"
    assert outcome(result("check -", input=shown)) == "unexpected"


@pytest.fixture(scope="module")
def fork_server(python):
    command = [python, ROOT / "tests/fixtures/programs/fork_server.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server


@pytest.fixture
def script(fork_server, tmp_path):
    """Writes the script for a command line, and runs it."""

    def write_and_run(line, *more):
        assert run(line, *more, "--repro", tmp_path / "bug.py").returncode == 1
        print(tmp_path / "bug.py", file=fork_server.stdin, flush=True)
        exit_code = int(fork_server.stdout.readline())
        output = ((tmp_path / f"bug.py.{ending}").read_text() for ending in ("out", "err"))
        return subprocess.CompletedProcess(line, exit_code, *output)

    return write_and_run


def test_the_script_hands_the_operator_the_same_values_and_strides(faulty, python, tmp_path):
    tensors = "f32:2x3,f16:3x5:transposed,c64:4:strided,i64:2x2:expanded=0..99,qu8:3:scale0.05:zero9,bool:7:offset"
    tensors += ",f64:4x4:sparse:nnz5:uncoalesced,f32:4x4:csr:nnz3,bf16:70x70,f32:scalar"
    one = result(f"op faulty::show [{tensors}] --seed 5 --repro", tmp_path / "bug.py", *faulty)
    seen = one["findings"][0]["message"].split("last output was: ")[1].split()[-10:]
    assert subprocess.run([python, tmp_path / "bug.py"], capture_output=True, text=True).stderr.split()[-10:] == seen


@pytest.mark.parametrize(
    "line",
    [
        "topk --k 2 --dtype bf16 --layout strided --expect crash",
        "roialign --shape 1x1x8x8 --dtype qu8 --expect crash",
        "leak --iterations 10 --expect leak",
        "op aten::randn.generator [2] generator=1 dtype=f64 device=cpu --then aten::topk %0 1 sorted=false"
        " --then aten::clone %1.1 memory_format=contiguous_format --expect crash",
        "op aten::random.from i64:2 0 5 --then aten::uniform f32:2 to=2 --expect crash",
        "op aten::quantize_per_tensor f32:4 0.1 0 quint4x2 --then aten::dequantize.self %0 --expect crash",
    ],
)
def test_the_script_runs(script, line):
    finished = script(line)
    assert finished.returncode == 0, finished.stderr


def test_the_walkthroughs_script_runs_though_its_library_links_nothing(script, build_operators):
    finished = script("op demo::window_sum f32:1 2 --load", build_operators(ROOT / "docs/window_sum.cpp", link=False))
    assert (finished.returncode, finished.stdout[:7]) == (0, "tensor("), finished.stderr


def test_the_script_keeps_the_top_of_uint64_and_takes_no_path_for_an_encoding(script, tmp_path):
    numpy.save(tmp_path / "coding=none.npy", numpy.array([2**64 - 1, 1], dtype="u8"))
    assert "18446744073709551615" in script("op aten::clone --expect crash", f"@{tmp_path}/coding=none.npy").stdout


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("faulty::run f32:5 unset", "never written"),
        ("faulty::run f32:5 add_to_unset", "never written"),
        ("faulty::first_only f32:4 out=f32:4", "never written"),
        ("aten::_pad_circular f64:1x2x2x2 [2,0,-1,2]", "never written"),
        ("aten::_scaled_dot_product_flash_attention_for_cpu" + " f32:1x1x4x8:strided" * 3, "never written"),
        ("faulty::run f32:5 modify", "the input x changed"),
    ],
)
def test_a_script_shows_unset_output_and_changed_input_and_fails(script, faulty, call, said):
    finished = script("op " + call, *faulty)
    assert finished.returncode == 1
    assert said in finished.stderr


def test_the_script_for_unset_output_passes_once_that_is_fixed(script, faulty, python, tmp_path):
    script("op faulty::run f32:5 unset", *faulty)
    (tmp_path / "bug.py").write_text((tmp_path / "bug.py").read_text().replace('"unset"', '"clean"'))
    assert "changed nothing" in subprocess.check_output([python, tmp_path / "bug.py"], text=True)


def test_no_script_is_written_without_a_finding(tmp_path):
    assert "not written" in run("topk --k 1 --repro", tmp_path / "bug.py").stderr
    assert not list(tmp_path.iterdir())
