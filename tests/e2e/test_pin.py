import os
import resource
from pathlib import Path

import pytest
from support import BUILD, ROOT, from_environment, outcome, report, result


def memlock(limit):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))}


@pytest.mark.quick
def test_pages_are_locked_and_released_without_libtorch():
    one = result("pin --size 16KiB", env={"MEMPROBE_TORCH": "/nonexistent"}, **memlock(65536))
    assert one["status"] == "pass"
    assert one["metrics"]["locked_bytes"] == max(16384, resource.getpagesize())
    assert one["metrics"]["memlock_limit_bytes"] == 65536


@pytest.mark.parametrize("limit", [0, 65536])
def test_over_the_limit_is_not_pinned_even_for_root(limit):
    (finding,) = result("pin --size 1MiB", **memlock(limit))["findings"]
    assert finding["kind"] == "not-pinned"
    assert f"({limit} bytes)" in finding["message"]
    assert "ulimit -l 1024" in finding["message"]


@pytest.mark.parametrize(("call", "expected"), [("mlock", "not-pinned"), ("munlock", "leak"), ("nothing", "pass")])
def test_the_kernels_accounting_counts_and_not_the_return_value(call, expected):
    env = {"LD_PRELOAD": str(BUILD / "tests/liblying_mlock.so"), "LIE_ABOUT": call}
    assert outcome(result("pin --size 4KiB", env=env)) == expected


def test_bare_pin_skips_the_batch_without_pytorch_but_an_asked_batch_is_an_error():
    env = {"MEMPROBE_TORCH": "/nonexistent"}
    assert [r["status"] for r in report("pin", env=env)["results"]] == ["pass", "skip"]
    assert outcome(result("pin --batch f32:2", env=env)) == "error"


def test_pytorch_keeps_every_container_and_the_result_says_structure_only(python):
    batch = (
        "namedtuple(f32:2x3:transposed,f32:0,bool:scalar,qu8:2,f32:3x3:sparse,c64:2,list(i64:4,str,bytes),list(),"
        "dict(a=int,b=none),ordereddict(z=f16:1,a=f16:1),defaultdict(k=u8:2),tuple(f32:1))"
    )
    one = result("pin --batch", batch)
    assert (one["status"], one["metrics"]) == ("pass", {"tensors": 11, "pinned_tensors": 11})
    assert any("structure only" in note for note in one["notes"])


def test_pytorch_does_not_look_into_a_dataclass(python):
    (finding,) = result("pin --batch 'list(dataclass(image=f32:2))'")["findings"]
    assert (finding["kind"], finding["buffer"]["name"]) == ("not-pinned", "batch[0].image")


@pytest.mark.parametrize(
    ("body", "batch", "expected"),
    [
        ("return [t.pin_memory() for t in reversed(b)]", "list(f32:2,f32:2)", "structure-changed"),
        ("return {k: b[k].pin_memory() for k in sorted(b)}", "dict(z=f32:2,a=f32:2)", "structure-changed"),
        ("return [t.pin_memory() for t in b]", "namedtuple(f32:2)", "structure-changed"),
        ("return [t.pin_memory() for t in b]", "tuple(f32:2)", "pass"),
        ("b.pin_memory(); return b", "f32:2", "not-pinned"),
        ("return b.pin_memory().clone()", "f32:2", "not-pinned"),
        ("print('noise'); return b.pin_memory().detach()", "f32:2", "pass"),
        ("raise ValueError('no')", "f32:2", "rejected"),
        ("import os; os._exit(0)", "f32:2", "crash"),
        ("import time; time.sleep(600)", "f32:2", "hang"),
    ],
)
def test_the_users_own_function(python, tmp_path, body, batch, expected):
    (tmp_path / "mine.py").write_text(f"def pin(b, device):\n    {body}\n")
    timeout = 0.5 if expected == "hang" else 60
    assert outcome(result(f"pin --timeout {timeout} --pin-fn mine.py:pin --batch", batch, cwd=tmp_path)) == expected


def test_a_function_that_cannot_be_loaded_is_an_error(python):
    assert "no_such_module" in result("pin --pin-fn no_such_module:pin")["reason"]


@pytest.mark.parametrize(("version", "expected"), [("0.6.0", "structure-changed"), ("0.6.1", "pass")])
def test_real_torchdata_broke_namedtuples_in_0_6_0(old_torch, version, expected):
    (packages,) = Path(from_environment("MEMPROBE_TEST_TORCHDATA", "torchdata") + version).glob("lib/*/site-packages")
    line = "pin --batch 'namedtuple(f32:2x3,i64:4)' --pin-fn torchdata.datapipes.utils.pin_memory:pin_memory_fn --torch"
    assert outcome(result(line, old_torch, env={"PYTHONPATH": os.fspath(packages)})) == expected


BATCHES = ROOT / "tests/fixtures/batches.py"


def blamed(one):
    return [(finding["kind"], finding["buffer"]["name"]) for finding in one["findings"]]


@pytest.mark.parametrize(
    "function, findings",
    [
        ("tokens", []),
        ("own_method", []),
        ("tensor_in_attribute", [("not-pinned", "batch.offsets")]),
        ("plain_object", [("not-pinned", "batch.image"), ("not-pinned", "batch.meta['sizes']")]),
        ("forgetful", [("structure-changed", "batch[0]")]),
    ],
)
def test_the_users_own_batch(python, function, findings):
    one = result("pin --batch", f"{BATCHES}:{function}")
    assert (one["status"], blamed(one)) == ("fail" if findings else "pass", findings)


@pytest.mark.parametrize("function, left", [("loader", "batch.meta['sizes']"), ("packed", "batch.batch_sizes")])
def test_what_a_classs_own_method_leaves_pageable_is_a_note(python, function, left):
    one = result(f"pin --batch batches:{function}", cwd=BATCHES.parent)
    assert (one["status"], f"chose to leave {left} pageable" in one["notes"][-1]) == ("pass", True)


def test_old_pytorch_loses_attributes_and_passes_over_a_mappings_own_method(old_torch):
    batches = [word for name in ("tokens", "own_method") for word in ("--batch", f"{BATCHES}:{name}")]
    lost, passed_over = report("pin --torch", old_torch, *batches)["results"]
    assert (blamed(lost), blamed(passed_over)) == ([("structure-changed", "batch.offsets")], [("not-pinned", "batch")])
    assert "passed over" in passed_over["findings"][0]["message"]


@pytest.mark.parametrize(
    "function, why", [("nothing", "no tensor"), ("empty_loader", "is empty"), ("raises", "train.csv"), ("typo", "typo")]
)
def test_a_function_that_gives_no_batch_is_an_error(python, function, why):
    one = result("pin --batch", f"{BATCHES}:{function}")
    assert (one["status"], why in one["reason"]) == ("error", True)
