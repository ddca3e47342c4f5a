"""Each format is read by its real consumer, with a path and a message that are as awkward as they can be."""

import contextlib
import html.parser
import json
import os
import pty
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request
import xml.etree.ElementTree

import junitparser
import pytest
from support import BINARY, ROOT, run, wait_until

AWKWARD = os.fsdecode(b"a\"b'<&>\\\n\x1b[31m\xff\xef\xbf\xbf.so")


def tool(name):
    if not shutil.which(name):
        pytest.skip(f"needs {name}; scripts/test installs it")
    return name


@pytest.fixture
def mixed(tmp_path):
    """Runs a plan that gives a pass, a fail, a skip and an error."""
    plan = (
        "align --allocator malloc\nalign --allocator malloc --malloc jemalloc\nalign --allocator device\ntopk --k 1\n"
    )
    env = {"MEMPROBE_TORCH": str(tmp_path / AWKWARD), "SLURMD_NODENAME": AWKWARD}
    return lambda form, *more: run(f"check - --format {form}", *more, input=plan, env=env).stdout


def test_jq_reads_one_result_a_line(mixed):
    lines = mixed("jsonl")
    program = "[.schema, .status, (.host | length > 0), (.started | length)]"
    read = subprocess.check_output([tool("jq"), "-c", program], input=lines, text=True)
    assert [json.loads(line) for line in read.splitlines()] == [
        [1, s, True, 20] for s in ("pass", "fail", "skip", "error")
    ]
    assert lines.count("\n") == 4


def test_a_line_is_printed_as_its_result_ends(python, faulty):
    command = [BINARY, "check", "-", "--format", "jsonl", *faulty]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdin.write("pin --size 4k\nop faulty::run f32:1 hang --timeout 600\n")
        process.stdin.close()
        assert json.loads(process.stdout.readline())["probe"] == "pin"
        assert process.poll() is None
        process.terminate()


def test_a_junit_parser_keeps_failures_errors_and_skips_apart(mixed):
    text = mixed("junit").encode()
    # junit-10.xsd, which Jenkins checks, allows no others.
    assert set(xml.etree.ElementTree.fromstring(text).attrib) == {"name", "time", "tests", "failures", "errors"}
    suites = junitparser.JUnitXml.fromstring(text)
    cases = [case for suite in suites for case in suite]
    assert (suites.tests, suites.failures, suites.errors, sum(suite.skipped for suite in suites)) == (4, 1, 1, 1)
    assert [[type(r).__name__ for r in case.result] for case in cases] == [[], ["Failure"], ["Skipped"], ["Error"]]
    assert len({case.name for case in cases}) == 4
    assert "a\"b'<&>\\\\x0a\\x1b[31m\\xff" in cases[3].result[0].message


class Page(html.parser.HTMLParser):
    """The text under each tag, as a browser would read it, and the names of all attributes."""

    def __init__(self, text):
        super().__init__()
        self.texts, self.attributes, self.tag = {}, set(), None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tag = tag
        self.texts.setdefault(tag, []).append("")
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        if self.tag:
            self.texts[self.tag][-1] += data.strip()


def test_the_page_groups_results_and_needs_no_other_file(mixed):
    text = mixed("html")
    page = Page(text)
    assert page.texts["h1"] == ["memprobe: fail"]
    assert page.texts["h2"] == ["misaligned", "1 failed", "1 not checked", "1 skipped", "1 passed", "Platform"]
    assert any("a\"b'<&>" in paragraph for paragraph in page.texts["p"])
    assert not {"script", "link"} & set(page.texts) and not {"src", "href"} & page.attributes and "url(" not in text


def test_markup_in_a_users_text_stays_text(tmp_path):
    markup = "<img src=x><script>alert(1)</script>"
    for host in markup, "n2":
        run("align --json --output", tmp_path / f"{len(host)}.json", env={"SLURMD_NODENAME": host})
    for words in ("compare --format html", tmp_path), ("run --format html -- true", markup):
        texts = Page(run(*words).stdout).texts
        assert not {"img", "script"} & set(texts) and any(markup in "".join(parts) for parts in texts.values())


def test_the_page_plots_live_and_resident_memory(python):
    page = Page(run("run --leaks --format html --", python, ROOT / "docs/grow.py").stdout)
    plots = [f"The {name} memory of the main process" for name in ("live", "resident")]
    assert (len(page.texts["polyline"]), page.texts["h2"][:3]) == (2, [*plots, "leak"])


def test_promtool_accepts_the_metrics_and_the_alert_rules(mixed):
    subprocess.run([tool("promtool"), "check", "metrics"], input=mixed("prometheus"), text=True, check=True)
    subprocess.run(["promtool", "test", "rules", "alerts_test.yml"], cwd=ROOT / "deploy/prometheus", check=True)


@contextlib.contextmanager
def serving(name, *flags):
    """Gives the address of a server of ours on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with subprocess.Popen([tool(name), f"--web.listen-address={address}", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            yield address
        finally:
            server.terminate()


def answer_to(address, query):
    """The series as pairs of labels and value; none while the server is starting."""
    url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    try:
        answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url))
    except OSError:
        return []
    return [(one["metric"], float(one["value"][1])) for one in answer["data"]["result"]]


def test_node_exporter_serves_each_report_of_a_node_and_the_dashboard_shows_them(mixed, python, tmp_path):
    run("align --size 2 --format prometheus --output", tmp_path / "a-{host}.prom", env={"SLURMD_NODENAME": "n1"})
    mixed("prometheus", "--output", tmp_path / "mixed.prom")
    killed = tmp_path / "job.prom"
    job = """import sys, torch
while "job_bytes" not in (text := open(sys.argv[1]).read()): torch.ones(9)
print(text)"""
    killed.touch()
    killed.write_text(
        run("run --leaks --every 0.2 --format prometheus --output", killed, "--", python, "-c", job, killed).stdout
    )
    flags = "--collector.disable-defaults", "--collector.textfile", f"--collector.textfile.directory={tmp_path}"
    with serving("prometheus-node-exporter", *flags) as exporter:
        scraping = {"job_name": "node", "scrape_interval": "1s", "static_configs": [{"targets": [exporter]}]}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scraping]}))
        flags = f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"
        with serving("prometheus", *flags) as address:
            wait_until(lambda: answer_to(address, "memprobe_success"))
            successes = {labels["report"]: value for labels, value in answer_to(address, "memprobe_success")}
            assert successes == {"a-n1": 1, "mixed": 0, "job": 0}
            assert not answer_to(address, "memprobe_without_torch == 1")
            panels = json.loads((ROOT / "deploy/grafana/memprobe.json").read_text())["panels"]
            shown = {
                one["title"]: answer_to(address, one["targets"][0]["expr"].replace("$instance", ".+")) for one in panels
            }
    assert [shown[one["title"]][0][1] for one in panels if one["type"] == "stat"] == [1, 0, 0, 0]
    assert [(labels["report"], labels["kind"]) for labels, _ in shown["Findings"]] == [("mixed", "misaligned")]
    assert [title for title, series in shown.items() if not series] in ([], ["Steady growth"])


def test_systemd_accepts_the_units(tmp_path):
    for unit in (ROOT / "deploy/systemd").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("ExecStart=memprobe", f'ExecStart="{BINARY}"'))
    subprocess.run([tool("systemd-analyze"), "verify", "--man=no", *tmp_path.iterdir()], check=True)


def on_terminal(line, stream, **env):
    ours, theirs = pty.openpty()
    streams = {"stdout": subprocess.DEVNULL, stream: theirs}
    subprocess.run([BINARY, *line.split()], env={**os.environ, "TERM": "xterm", "NO_COLOR": "", **env}, **streams)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        return terminal.read(65536)


def test_colour_and_progress_are_for_terminals_only(mixed):
    assert b"\x1b[32mpass" in on_terminal("pin --size 4k", "stdout")
    assert b"\x1b" not in on_terminal("pin --size 4k", "stdout", NO_COLOR="1")
    assert b"\x1b" not in on_terminal("pin --size 4k --json", "stdout")
    assert b"8/8 cases" in on_terminal("align --size 2", "stderr")
    assert run("align --size 2").stderr == ""
    assert "\x1b" not in mixed("text")


@pytest.mark.parametrize("form", ["text", "jsonl"])
def test_a_closed_pipe_is_met_in_silence(form):
    reader, writer = os.pipe()
    os.close(reader)
    finished = subprocess.run([BINARY, "align", "--format", form], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (0, b"")
