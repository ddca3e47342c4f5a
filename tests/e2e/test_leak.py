import pytest
from support import again, fixture_line, lines_in_fixture, outcome, report, result

pytestmark = pytest.mark.usefixtures("python")


def test_the_default_covers_sixteen_forms_of_sparse_addition_and_none_leaks():
    results = report("leak")["results"]
    assert len({tuple(r["params"][k] for k in ("coalesced", "layout", "alpha", "in_place")) for r in results}) == 16
    assert {(r["status"], r["metrics"]["leaked_bytes"]) for r in results} == {("pass", 0)}
    assert again(results[-1])["id"] == results[-1]["id"]


@pytest.mark.quick
def test_eight_bytes_a_call_are_found_with_their_stack(faulty):
    one = result("leak faulty::run f32:4 leak_8 --iterations 200", *faulty)
    assert (one["metrics"]["leaked_bytes_per_iteration"], one["metrics"]["leaked_bytes"]) == (8, 1600)
    assert lines_in_fixture(one["findings"][0]["stack"])[0] == fixture_line("leak line")


@pytest.mark.parametrize(("how", "rate"), [("leak_rarely", 5), ("leak_on_throw", 64), ("cache_and_leak", 8)])
def test_a_leak_that_hides_is_found_with_its_rate_and_stack(faulty, how, rate):
    one = result(f"leak faulty::run f32:4 {how}", *faulty)
    assert one["metrics"]["leaked_bytes_per_iteration"] == pytest.approx(rate, rel=0.15)
    assert lines_in_fixture(one["findings"][0]["stack"])[0] == fixture_line("leak line")


@pytest.mark.parametrize(
    ("how", "buffer"),
    [
        ("keep_input", "x"),
        ("leak_tensor", "temporary"),
        ("leak_mapping", "mappings"),
        ("leak_descriptor", "file-descriptors"),
        ("leak_thread", "threads"),
    ],
)
def test_what_leaks_is_named(faulty, how, buffer):
    finding = result(f"leak faulty::run f32:1000 {how}", *faulty)["findings"][0]
    assert (finding["kind"], finding["buffer"]["name"]) == ("leak", buffer)


def test_a_cache_that_fills_after_the_iterations_asked_for_passes(faulty):
    one = result("leak faulty::run f32:4 cache", *faulty)
    assert (one["status"], one["metrics"]["leaked_bytes"]) == ("pass", 0)
    assert one["metrics"]["cached_bytes"] == pytest.approx(1_200_000, rel=0.1)


def test_keeping_only_the_last_input_is_a_cache_with_a_note(faulty):
    one = result("leak faulty::run f32:4 keep_last", *faulty)
    assert one["status"] == "pass"
    assert "holds on to the input x" in one["notes"][0]


def test_a_thread_pool_is_no_leak(faulty):
    assert outcome(result("leak faulty::run f32:4 parallel --threads 2 --iterations 100", *faulty)) == "pass"


def test_tolerance_is_over_the_iterations(faulty):
    assert outcome(result("leak faulty::run f32:4 leak_8 --tolerance 8000", *faulty)) == "pass"
    assert outcome(result("leak faulty::run f32:4 leak_8 --tolerance 7999", *faulty)) == "leak"


@pytest.mark.parametrize(("how", "expected"), [("throw", "rejected"), ("abort", "crash"), ("huge", "error")])
def test_a_call_that_does_not_return_is_never_a_pass(faulty, how, expected):
    assert outcome(result(f"leak faulty::run f32:4 {how}", *faulty)) == expected


def test_vectors_are_counted_under_another_allocator_too(faulty):
    env = {"LD_PRELOAD": "libjemalloc.so.2"}
    assert outcome(result("leak faulty::run f32:4 keep_input", *faulty, env=env)) == "leak"
    assert outcome(result("op faulty::run f32:4 scratch_past", *faulty, env=env)) == "out-of-bounds-read"
    assert outcome(result("leak faulty::run f32:4 clean", *faulty, env=env)) == "pass"
