import itertools
import json

import pytest
from support import ROOT, run, usage_error


def node(name, form="json", probe="align --size 2", **env):
    return run(f"{probe} --format {form}", env={"SLURMD_NODENAME": name, **env}).stdout


def rack(form="json"):
    return [node("a", form), node("b", form, LD_PRELOAD="libjemalloc.so.2"), node("c", form)]


def compare(*words, **options):
    finished = run("compare --json", *words, **options)
    parsed = json.loads(finished.stdout)
    assert finished.returncode == {"pass": 0, "fail": 1, "error": 3}[parsed["status"]]
    return parsed


def hosts(parsed):
    return [group["hosts"] for group in parsed["groups"]]


def labelled(reports):
    """As srun --label gives them: interleaved, and with log lines between."""
    rows = itertools.zip_longest(*(report.splitlines() for report in reports))
    lines = (f"{task:2}: {line}\nsrun: error: task {task} {{" for row in rows for task, line in enumerate(row) if line)
    return "\n".join(lines)


SHAPES = {
    "one after another": "".join,
    "compact, on one line": lambda reports: "".join(
        json.dumps(json.loads(r)) if r.startswith("{\n") else r.replace("\n", "") for r in reports
    ),
    "with logs": lambda reports: 'starting {now}\n{"level": "info"}\n'.join(reports),
    "crlf": lambda reports: "\ufeff" + "".join(reports).replace("\n", "\r\n"),
    "cr": lambda reports: "".join(reports).replace("\n", "\r"),
    "labelled": labelled,
    "pdsh": lambda reports: "".join(
        f"gpu-{i}.rack: {line}\n" for i, r in enumerate(reports) for line in r.splitlines()
    ),
}


@pytest.mark.parametrize("form", ["json", "jsonl"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_odd_node_is_singled_out_with_the_fact_that_explains_it(form, shape):
    parsed = compare("-", input=SHAPES[shape](rack(form)))
    assert (parsed["status"], hosts(parsed)) == ("fail", [["a", "c"], ["b"]])
    odd = parsed["groups"][1]
    assert {fact["fact"] for fact in odd["platform"]} == {"malloc", "ld_preload"}
    assert {(d["outcome"], d["most"]) for d in odd["differences"]} == {("fail (misaligned)", "pass")}


def test_a_folder_of_mixed_files_and_one_hosts_probes_count_together(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.json").write_text(node("a"), encoding="utf-16")
    (tmp_path / "deep/a-pin.out").write_text(node("a", probe="pin --size 4k"))
    (tmp_path / "b.jsonl").write_text(node("b", "jsonl") + node("b", "jsonl", "pin --size 4k"))
    (tmp_path / "README").write_text("reports")
    parsed = compare(tmp_path)
    assert (parsed["status"], hosts(parsed), parsed["groups"][0]["results"]) == ("pass", [["a", "b"]], 9)
    assert "all 2 hosts agree" in run("compare", tmp_path).stdout


@pytest.mark.parametrize("form", ["json", "jsonl"])
@pytest.mark.parametrize("glue", ["\n", ""])
def test_a_report_that_is_cut_off_anywhere_is_named_and_its_neighbours_are_kept(form, glue):
    first, cut, last = rack(form)
    for length in range(1, len(cut) - 2, 97):
        if not cut[:length].rstrip().endswith('"}}'):
            parsed = compare("-", input=first + cut[:length] + glue + last)
            assert parsed["status"] == "error", length
            assert parsed["unreadable"][0].startswith("stdin:")
            assert hosts(parsed)[0] == ["a", "c"], length


def test_an_empty_or_newer_report_is_never_dropped(tmp_path):
    (tmp_path / "a.json").write_text(node("a"))
    (tmp_path / "empty.json").touch()
    (tmp_path / "newer.json").write_text(node("n").replace('"schema": 1', '"schema": 2'))
    assert [line.split("/")[-1].split(":")[0] for line in compare(tmp_path)["unreadable"]] == [
        "empty.json",
        "newer.json",
    ]
    assert "does not exist" in usage_error("compare", tmp_path / "gone.json")


def test_a_baseline_shows_new_fixed_and_missing(tmp_path):
    good, bad, _ = rack()
    for name, text in {"good": good, "bad": bad, "less": node("a", probe="align --size 2 --allocator malloc")}.items():
        (tmp_path / name).write_text(text)

    def changes(now, then):
        parsed = compare(tmp_path / now, "--baseline", tmp_path / then)
        return parsed["status"], *(len(parsed["groups"][0][kind]) for kind in ("new", "fixed", "missing"))

    assert changes("good", "good") == changes("bad", "bad") == changes("good", "less") == ("pass", 0, 0, 0)
    assert changes("bad", "good") == ("fail", 4, 0, 0)
    assert changes("good", "bad") == ("pass", 0, 4, 0)
    assert changes("less", "good") == ("fail", 0, 0, 7)


@pytest.mark.parametrize("saved", ["0.1.0.json", "0.1.0.jsonl"])
def test_what_a_release_saved_still_opens_and_names_the_same_cases(saved):
    folder = ROOT / "tests/data/saved"
    now = run("check --json", folder / "0.1.0.plan").stdout
    assert compare(folder / saved)["groups"][0]["results"] == 3
    assert compare("-", "--baseline", folder / saved, input=now)["status"] == "pass"


def test_two_runs_of_one_host_in_one_second_stay_apart():
    runs = [node("a", "jsonl"), node("a", "jsonl", LD_PRELOAD="libjemalloc.so.2")]
    lines = (json.dumps({**json.loads(line), "started": "2026-01-01T00:00:00Z"}) for line in "".join(runs).splitlines())
    assert hosts(compare("-", input="\n".join(lines))) == [["a"], ["a (stdin:9)"]]
