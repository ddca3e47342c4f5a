"""What `run` says of a job's modules, phases, libraries and trade-offs."""

import gzip
import json
import re
import shutil

import pytest
from support import ROOT, checked, result, run, usage_error

PROGRAMS = ROOT / "tests/fixtures/programs"
LAYERS = PROGRAMS / "layers.py"
MIB = 2**20


def peak_of(python, scene):
    return result("run --peak --", python, LAYERS, scene)["peak"]


def mebibytes(peak, role):
    return {one["name"]: round(one["roles"][role] / MIB) for one in peak["modules"] if one["roles"][role] >= MIB / 2}


@pytest.mark.quick
def test_a_loss_comes_after_the_head_and_its_backward_pass_leads_to_its_line(python):
    peak = peak_of(python, "large_loss")
    assert (peak["phase"], peak["step"]) == ("backward", 2)
    assert mebibytes(peak, "tensors") == {"after net.head": 256}
    activations = mebibytes(peak, "activations")
    assert (activations["after net.head"], activations["net.blocks[*]"]) == (128, 16)
    assert [mebibytes(peak, role) for role in ("parameters", "gradients", "optimizer")] == 3 * [{"net.head": 1}]
    backward = [site for site in peak["sites"] if site["bytes"] > 100 * MIB and site.get("phase") == "backward"]
    assert {site["operator"] for site in backward} == {"log_softmax", "nll_loss"}
    assert not any("held_by" in site for site in backward)
    assert {site["forward_stack"][0]["function"] for site in backward} == {"cross_entropy"}
    text = run("run --peak --", python, LAYERS, "large_loss").stderr
    assert "live in the backward pass of step 2" in text and "_engine_run_backward" not in text
    assert re.search(
        r"256 MiB  tensors +after net.head, backward of cross_entropy, 2 tensors, up to f32 4096x8192", text
    )


def test_like_layers_are_folded_unless_one_stands_out(python, old_torch):
    for one in (python, f"{old_torch}/bin/python"):
        activations = mebibytes(peak_of(one, "one_wide_block"), "activations")
        assert (activations["net.blocks[2]"], activations["net.blocks[*]"]) == (64, 8)


def test_parameters_belong_to_their_modules_though_none_ran_when_they_were_made(python):
    peak = peak_of(python, "loading")
    assert peak["phase"] == "loading" and "step" not in peak
    assert peak["modules"][0]["name"] == "net.large" and peak["modules"][0]["class"] == "Linear"


def test_an_array_has_its_dtype_and_shape(python):
    (site,) = [site for site in peak_of(python, "array")["sites"] if site.get("held_by") == "array(): table"]
    assert (site["dtype"], site["shape"]) == ("i32", [4096, 2048])


def test_a_cache_and_a_closure_go_by_their_functions(python):
    holder = peak_of(python, "cached_method")["held_at_end"][0]
    assert holder["held_by"].endswith("Detector.anchors, whose key is self")
    (saving,) = peak_of(python, "recursive_closure")["savings"]
    assert saving["held_by"] == "the closure recursive_closure.flatten.walk, which refers to itself"


def test_a_graph_that_holds_itself_is_told_by_its_pack_hook(python):
    (finding,) = result("run --leaks --", python, LAYERS, "pack_hook")["findings"]
    assert finding["held_by"].endswith("the pack hook pack_hook.as_it_is") and "detach()" in finding["message"]
    assert result("run --leaks --", python, LAYERS, "pack_hook", "clean")["status"] == "pass"


def test_a_fault_names_its_tensor(python):
    buffer = result("run --unset --", python, LAYERS, "unset_head")["findings"][0]["buffer"]
    assert (buffer["variable"], buffer["dtype"], buffer["shape"]) == ("unset_head(): net.head.weight", "f32", [5, 32])


@pytest.mark.parametrize("mode", ["", "--peak"])
def test_a_tensor_whose_address_does_not_suit_its_dtype_gets_a_note(python, mode):
    def notes(*more):
        one = result(f"run {mode} --", python, LAYERS, "unpadded_header", *more)
        assert one["status"] == "pass"
        return [note for note in one["notes"] if "safetensors" in note]

    (note,) = notes()
    assert re.match(r"a tensor of f32 that was made at \S+layers.py:\d+ lies 2 bytes past a multiple of 4", note)
    assert not notes("clean")


LIVE = "peak_live_bytes"
TRADEOFFS = {
    "foreach": ("foreach", "foreach=False", LIVE),
    "checkpointing": ("checkpointing", "each of blocks[*] through torch.utils.checkpoint", LIVE),
    "attention": ("attention", "scaled_dot_product_attention", LIVE),
    "attention_module": ("attention", "need_weights=False", LIVE),
    "gathered": ("gathered", "before gathered(): outputs keeps them", LIVE),
    "prefetch": ("prefetch", "prefetch_factor=1, in place of 9", "peak_job_bytes"),
}


def tradeoffs_of(one):
    """Whether malloc has kept much is up to chance here."""
    return [tradeoff for tradeoff in one["peak"]["tradeoffs"] if tradeoff["kind"] != "allocator"]


@pytest.mark.parametrize("scene", TRADEOFFS)
def test_a_trade_off_lowers_its_figure_by_what_it_says_and_is_then_gone(python, scene):
    kind, words, metric = TRADEOFFS[scene]
    command, env = (python, PROGRAMS / "tradeoffs.py", scene), {"MALLOC_MMAP_THRESHOLD_": "65536"}
    before, after = (result("run --peak --", *command, *more, env=env) for more in ([], ["changed"]))
    (tradeoff,) = tradeoffs_of(before)
    assert tradeoff["kind"] == kind and words in tradeoff["message"]
    assert tradeoff["bytes"] == pytest.approx(before["metrics"][metric] - after["metrics"][metric], rel=0.2)
    assert not tradeoffs_of(after)


def test_no_fused_attention_is_offered_where_it_would_make_the_same_tensors(python):
    assert not tradeoffs_of(result("run --peak --", python, PROGRAMS / "tradeoffs.py", "attention_with_dropout"))


LIBRARY = """import functools, torch
def timed(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper
def pad(size):
    return torch.ones(size)
@timed
def evaluate(kept, size):
    kept.append(pad(size))
"""
MAIN = """import sys, helpers
kept = []
for _ in range(int(sys.argv[1])):
    helpers.evaluate(kept, int(sys.argv[2]))
"""


@pytest.fixture
def installed(tmp_path):
    """The options under which the packages `acme` and `helpers` are installed."""
    for name, text in {"acme/__main__.py": MAIN, "helpers/__init__.py": LIBRARY}.items():
        (tmp_path / "site-packages" / name).parent.mkdir(parents=True)
        (tmp_path / "site-packages" / name).write_text(text)
    return {"env": {"PYTHONPATH": str(tmp_path / "site-packages")}, "cwd": tmp_path}


def own_files(site):
    return {frame["file"].split("site-packages/")[1] for frame in site["python_stack"] if frame.get("own")}


def largest_tensors(one):
    return next(site for site in one["peak"]["sites"] if site["role"] == "tensors")


def test_the_package_that_is_started_is_the_users_and_the_library_below_it_is_shown(python, installed):
    text = run("run --peak --budget 1MiB --", python, "-m", "acme", "4", str(2**24), **installed).stderr
    finding = """
    at acme/__main__.py:4  helpers.evaluate(kept, int(sys.argv[2]))
    inside helpers/__init__.py:8 in pad  return torch.ones(size)
      from evaluate
"""
    assert finding in text and "allocated in" not in text and "wrapper" not in text and "still held" not in text
    one = result("run --peak --source helpers --", python, "-m", "acme", "1", str(2**24), **installed)
    assert own_files(largest_tensors(one)) == {"acme/__main__.py", "helpers/__init__.py"}
    assert "top-level package" in usage_error("run --source scikit-learn -- true")


def test_a_package_that_runs_the_users_script_is_not_theirs(python, installed, tmp_path):
    (tmp_path / "site-packages/acme/__main__.py").write_text("import runpy\nrunpy.run_path('job.py')\n")
    (tmp_path / "job.py").write_text(MAIN)
    assert not own_files(largest_tensors(result("run --peak --", python, "-m", "acme", "1", str(2**24), **installed)))


def test_a_baseline_from_before_the_package_was_the_users_still_matches(python, installed, tmp_path):
    command = python, "-m", "acme", "400", str(2**15)
    finished = run("run --leaks --peak --json --", *command, **installed)
    assert checked(finished.stdout, finished.returncode)["results"][0]["findings"]

    def as_before(entry):
        if "file" in entry and "function" in entry:
            return {key: value for key, value in entry.items() if key not in ("own", "source")}
        return {key: value for key, value in entry.items() if key not in ("held_by", "module") or "function" in entry}

    (tmp_path / "old.json").write_text(json.dumps(json.loads(finished.stdout, object_hook=as_before)))
    one = result("run --leaks --peak --baseline old.json --", *command, **installed)
    assert one["status"] == "pass" and one["expected_findings"] and largest_tensors(one)["change_bytes"] == 0


def test_a_profile_is_for_what_has_sizes(python, tmp_path):
    assert (
        run("run --peak --format pprof --output peak.pb.gz --", python, LAYERS, "array", cwd=tmp_path).returncode == 0
    )
    profile = gzip.decompress((tmp_path / "peak.pb.gz").read_bytes())
    assert b"inuse_space" in profile and b"layers.py:array" in profile
    assert "needs --peak or --leaks" in usage_error("run --format pprof --", shutil.which("true"))
    assert "not align" in usage_error("align --format pprof")
