"""Who holds memory, and what would free it. `scripts/test-versions` tries each Python and each LibTorch."""

import os
import subprocess
import sys

import pytest
from guests import build_guests
from support import ROOT, checked, outcome, result, run

OBJECTS = ROOT / "tests/fixtures/programs/held_objects.py"
TENSORS = ROOT / "tests/fixtures/programs/held_tensors.py"
MIB = 2**20


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    return build_guests(tmp_path_factory.mktemp("guests"), [])


@pytest.fixture(params=os.environ.get("MEMPROBE_TEST_PYTHONS", sys.executable).split(":"))
def objects(request, guests):
    return [request.param, OBJECTS, guests]


def peak_of(*command):
    return result("run --peak --", *command)["peak"]


def holders_in(peak):
    return {site["held_by"] for site in peak["sites"] if "held_by" in site and site["bytes"] >= 4 * MIB}


def promised(command, scene, kind):
    """The one saving, once it has been shown to hold."""
    before, after = peak_of(*command, scene), peak_of(*command, scene, "changed")
    (saving,) = before["savings"]
    assert saving["kind"] == kind and kind not in [one["kind"] for one in after["savings"]]
    assert before["live_bytes"] - after["live_bytes"] == pytest.approx(saving["bytes"], rel=0.1)
    return saving


@pytest.mark.quick
def test_each_way_to_hold_an_object_has_its_path(objects):
    assert holders_in(peak_of(*objects, "ways")) - {"native code"} == {
        "at_top",
        "ways(): plain",
        "ways(): many[*]",
        "ways(): nested.content['loss'][1].content",
        "ways(): slotted.slot",
        "ways(): queue[*]",
        "ways(): closure.__closure__[0].cell_contents",
        "ways(): in_cell",
        "ways(): generator.gi_frame.f_locals['waiting']",
        "ways(): error.__traceback__.tb_next.tb_frame.f_locals['batch']",
        "Shared.by_class[0]",
        "the lru_cache of cached",
        "collections.of_a_library",
        "in_thread(): of_thread",
        "<Box>.links['self']",
    }


@pytest.mark.quick
@pytest.mark.parametrize(
    "scene, kind, mebibytes",
    [
        ("traceback", "traceback", 60),
        ("being_handled", "traceback", 60),
        ("cycle", "cycle", 76),
        ("idle", "idle", 60),
        ("idle_beside_an_earlier_peak", "idle", 30),
        ("idle_beside_a_later_peak", "idle", 30),
        ("idle_under_two_calls", "idle", 60),
        ("while_the_main_thread_waits", "idle", 60),
        ("forked", "idle", 60),
    ],
)
def test_making_the_change_lowers_the_peak_by_the_saving(objects, scene, kind, mebibytes):
    saving = promised(objects, scene, kind)
    assert saving["bytes"] == pytest.approx(mebibytes * MIB, rel=0.1)
    assert kind != "idle" or saving["python_stack"][0]["source"].endswith("# last use")


@pytest.mark.quick
@pytest.mark.parametrize("scene", ["read_again", "read_after_its_line", "read_by_name"])
def test_a_variable_that_may_be_read_again_is_no_saving(objects, scene):
    peak = peak_of(*objects, scene)
    assert (peak["savings"], len(holders_in(peak)) > 0) == ([], True)


@pytest.mark.quick
def test_a_peak_that_is_barely_above_an_earlier_one_has_its_own_holders(objects):
    assert holders_in(peak_of(*objects, "barely_higher_elsewhere")) == {"barely_higher_elsewhere(): second"}


@pytest.mark.quick
def test_the_walk_runs_collects_and_keeps_nothing(objects):
    finished = run("--json run --peak --", *objects, "untouched")
    peak = checked(finished.stdout, finished.returncode)["results"][0]["peak"]
    assert {"untouched(): held.content", "untouched(): by_key[*]", "<Touchy>.itself"} <= holders_in(peak)
    assert finished.stderr == subprocess.run([*objects, "untouched"], capture_output=True, text=True).stderr


@pytest.mark.quick
@pytest.mark.parametrize("scene", ["killed", "gil_is_kept"])
def test_a_job_has_holders_though_it_is_killed_or_never_lets_go_of_the_gil(objects, scene):
    assert f"{scene}(): kept" in holders_in(peak_of(*objects, scene))


def test_each_holder_of_a_leak_is_one_finding_with_its_kind(python):
    findings = result("run --leaks --", python, TENSORS, "leaks")["findings"]
    assert sorted((finding["held_by"], finding["held_as"]) for finding in findings) == [
        ("<ParameterList>.everything[0]", "cycle"),
        ("leaks(): arrays[*]", "reference"),
        ("leaks(): errors[*].__traceback__.tb_frame.f_locals['batch']", "traceback"),
        ("leaks(): functions[*].grad_fn", "graph"),
        ("leaks(): joined", "reference"),
        ("leaks(): leaves[*].grad", "reference"),
        ("leaks(): meter['total'].grad_fn", "graph"),
        ("leaks(): mixed[*]", "reference"),
        ("leaks(): names[*]", "reference"),
        ("leaks(): net.head._forward_hooks[*].__self__.seen", "reference"),
        ("leaks(): net.head.memory[*]", "reference"),
        ("leaks(): rows[*]", "view"),
        ("leaks(): tokens[*]", "view"),
        ("native code", "native"),
    ]
    (tokens,) = [finding for finding in findings if "tokens" in finding["held_by"]]
    assert "use 1.6% of their storage. Keep a .clone()" in tokens["message"] and 50 < tokens["held_entries"] <= 200


def test_the_same_with_an_old_libtorch(old_torch):
    test_each_holder_of_a_leak_is_one_finding_with_its_kind(f"{old_torch}/bin/python3")


def test_what_each_step_frees_is_not_the_holder_of_a_leak(old_torch):
    (finding,) = result("run --leaks --", f"{old_torch}/bin/python3", TENSORS, "beside_a_larger_step")["findings"]
    assert finding["held_by"] == "beside_a_larger_step(): kept[*]"


def test_no_hook_on_a_saved_tensor_runs(old_torch):
    finished = run("--json run --leaks --", f"{old_torch}/bin/python3", TENSORS, "with_hooks_on_saved_tensors")
    assert (outcome(checked(finished.stdout, finished.returncode)["results"][0]), finished.stderr) == ("leak", "")


@pytest.mark.parametrize("kind", ["no-grad", "view", "idle"])
def test_a_saving_of_tensors_holds_and_has_its_line(python, kind):
    saving = promised([python, TENSORS], kind.replace("-", "_"), kind)
    assert saving["python_stack"][0]["source"].endswith(f"# {kind}")


def test_a_graph_whose_backward_pass_was_yet_to_come_is_no_saving(old_torch):
    one = result("run --peak --", f"{old_torch}/bin/python3", TENSORS, "dies_before_backward")
    assert (outcome(one), one["peak"]["savings"]) == ("out-of-memory", [])
    assert one["peak"]["sites"][0]["held_as"] == "graph"
