"""`run --overhead`, on a program that does little but allocate."""

import pytest
from guests import build_guests
from support import again, outcome, result, usage_error

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return build_guests(tmp_path_factory.mktemp("guests"), ["kernels"]) / "kernels"


@pytest.mark.parametrize(
    "scene, kind",
    [("a_new_site", "out-of-bounds-read"), ("a_new_size", "out-of-bounds-read"), ("a_write", "out-of-bounds-write")],
)
def test_a_busy_site_gets_a_share_of_guard_pages_and_hides_no_fault(kernels, scene, kind):
    clean = result("run --overhead 10 --", kernels, f"busy_then_{scene}")
    assert (outcome(clean), clean["notes"]) == ("pass", [])
    metrics = clean["metrics"]
    assert 0 < metrics["guarded_share"] < 0.5
    assert metrics["guarded_share"] * (metrics["guarded_blocks"] + metrics["canary_only_blocks"]) == pytest.approx(
        metrics["guarded_blocks"]
    )
    planted = result("run --overhead 10% --", kernels, f"busy_then_{scene}", "planted")
    assert outcome(planted) == outcome(again(planted)) == kind
    assert "--overhead 10 " in planted["reproduce"]
    assert planted["findings"][0]["allocation_stack"][0]["function"] in ("be_busy", "read_tensor")


def test_a_quiet_program_has_all_its_blocks_guarded(kernels):
    assert result("run --overhead 1 --", kernels, "two_kernels")["metrics"]["guarded_share"] == 1


def test_the_default_guards_all_and_names_what_made_that_slow(kernels):
    one = result("run --", kernels, "busy_for_long")
    (note,) = one["notes"]
    assert "the blocks of kernels; --overhead 10" in note
    assert (one["metrics"]["canary_only_blocks"], "guarded_share" in one["metrics"]) == (0, False)


@pytest.mark.parametrize("options", ["0", "101", "some", "10 --leaks", "10 --device cuda"])
def test_a_share_that_cannot_be_is_refused(options):
    assert "--overhead" in usage_error(f"run --overhead {options} -- true")
