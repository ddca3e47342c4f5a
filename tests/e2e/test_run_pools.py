"""`memprobe run --leaks` on memory that bypasses malloc, its peak, and the limits that a job dies of."""

import resource
import subprocess

import pytest
from guests import build_guests
from support import BINARY, checked, limited, outcome, result

pytestmark = pytest.mark.quick

MIB = 2**20
STEP_BYTES = 65_536
# The scene, words of its finding, and a function of its stack.
LEAKS = [
    ("mapped_pool", "a pool of memory grew", "mapped_pool"),
    ("opened_pool", "a pool of memory grew", "opened_pool"),
    ("malloc_pool", "a pool of memory grew", "malloc_pool"),
    ("system_calls", "mappings of system_calls grew", "system_calls"),
    ("static_pool", "outside malloc", None),
    ("tensors", "tensors grew", "tensors"),
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_guests(tmp_path_factory.mktemp("guests"), ["memory"]) / "memory"


@pytest.fixture
def play(program):
    return lambda words, **more: result("run --leaks --timeout 60 --", program, *words.split(), **more)


def check_leak_and_twin(play, scene, words, function, **more):
    one, clean = play(f"{scene} planted", **more), play(scene, **more)
    (finding,) = one["findings"]
    assert (finding["kind"], words in finding["message"]) == ("leak", True), finding["message"]
    assert function is None or function in [frame["function"] for frame in finding["stack"]]
    assert one["metrics"]["leaked_bytes_per_step"] == pytest.approx(STEP_BYTES, rel=0.15)
    assert (outcome(clean), clean["notes"]) == ("pass", [])


@pytest.mark.parametrize("scene, words, function", LEAKS)
def test_growth_is_a_leak_with_its_rate_for_each_step_and_its_twin_passes(play, scene, words, function):
    check_leak_and_twin(play, scene, words, function)


def test_tensors_from_libtorchs_own_allocator_are_counted_once(play):
    check_leak_and_twin(play, *LEAKS[-1], env={"C10_DOUBLE_HAS_POOL": "1"})


def test_a_tensor_that_is_filled_bit_by_bit_is_no_leak(play):
    one = play("fills_a_tensor planted")
    assert (outcome(one), "as the program fills a block" in one["notes"][0]) == ("pass", True)


@pytest.mark.parametrize("killed", ["", "killed"])
def test_the_peak_is_exact_and_counts_a_mapping_as_far_as_it_was_touched(play, killed):
    metrics = play(f"brief_peak {killed}")["metrics"]
    assert metrics["peak_live_bytes"] == pytest.approx(100 * MIB, abs=2 * MIB)
    assert killed or 100 * MIB < metrics["peak_resident_bytes"] < 120 * MIB


@pytest.mark.parametrize("malloc", ["", "libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_counting_pools_does_no_harm_to_threads_and_forks(play, malloc):
    one = play("threads_and_forks", env={"LD_PRELOAD": malloc})
    assert (outcome(one), one["metrics"]["exit_code"], one["metrics"]["peak_live_bytes"] < 16 * MIB) == (
        "pass",
        0,
        True,
    )


def test_a_program_that_dies_without_descriptors_is_told_so(play):
    planted, clean = (play(f"descriptors {how}", **limited(resource.RLIMIT_NOFILE, 99)) for how in ("planted", ""))
    assert (planted["status"], clean["status"]) == ("rejected", "rejected")
    assert planted["reason"].endswith("ran out of file descriptors, where ulimit -n allows 99")
    assert "ran out" not in clean["reason"] + "".join(clean["notes"])


def test_a_program_that_dies_of_a_full_dev_shm_is_told_so(program):
    def with_room(size, *words):
        script = f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"'
        return subprocess.run(["unshare", "-rm", "sh", "-c", script, "sh", *words], capture_output=True, text=True)

    def play(size, *words):
        finished = with_room(size, BINARY, "--json", "run", "--", program, "shared_memory", *words)
        return checked(finished.stdout, finished.returncode)["results"][0]

    if with_room("4M", "true").returncode != 0:
        pytest.skip("this user may not mount a /dev/shm of its own")
    assert "ran out of shared memory, where /dev/shm has 4.00 MiB" in play("4M")["reason"]
    assert "used up the 4.00 MiB of /dev/shm" in play("4M", "by touching")["findings"][0]["message"]
    assert outcome(play("16M")) == "pass"
