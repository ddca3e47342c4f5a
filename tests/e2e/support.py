"""Runs the real executable. Every JSON report that a test sees is checked against the schema and the contract."""

import collections
import json
import os
import resource
import shlex
import subprocess
import time
from pathlib import Path

import jsonschema
import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("MEMPROBE_BINARY", ROOT / "build/bin/memprobe"))
BUILD = BINARY.parents[1]
VALIDATOR = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/report.schema.json").read_text()))
EXIT_CODES = {"pass": 0, "fail": 1, "error": 3}


def from_environment(name, what):
    if not os.environ.get(name):
        pytest.skip(f"needs {what} in {name}; scripts/test sets it")
    return os.environ[name]


def words_of(line, more):
    return [*shlex.split(line), *map(os.fsdecode, more)]


def run(line, *more, env=None, binary=BINARY, **options):
    """`line` is split as a shell would; `more` are further words, such as paths."""
    command = [binary, *words_of(line, more)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, **options)


def checked(text, exit_code):
    parsed = json.loads(text)
    VALIDATOR.validate(parsed)
    results = parsed["results"]
    assert exit_code == EXIT_CODES[parsed["status"]]
    assert +collections.Counter(parsed["counts"]) == collections.Counter(r["status"] for r in results)
    assert len({r["id"] for r in results}) == len(results)
    return parsed


def report(line, *more, **options):
    finished = run(f"--json {line}", *more, **options)
    assert finished.stdout, finished.stderr
    return checked(finished.stdout, finished.returncode)


def result(line, *more, **options):
    (only,) = report(line, *more, **options)["results"]
    return only


def outcome(one):
    """The kind of the first finding, else the status."""
    return one["findings"][0]["kind"] if one["findings"] else one["status"]


def outcomes(parsed):
    return {outcome(one) for one in parsed["results"]}


def usage_error(line, *more, **options):
    finished = run(line, *more, **options)
    assert (finished.returncode, finished.stdout) == (2, ""), finished.stderr
    return finished.stderr


def report_from_shell(command):
    env = {**os.environ, "PATH": f"{BINARY.parent}:{os.environ['PATH']}"}
    finished = subprocess.run(
        command.replace("memprobe ", "memprobe --json ", 1),
        shell=True,
        capture_output=True,
        text=True,
        env=env,
        cwd="/",
    )
    assert finished.stdout, finished.stderr
    return checked(finished.stdout, finished.returncode)


def again(one):
    """Gives a result's `reproduce` line to a real shell."""
    (only,) = report_from_shell(one["reproduce"])["results"]
    return only


def fixture_line(marker):
    """The number of the line of faulty_operators.cpp that ends in the comment `marker`."""
    lines = (ROOT / "tests/fixtures/faulty_operators.cpp").read_text().splitlines()
    return 1 + next(i for i, line in enumerate(lines) if line.endswith(f"// {marker}"))


def lines_in_fixture(stack):
    return [frame["line"] for frame in stack if frame.get("file", "").endswith("faulty_operators.cpp")]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def children_of(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def supervisor_of(pid):
    """Under `run`, the process that was started leaves the supervising to its first child."""
    return children_of(pid)[0]


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def limited(which, most):
    """The options of `run` that set a resource limit."""
    return {"preexec_fn": lambda: resource.setrlimit(which, (most, most))}
