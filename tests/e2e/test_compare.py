import gzip
import itertools
import json
import resource

import pytest
from support import ROOT, limited, run, usage_error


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
@pytest.mark.quick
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


def prefixed(prefix):
    return lambda report: "".join(prefix + line for line in report.splitlines(keepends=True)).encode()


DISGUISES = {
    "timestamps": prefixed("2026-01-02T03:04:05.000000001Z "),
    "user": prefixed("root@n3: "),
    "ansible": prefixed("[n3] out| "),
    "docker": lambda report: "".join(json.dumps({"log": line}) + "\n" for line in report.splitlines()).encode(),
    "wrapped": lambda report: json.dumps({"node": "n3", "report": json.loads(report)}).encode(),
    "python": lambda report: repr(json.loads(report)).encode(),
    "gzip": lambda report: gzip.compress(report.encode(), mtime=0),
    "first lines": lambda report: prefixed("> ")(report)[:22],
}


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("place", ["log", "folder"])
def test_a_report_that_is_passed_over_is_named_and_is_not_green(tmp_path, disguise, place):
    third = DISGUISES[disguise](node("n3", LD_PRELOAD="libjemalloc.so.2"))
    files = {"n1.json": node("n1").encode(), "n3.out": third, "n2.json": node("n2").encode()}
    for name, content in files.items() if place == "folder" else [("n3.out", b"\n".join(files.values()))]:
        (tmp_path / name).write_bytes(content)
    parsed = compare(tmp_path)
    assert (parsed["status"], hosts(parsed)) == ("error", [["n1", "n2"]])
    (problem,) = parsed["unreadable"]
    assert "n3.out:" in problem
    assert "all 2 hosts" not in run("compare", tmp_path).stdout


@pytest.mark.parametrize(
    ("name", "content", "status"),
    [
        ("n1.log", b"memprobe: building the adapter", "pass"),
        ("n1.json.err", b"warning", "pass"),
        ("n2/stderr.txt", b"warning", "pass"),
        ("n3.err", b"", "pass"),
        (".n3.json.swp", b"\0", "pass"),
        (".git/config", b"[core]", "pass"),
        ("n3.log", b"memprobe: command not found", "error"),
        ("n1.n3.log", b"Killed", "error"),
        ("n1.log", b'> "schema": 1,\n> "host": "n3",', "error"),
        ("n1.json.gz", b"\x1f\x8b\x08\0", "error"),
        ("README", b"reports", "error"),
    ],
)
def test_every_other_file_in_a_folder_is_named(tmp_path, name, content, status):
    for path, written in {"n1.json": node("n1").encode(), "n2/report.json": node("n2").encode(), name: content}.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(written)
    parsed = compare(tmp_path)
    assert parsed["status"] == status
    assert name in parsed["passed_over" if status == "pass" else "unreadable"][0]
    assert name in run("compare", tmp_path).stdout


def test_a_fleet_that_checked_nothing_is_not_green():
    finished = run("compare -", input="".join(node(name, probe="topk --torch /nonexistent") for name in "ab"))
    assert finished.returncode == 3
    assert finished.stdout.splitlines()[-1].startswith("nothing was checked on 2 hosts")


def test_a_failure_that_all_hosts_share_is_named_last_and_fails_only_under_strict():
    reports = "".join(node(name, probe="align --allocator malloc --malloc jemalloc") for name in "ab")
    finished = run("compare -", input=reports)
    assert finished.returncode == 0
    assert finished.stdout.endswith("1 case fails on every host: align/cpu/allocator=malloc,size=2,alignment=16\n")
    assert compare("--strict", input=reports)["status"] == "fail"
    assert compare("--strict", input=node("a") + node("b"))["status"] == "pass"
    assert compare("--strict", input=node("a", probe="align --allocator malloc,device"))["status"] == "error"


@pytest.mark.parametrize("weaker", ["--sanitizer none", "--ignore uninitialized", "--expect uninitialized"])
def test_a_pass_under_fewer_checks_is_never_fixed(python, tmp_path, weaker):
    call = "op aten::_pad_circular f64:1x2x2x2 [2,0,-1,2] "
    (tmp_path / "failing").write_text(node("a", probe=call))
    (tmp_path / "weak").write_text(node("a", probe=call + weaker))
    parsed = compare(tmp_path / "weak", "--baseline", tmp_path / "failing")
    assert (parsed["status"], parsed["groups"][0]["fixed"], len(parsed["groups"][0]["missing"])) == ("fail", [], 1)
    assert compare(tmp_path / "weak", "--baseline", tmp_path / "weak")["status"] == "pass"


def test_a_host_that_passed_under_fewer_checks_is_set_apart(python):
    reports = [node("a", probe="topk --k 1"), node("b", probe="topk --k 1 --sanitizer none")]
    parsed = compare("-", input="".join(reports) + node("c", "jsonl", "topk --k 1"))
    assert hosts(parsed) == [["a", "c"], ["b"]]
    assert "without canaries, fill-pattern, guard-pages" in parsed["groups"][1]["differences"][0]["outcome"]


@pytest.mark.parametrize(
    ("wanted", "names", "count"),
    [("2", [], 0), ("3", [], 1), ("a,b", [], 0), ("a.rack\nb.rack\n", [], 0), ("a,c,d", ["c", "d"], 2)],
)
def test_hosts_that_did_not_report_are_named(wanted, names, count):
    parsed = compare("-", "--hosts", wanted, input=node("a") + node("a") + node("b.rack"))
    assert (parsed["missing_hosts"], parsed["missing_host_count"]) == (names, count)
    assert parsed["status"] == ("error" if count else "pass")


def test_other_versions_are_remarked_on_and_change_no_exit_code():
    other = json.loads(node("b"))
    other["version"], other["platform"]["torch"] = "9.9.9", "2.6.0"
    parsed = compare("-", input=node("a").replace('"torch": null', '"torch": "2.13.0"') + json.dumps(other))
    assert parsed["status"] == "pass"
    assert ["2.13.0 on a; 2.6.0 on b" in parsed["remarks"][0], "9.9.9 on b" in parsed["remarks"][1]] == [True, True]


def test_an_odd_host_comes_with_its_findings_message_and_the_limits_that_differ(tmp_path):
    odd = run(
        "align --size 2 --json",
        env={"SLURMD_NODENAME": "b", "LD_PRELOAD": "libjemalloc.so.2"},
        **limited(resource.RLIMIT_MEMLOCK, 4096),
    ).stdout
    reports = node("a") + odd + node("c")
    group = compare(input=reports)["groups"][1]
    messages = {one["id"]: one["findings"][0]["message"] for one in json.loads(odd)["results"] if one["findings"]}
    assert {one["id"]: one["message"] for one in group["differences"]} == messages != {}
    assert [one["value"] for one in group["platform"] if one["fact"] == "ulimit -l"] == ["4.00 KiB"]
    assert all(message in run("compare", input=reports).stdout for message in messages.values())


def test_what_could_not_be_read_is_not_called_no_worse_than_the_baseline(tmp_path):
    (tmp_path / "base.json").write_text(node("a"))
    for reports, code in [(node("a"), 0), (node("a") + node("b")[:200], 3), (node("b")[:200], 3)]:
        finished = run("compare --baseline", tmp_path / "base.json", input=reports)
        assert (finished.returncode, "no worse" in finished.stdout) == (code, code == 0)
