import pytest
from support import BUILD, ROOT, again, fixture_line, lines_in_fixture, outcome, result, run, usage_error

pytestmark = pytest.mark.usefixtures("python")


@pytest.mark.parametrize(
    ("how", "kind", "buffer", "offset"),
    [
        ("read_past", "out-of-bounds-read", "x", 20),
        ("read_before", "out-of-bounds-read", "x", -4),
        ("read_far", "out-of-bounds-read", "x", 4 << 20),
        ("write_past", "out-of-bounds-write", "result", 20),
        ("write_before", "out-of-bounds-write", "result", -4),
        ("scratch_past", "out-of-bounds-read", "scratch", 16),
        ("thread_past", "out-of-bounds-read", "x", 20),
        ("fork_and_read_past", "out-of-bounds-read", "x", 20),
        ("needs_alignment_and_reads_padding", "out-of-bounds-read", "x", 20),
        ("use_after_free", "use-after-free", "scratch", 4),
        ("overrun_then_throw", "out-of-bounds-write", "scratch", 5),
        ("modify", "input-modified", "x", 8),
        ("unset", "uninitialized", "result", 0),
        ("add_to_unset", "uninitialized", "result", 0),
    ],
)
def test_a_planted_fault_is_found_in_its_buffer(faulty, how, kind, buffer, offset):
    (finding,) = result(f"op faulty::run f32:5 {how}", *faulty)["findings"]
    assert (finding["kind"], finding["buffer"]["name"], finding["buffer"]["offset_bytes"]) == (kind, buffer, offset)


@pytest.mark.parametrize(
    ("how", "note"),
    [
        ("clean", None),
        ("address", None),
        ("entropy", "differs between identical runs"),
        ("counter", "differs between identical runs"),
        ("needs_alignment", "aligned to 64 bytes"),
        ("many_blocks", "canaries only"),
    ],
)
def test_a_look_alike_passes_and_says_what_was_weakened(faulty, how, note):
    one = result(f"op faulty::run f32:5 {how}", *faulty)
    assert one["status"] == "pass"
    assert any(note in text for text in one["notes"]) if note else not one["notes"]


@pytest.mark.quick
def test_a_use_after_free_has_three_stacks_with_lines(faulty):
    (finding,) = result("op faulty::run f32:5 use_after_free", *faulty)["findings"]
    assert finding["stack"][0]["function"] == "faulty::read_at"
    for stack, marker in (("stack", "read"), ("allocation_stack", "allocation"), ("free_stack", "free")):
        assert lines_in_fixture(finding[stack])[0] == fixture_line(f"{marker} line")


def test_text_names_the_kernel_and_hides_the_dispatcher(faulty):
    text = run("op faulty::run f32:5 read_past", *faulty).stdout
    assert "read the first byte past the end of the input x (20 bytes): element 5" in text
    assert f"faulty_operators.cpp:{fixture_line('read line')})" in text
    assert "c10::" not in text


def test_freeing_what_is_not_on_the_heap_is_invalid(faulty):
    assert outcome(result("op faulty::run f32:5 free_stack", *faulty)) == "invalid-free"


def test_an_out_argument_must_be_written_whole(faulty):
    assert outcome(result("op faulty::first_only f32:4 out=f32:4", *faulty)) == "uninitialized"
    assert outcome(result("op faulty::first_only f32:4 out=f32:1", *faulty)) == "pass"


def test_expect_makes_a_known_bug_a_regression_check(faulty):
    met = result("op faulty::run f32:5 read_past --expect out-of-bounds-read", *faulty)
    assert (met["status"], met["expected_findings"][0]["kind"]) == ("pass", "out-of-bounds-read")
    assert outcome(result("op faulty::run f32:5 throw --expect rejected", *faulty)) == "pass"
    assert outcome(again(result("op faulty::run f32:5 clean --expect crash", *faulty))) == "unexpected"
    other = result("op faulty::run f32:5 read_past --expect crash", *faulty)
    assert [finding["kind"] for finding in other["findings"]] == ["out-of-bounds-read", "unexpected"]


@pytest.mark.parametrize(
    ("how", "rule", "expected"),
    [
        ("read_past", "out-of-bounds-read", "pass"),
        ("read_past", "out-of-bounds-read:result", "out-of-bounds-read"),
        ("write_past", "out-of-bounds-write:result", "pass"),
        ("read_then_write", "out-of-bounds-read:x", "out-of-bounds-write"),
        ("read_then_modify", "out-of-bounds-read:x", "input-modified"),
    ],
)
def test_ignore_accepts_one_finding_and_checks_the_rest_of_the_call(faulty, how, rule, expected):
    one = result(f"op faulty::run f32:5 {how} --ignore {rule}", *faulty)
    assert outcome(one) == expected
    assert expected == "pass" or outcome(again(one)) == expected


@pytest.mark.parametrize(
    "line",
    [
        "torch.ops.aten.topk.default f32:2x8 k=3 largest=false",
        "aten::add.Tensor c64:3=1+2j f32:2x3:strided alpha=-inf",
        "aten::add.out f32:2 f32:2 out=f32:0",
        "aten::add_.Tensor f32:3x3 f32:3x3:sparse:nnz4:uncoalesced",
        "aten::cat [f32:2,i64:2=0,1] -1",
        "aten::index.Tensor f32:3x4 [none,i64:9=0..3]",
        "aten::sum.dim_IntList f32:2x3 [] dtype=torch.float64",
        "aten::max_pool2d f32:1x1x4x4 2",
        "aten::randn.generator [2,3] generator=7 dtype=bf16 layout=strided device=cpu",
        "aten::rand_like f32:1x2x3x3 memory_format=channels_last",
        "aten::mse_loss f32:3 f32:3 mean",
        "aten::gelu f32:3 approximate=none",
        "aten::einsum ij,jk->ik [f32:2x3,f32:3x2]",
        "aten::dequantize.self qi8:2x3:scale0.1:zero3",
        "aten::mm f32:4x4:csr:nnz5 f32:4x2",
        "aten::set_.source_Storage f32:2 f32:8",
        "aten::_foreach_add_.ScalarList [f32:2,f32:3] [1,2.5]",
        "aten::empty.memory_format [4]",
        "aten::resize_ f32:2 [9]",
        "aten::batch_norm f32:4x2 none none f32:2 f32:2=1 true 0.1 1e-5 false",
        "aten::mm f32:200x200 f32:200x200 --threads 2",
        "aten::topk f32:2x8 3 --then aten::gather f32:2x8 1 %0.1 --then aten::add_.Tensor %0 %1",
        "aten::split.Tensor f32:6 2 --then aten::cat %0 --then aten::neg %0.2",
    ],
)
def test_valid_calls_of_every_argument_type_pass_and_reproduce(line):
    one = result("op " + line)
    assert one["status"] == "pass", one
    assert again(one)["id"] == one["id"]


def test_a_mistyped_name_gets_near_matches_and_wrong_arguments_get_the_schema():
    assert "aten::topk" in usage_error("op aten::tpok f32:4 2")
    assert "aten::add.Tensor" in usage_error("op aten::add f32:4 f32:4")
    assert "torchvision::nms" in usage_error("op torchvison::nms")
    assert "Python or Triton" in usage_error("op mine::blur f32:4")
    assert "aten::topk(Tensor self" in usage_error("op aten::topk f32:4 many")


def test_a_refusal_is_rejected_with_its_message_and_is_not_green():
    finished = run("op aten::topk f32:4 5")
    assert finished.returncode == 3
    assert "out of range" in finished.stdout


def test_a_library_that_cannot_serve_is_an_error(faulty, tmp_path):
    (tmp_path / "ops.py").write_text("import torch\n")
    assert "Python or Triton" in result("op faulty::in_python f32:2", *faulty)["reason"]
    assert "not a shared library" in result("op mine::blur f32:2 --load", tmp_path / "ops.py")["reason"]
    assert "No such file" in result("op mine::blur f32:2 --load", tmp_path / "ops.so")["reason"]


def test_a_python_extension_module_loads(build_operators):
    library = build_operators(ROOT / "tests/fixtures/python_extension.cpp", "-ltorch_python")
    assert (
        outcome(result("op extension::twice f32:3 --then torchvision::nms f32:0x4 f32:0 0.5 --load", library)) == "pass"
    )


def test_a_wild_index_is_not_blamed_on_a_freed_block_nearby(faulty):
    (finding,) = result("op faulty::run f32:5 read_beside_freed", *faulty)["findings"]
    assert finding["kind"] == "out-of-bounds-read"
    assert not {"buffer", "allocation_stack", "free_stack"} & set(finding)


def test_a_fault_that_cannot_be_sent_is_not_stepped_over(faulty):
    (finding,) = result("op faulty::run f32:5 close_sockets_and_read_past", *faulty)["findings"]
    assert "could not be described" in finding["message"]


def test_a_crash_that_does_not_come_back_is_still_a_finding(faulty, tmp_path):
    (tmp_path / "once").touch()
    one = result("op faulty::run f32:5 abort_once", *faulty, env={"FAULTY_MARKER": str(tmp_path / "once")})
    assert outcome(one) == "crash"
    assert "intermittent" in one["notes"][0]


@pytest.mark.parametrize(
    ("steps", "noted"),
    [
        ("aten::clone f32:4x4 --then aten::mm.out %0 %0 %0", True),
        ("aten::clone f32:4x4 --then aten::t %0 --then aten::mm.out f32:4x4 %1 %0", True),
        ("aten::clone f32:4x4 --then aten::mm.out %0 %0 f32:4x4", False),
        ("aten::split.Tensor f32:4x2 2 --then aten::mm.out %0.0 %0.0 %0.1", False),
    ],
)
def test_an_out_that_overlaps_an_input_is_noted(steps, noted):
    assert any("out is written and overlaps the input" in note for note in result("op " + steps)["notes"]) == noted


def test_a_bare_name_beside_a_library_is_not_quietly_libtorchs(faulty):
    idle = "--load", BUILD / "tests/libno_operators.so"
    one = result("op diff f32:4", *idle)
    assert one["status"] == "error"
    assert "libno_operators.so' registers no operator" in one["reason"]
    assert "registers no operator" in usage_error("op mine::diff f32:4", *idle)
    assert "registers no operator" in result("op aten::diff f32:4", *idle)["notes"][0]
    assert "faulty::diff or aten::diff" in usage_error("op diff f32:4", *faulty)
    assert result("op aten::diff f32:4", *faulty, *idle)["notes"] == []


def test_a_library_calls_its_own_functions_as_it_does_under_python(faulty, build_operators):
    assert outcome(result("op faulty::run f32:1 own_symbol", *faulty)) == "pass"
    unlinked = "--load", build_operators(ROOT / "docs/window_sum.cpp", link=False)
    steps = "op demo::window_sum f32:4 2 --then faulty::run %0 own_symbol"
    assert outcome(result(steps, *unlinked, *faulty)) == "pass"
    assert outcome(result(steps, *faulty, *unlinked, env={"TORCH_USE_RTLD_GLOBAL": "1"})) == "rejected"


def test_a_library_for_another_pytorch_is_told_so():
    assert (
        "built for another PyTorch" in result("op mine::diff f32:2 --load", BUILD / "tests/libother_torch.so")["reason"]
    )


def test_a_thousands_separator_in_an_argument_is_refused():
    for arguments in ("f32:4 [1,000]", "f32:1,000 [2]", "f32:2=1,000 [2]"):
        assert "thousands separator" in usage_error("op aten::repeat " + arguments)


def test_the_first_byte_past_the_end_is_named_with_its_element():
    (finding,) = result("op aten::_pdist_backward f32:1 f32:3x2 2.0 f32:3")["findings"]
    assert finding["message"] == (
        "read the first byte past the end of the input grad (4 bytes): element 1, where the last is 0"
    )
    assert "step" not in finding


def test_a_chain_names_the_failing_step_and_keeps_its_operator_in_the_title():
    long_step = "aten::clone f32:1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1"
    line = f"op {long_step} --then aten::flatten.using_ints %0 --then aten::neg %1"
    line += " --then aten::_pdist_backward %2 f32:3x2 2.0 f32:3"
    (finding,) = result(line)["findings"]
    assert (finding["step"], finding["operator"]) == (3, "aten::_pdist_backward")
    assert finding["message"].startswith("in step 3 (aten::_pdist_backward): read the first byte past the end of")
    assert "the output of step 2 (4 bytes)" in finding["message"]
    assert "aten::_pdist_backward" in run(line).stdout.splitlines()[0]


def test_unset_output_in_a_chain_names_its_step():
    (finding,) = result("op aten::neg f32:2 --then aten::_pad_circular f64:1x2x2x2 [2,0,-1,2]")["findings"]
    assert (finding["kind"], finding["step"]) == ("uninitialized", 1)


def test_extreme_integers_are_shown_as_numbers():
    small, large = (run(f"op aten::neg i8:{size}=some-inf").stdout for size in (8, 100))
    assert "some-inf" not in small + large
    assert "i8:100(with -128 and 127)" in large
    assert len(small.splitlines()[0].partition("i8:8=")[2].split(",")) == 8
