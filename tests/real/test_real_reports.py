"""The reports of `--peak`, checked by other people's tools: MemTracker, Chromium and pprof."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from support import ROOT, run

STEPS = Path(__file__).parent / "jobs/large_steps.py"
LAYERS = ROOT / "tests/fixtures/programs/layers.py"
MIB = 2**20


@pytest.mark.parametrize(
    "scene, words",
    [
        ("trainer_steps", "gradient_checkpointing=True"),
        ("trainer_evaluation", "preprocess_logits_for_metrics"),
        ("eager_attention", 'attn_implementation="sdpa"'),
        ("timm_steps", "set_grad_checkpointing()"),
    ],
)
def test_the_first_trade_off_lowers_the_peak_by_what_it_says(watch, scene, words, record_property):
    before, after = (watch("--peak", "python", STEPS, scene, *more)[1]["peak"] for more in ([], ["changed"]))
    first = before["tradeoffs"][0]
    record_property("share", f"{first['bytes'] / (before['live_bytes'] - after['live_bytes']):.3f}")
    assert words in first["message"]
    assert first["bytes"] == pytest.approx(before["live_bytes"] - after["live_bytes"], rel=0.2)
    assert first["kind"] not in [one["kind"] for one in after["tradeoffs"]]


@pytest.mark.parametrize(
    "scene, names",
    [("tracked_timm", ["layer1", "layer2", "layer3", "layer4"]), ("tracked_transformers", ["transformer.h"])],
)
def test_the_bytes_by_module_are_those_of_memtracker(watch, env, scene, names, record_property):
    tracked = json.loads(watch("--guard tensors", "python", STEPS, scene, "changed")[0])
    modules = watch("--peak", "python", STEPS, scene)[1]["peak"]["modules"]
    for name in names:
        layers = [figures for path, figures in tracked.items() if re.fullmatch(rf"{name}\.\d+", path)]
        own = [one["roles"] for one in modules if one["name"].startswith(f"model.{name}[")]
        ours = sum(one["parameters"] for one in own), sum(one["activations"] + one["tensors"] for one in own)
        theirs = sum(one["parameters"] for one in layers), sum(one["made"] for one in layers)
        record_property(name, f"{ours[0] / theirs[0]:.3f} {ours[1] / theirs[1]:.3f}")
        assert ours == pytest.approx(theirs, rel=0.05)


@pytest.mark.parametrize(
    "scene, words",
    [("without_a_switch", "each of model.blocks[*] through torch.utils"), ("in_evaluation_mode", "and its train()")],
)
def test_checkpointing_is_worded_so_that_it_works_for_that_model(watch, scene, words):
    tradeoffs = watch("--peak", "python", STEPS, scene)[1]["peak"]["tradeoffs"]
    assert words in next(one["message"] for one in tradeoffs if one["kind"] == "checkpointing")


def test_compiled_code_leads_back_to_the_models_line(watch, tmp_path):
    peak = watch("--peak", "python", STEPS, "compiled", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "made"))[1]["peak"]
    site = next(one for one in peak["sites"] if one["role"] == "tensors")
    assert "/made/" in site["python_stack"][0]["file"] and site["module"] == "model"
    assert next(frame["source"] for frame in site["python_stack"] if frame.get("compiled")) == "hidden = self.up(x)"


DRIVER = """<script>
const graph = document.querySelector("svg.flames");
const boxes = [...graph.querySelectorAll("svg")];
const box = text => boxes.find(one => one.querySelector("text").textContent.startsWith(text));
const width = text => Math.round(box(text).width.baseVal.value);
const seen = {before: width("after head")};
box("after head").dispatchEvent(new Event("click"));
Object.assign(seen, {zoomed: width("after head"), beside: width("outside any module")});
box("all").dispatchEvent(new Event("click"));
const search = document.querySelector("input");
search.value = "After Head";
search.dispatchEvent(new Event("input"));
Object.assign(seen, {after: width("after head"), found: document.querySelector("output").textContent});
seen.injected = document.querySelectorAll("img").length;
seen.requests = performance.getEntriesByType("resource").length;
document.body.textContent = JSON.stringify(seen);
</script>"""


def test_the_flame_graph_zooms_and_is_searched_in_a_browser(env, tmp_path):
    script = tmp_path / "<img src=x>.py"
    script.write_text(LAYERS.read_text().replace("# step", "# </script><img src=x>"))
    run("run --peak --format html --output peak.html -- python", script, "large_loss", env=env, cwd=tmp_path)
    page = tmp_path / "peak.html"
    page.write_text(page.read_text().replace("</body>", DRIVER + "</body>"))
    browser = (
        "chromium",
        "--headless",
        "--no-sandbox",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}",
    )
    shown = subprocess.run([*browser, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(re.search(r"<body>(\{.*\})", shown)[1])
    assert seen["before"] == seen["after"] < seen["zoomed"] == 980
    assert seen["found"].startswith("384.") and (seen["beside"], seen["injected"], seen["requests"]) == (0, 0, 0)


def flat_bytes(profile, *options):
    command = "go", "tool", "pprof", "-top", "-unit=B", "-nodefraction=0", *options, profile
    rows = re.findall(r"^ *(\d+)B +\S+ +\S+ +\S+ +\S+ +(.*)$", subprocess.check_output(command, text=True), re.M)
    return {name: int(size) for size, name in rows}


def test_pprof_opens_a_peak_a_leak_and_a_look(env, tmp_path):
    profile = tmp_path / "memory.pb.gz"
    run("run --peak --format pprof --output", profile, "--", "python", LAYERS, "large_loss", env=env)
    assert flat_bytes(profile)["backward of log_softmax"] == 128 * MIB
    assert sum(flat_bytes(profile, "-tagfocus=module=after net.head").values()) == pytest.approx(384 * MIB, rel=0.01)
    run("run --leaks --format pprof --output", profile, "--", "python", LAYERS, "pack_hook", env=env)
    assert sum(flat_bytes(profile).values()) == pytest.approx(300 * (256 + 8) * 1024, rel=0.2)
    command = "python3", "-c", "kept = b'1' * 2**25; print(flush=True); input()"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        run(f"inspect {job.pid} --format pprof --output", profile)
        job.communicate(b"\n")
    assert flat_bytes(profile)["kept"] == pytest.approx(32 * MIB, rel=0.01)
