import shutil

import pytest
from support import BUILD, again, outcome, outcomes, report, result, run, usage_error

C_AND_CPP = ["malloc", "calloc", "realloc", "new", "aligned_alloc", "posix_memalign", "aligned_new", "mmap"]
NO_TORCH = {"MEMPROBE_TORCH": "/nonexistent"}


def by_allocator(parsed):
    return {one["params"]["allocator"]: one for one in parsed["results"]}


@pytest.mark.quick
def test_glibc_aligns_small_blocks_and_no_libtorch_is_needed():
    parsed = report("align --size 2 --alignment 16", env=NO_TORCH)
    assert list(by_allocator(parsed)) == C_AND_CPP
    assert {(r["status"], r["metrics"]["samples"], r["metrics"]["misaligned"]) for r in parsed["results"]} == {
        ("pass", 1000, 0)
    }
    assert (parsed["platform"]["malloc"], parsed["platform"]["torch"]) == ("glibc", None)


@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc", "mimalloc"])
def test_other_allocators_misalign_tiny_blocks_but_honour_aligned_calls(name):
    parsed = report(f"align --size 2 --alignment 16 --malloc {name}")
    results = by_allocator(parsed)
    assert name in parsed["platform"]["malloc"]
    assert {outcome(results[a]) for a in ("malloc", "calloc", "realloc", "new")} == {"misaligned"}
    assert {outcome(results[a]) for a in ("aligned_alloc", "posix_memalign", "aligned_new")} == {"pass"}
    message = results["malloc"]["findings"][0]["message"]
    for part in (
        f"{results['malloc']['metrics']['misaligned']} of 1000",
        "C23",
        "overrun it by 8 bytes",
        "aligned_alloc",
    ):
        assert part in message
    assert outcome(again(results["malloc"])) == "misaligned"
    assert report(f"align --size 16 --alignment 16 --malloc {name}")["status"] == "pass"


def test_the_users_preload_is_honoured_named_and_carried_into_reproduce():
    parsed = report("align --allocator malloc", env={"LD_PRELOAD": "libjemalloc.so.2"})
    assert "jemalloc" in parsed["platform"]["malloc"]
    assert outcome(again(parsed["results"][0])) == "misaligned"


def test_a_malloc_that_does_not_take_effect_is_an_error(tmp_path):
    (tmp_path / "text.so").write_text("no library")
    for library in (tmp_path / "missing.so", tmp_path / "text.so", BUILD / "tests/liblying_mlock.so"):
        assert outcomes(report("align --malloc", library)) == {"error"}


def test_a_malloc_path_may_hold_spaces_and_colons(tmp_path):
    library = shutil.copy(BUILD / "libexec/memprobe/libmemprobe-malloc-8.so", tmp_path / "my: malloc.so")
    assert outcome(result("align --allocator malloc --malloc", library)) == "misaligned"


def test_more_than_malloc_promises_is_judged_only_on_request():
    results = by_allocator(report("align --size 100 --alignment 64"))
    assert (results["malloc"]["status"], results["aligned_new"]["status"]) == ("skip", "pass")
    named = result("align --size 24 --alignment 32 --allocator malloc")
    assert (outcome(named), named["metrics"]["min_alignment_bytes"]) == ("misaligned", 16)


def test_lists_multiply():
    assert len(report("align --size 1..4,1KiB --alignment 1..8 --allocator malloc,posix_memalign")["results"]) == 40


def test_libtorchs_allocator_aligns_to_64(python):
    assert outcome(result("align --allocator torch --size 2 --alignment 64")) == "pass"
    assert outcome(result("align --allocator torch --size 2 --alignment 4096")) == "misaligned"
    assert outcome(result("align --allocator torch", env=NO_TORCH)) == "error"


def test_a_mapped_segment_is_as_aligned_as_its_offset(tmp_path):
    model = tmp_path / "model.bin"
    model.write_bytes(bytes(range(256)) * 40)
    assert outcomes(report("align --offset 4112 --size 5000 --file", model)) == {"pass"}
    results = by_allocator(report("align --offset 4104 --file", model))
    assert [a for a, one in results.items() if one["status"] != "pass"] == ["mmap"]
    assert results["mmap"]["params"]["size_bytes"] == 10240 - 4104
    assert "--size" in usage_error("align --offset 10000 --size 241 --file", model)
    assert "--offset" in usage_error("align --offset 10240 --file", model)


def test_a_case_over_max_memory_is_refused():
    assert "--max-memory" in result("align --allocator malloc --size 1GiB --samples 100 --max-memory 1GiB")["reason"]
    assert run("align --size 7EiB").returncode == 3


def test_allocators_that_fail_alike_share_one_explanation():
    text = " ".join(run("align --size 2 --alignment 16 --malloc jemalloc").stdout.split())
    assert (text.count("FAIL"), text.count("the C standard"), text.count("for all 4:")) == (4, 1, 1)
