"""The plugin, on suites that stand on the double of libc10. test_release.py uses it from the wheel, with torch."""

import json
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from guests import build_guests
from support import BINARY, ROOT, VALIDATOR, report_from_shell, result

pytestmark = pytest.mark.quick
PYTHON = os.environ.get("MEMPROBE_TEST_PYTEST_PYTHON", sys.executable)
LIBRARY = """import functools, linecache, numpy
weights = numpy.ones(100 * 2**20, "u1")
@functools.lru_cache(None)
def table():
    linecache.cache["generated"] = 0, None, [f"line {number}" for number in range(50_000)], "generated"
    return numpy.ones(5 * 2**20, "u1")
"""
STOPS = """import pytest
@pytest.fixture(scope="session")
def database():
    yield
    raise OSError("cannot close")
def test_first(database): assert False
def test_second(database): pass
"""


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    return build_guests(tmp_path_factory.mktemp("guests"), [])


@pytest.fixture
def suite(guests, tmp_path, monkeypatch):
    """Runs pytest, and gives each test's element of its JUnit file as `cases`."""
    shutil.copytree(ROOT / "tests/fixtures/suite", tmp_path, dirs_exist_ok=True)
    (tmp_path / "site-packages").mkdir()
    for name in "library", "other_library":
        (tmp_path / f"site-packages/{name}.py").write_text(LIBRARY)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.setenv("GUESTS", str(guests))
    monkeypatch.setenv("PYTEST_PLUGINS", "torch_memprobe.plugin")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/python:{tmp_path}/site-packages")
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(guests / "compiled"))
    monkeypatch.setenv("PATH", f"{BINARY.parent}:{os.environ['PATH']}")

    def run(words, **options):
        command = [PYTHON, "-m", "pytest", "--junitxml=junit.xml", *words.split()]
        finished = subprocess.run(command, capture_output=True, text=True, **options)
        tree = ElementTree.parse("junit.xml").iter("testcase") if os.path.exists("junit.xml") else []
        finished.cases = {case.get("name"): case for case in tree}
        return finished

    return run


def failures(finished):
    assert [name for name, case in finished.cases.items() if case.find("error") is not None] == []
    return {
        name: case.find("failure").text for name, case in finished.cases.items() if case.find("failure") is not None
    }


@pytest.mark.parametrize("workers", ["", "-n 2"])
def test_each_test_that_meets_a_fault_fails_and_no_other(suite, workers):
    finished = suite(f"--memprobe faults.py {workers}")
    failed = failures(finished)
    assert (finished.returncode, len(finished.cases)) == (1, 18)
    assert set(failed) == {name for name in finished.cases if "1" in name}
    assert all(text.startswith("out-of-bounds-") for text in failed.values())
    assert "at tensors.py:15  ctypes.string_at(" in failed["test_call[1]"]
    assert "out-of-bounds" not in finished.stderr


def test_selecting_and_last_failed_and_pytests_own_exit_codes(suite):
    assert suite("--memprobe faults.py -k test_call").returncode == 1
    assert list(suite("--memprobe faults.py --lf").cases) == ["test_call[1]"]
    assert [suite(f"--memprobe faults.py -k {words}").returncode for words in ("0", "nothing")] == [0, 5]


def test_the_debugger_has_the_streams(suite, tmp_path):
    (tmp_path / "stops.py").write_text("import tensors\ndef test():\n    answer = 6\n    assert not answer\n")
    finished = suite("--memprobe --pdb stops.py", input="p answer * 7\ncontinue\n")
    assert (finished.returncode, "(Pdb) 42" in finished.stdout) == (1, True)


def test_a_fault_outside_any_test_or_a_run_that_was_not_watched_fails_the_session(suite, tmp_path):
    finished = suite("--memprobe faults.py -k 0", env={**os.environ, "AT_IMPORT": "1"})
    assert (finished.returncode, failures(finished), "out-of-bounds-read" in finished.stderr) == (1, {}, True)
    (tmp_path / "plain.py").write_text("def test():\n    pass\n")
    for mode in "--memprobe", "--memprobe-memory":
        finished = suite(f"{mode} plain.py")
        assert (finished.returncode, "nothing was watched" in finished.stderr) == (3, True)


def test_a_crash_that_ends_pytest_names_its_test(suite, tmp_path):
    (tmp_path / "dies.py").write_text("import ctypes, tensors\ndef test_null():\n    ctypes.string_at(8, 8)\n")
    finished = suite("--memprobe dies.py")
    assert (finished.returncode, "test dies.py::test_null" in finished.stderr) == (1, True)


def test_an_output_is_a_baseline_that_excuses_only_its_faults(suite, tmp_path):
    suite("--memprobe --memprobe-output known.json faults.py -k test_call")
    VALIDATOR.validate(json.loads((tmp_path / "known.json").read_text()))
    assert suite("--memprobe --memprobe-baseline known.json faults.py -k test_call").returncode == 0
    assert list(failures(suite("--memprobe --memprobe-baseline known.json faults.py -k before"))) == [
        "test_write_before_a_block_that_is_kept[1]"
    ]
    assert suite("--memprobe --memprobe-baseline missing.json faults.py").returncode == 2


@pytest.mark.parametrize("workers", ["", "-n 2"])
def test_each_test_above_a_limit_fails_with_its_line_and_its_holder(suite, workers, tmp_path):
    finished = suite(f"--memprobe-memory --memprobe-output report.json memory.py {workers}")
    failed = {name: " ".join(text.split()) for name, text in failures(finished).items()}
    assert (finished.returncode, set(failed)) == (1, {name for name in finished.cases if name.endswith("_over")})
    for name, parts in {
        "test_spike_over": [
            "over-budget: the test's call rose by 30.0 MiB",
            "large = array(30)",
            "test_spike_over(): large",
        ],
        "test_keeps_over": ["leak: the test kept 8.00 MiB", "held by memory.kept[", "views", "kept.append(array(8)"],
        "test_marker_over": ["budget:", "lots"],
    }.items():
        assert [part for part in parts if part not in failed[name]] == [], failed[name]
    summary = " ".join(finished.stdout.partition("= memprobe =")[2].split())
    assert (
        "rose by 30.0 MiB memory.py::test_its_own_budget" in summary
        and "kept 8.00 MiB memory.py::test_keeps_over" in summary
    )
    (one,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert {finding["test"].split("::")[-1] for finding in one["findings"]} == set(failed) - {"test_marker_over"}


def test_unasked_it_starts_nothing_and_the_marker_is_known(suite, tmp_path):
    assert suite("memory.py").returncode == 0
    (tmp_path / "plain.py").write_text(
        "import os, sys\ndef test():\n    assert 'MEMPROBE_RUN' not in os.environ\n"
        "    assert [one[14:] for one in sys.modules if one.startswith('torch')] == ['', '.plugin']"
    )
    assert suite("plain.py").returncode == 0


@pytest.mark.parametrize("words", ["--memprobe --memprobe-memory", "--memprobe-output report.json"])
def test_options_that_cannot_be_are_refused(suite, words):
    assert suite(f"{words} faults.py").returncode == 4


def test_without_the_plugin_a_finding_has_the_command_for_its_test(suite, tmp_path):
    words = ["-m", "pytest", "-q", "faults.py", "-k", "thread", "-n", "0", "--rootdir", ".", "--junitxml=all.xml"]
    (finding,) = result("run --", PYTHON, *words)["findings"]
    expected = f"memprobe run -- {PYTHON} -m pytest -q --rootdir . 'faults.py::test_thread[1]'"
    assert finding["test_command"] == expected
    (again,) = report_from_shell(f"cd {tmp_path} && {expected}")["results"][0]["findings"]
    assert again["tests"] == ["faults.py::test_thread[1]"]


@pytest.mark.parametrize("mode", ["--memprobe", "--memprobe-memory"])
def test_under_x_a_wide_fixture_that_fails_to_end_hides_no_failure(suite, tmp_path, mode):
    (tmp_path / "test_stops.py").write_text(STOPS)
    alone, watched = (suite(f"-x -q test_stops.py {options}") for options in ("", mode))
    assert "1 failed, 1 error" in alone.stdout and "1 failed, 1 error" in watched.stdout
    assert (watched.returncode, "Traceback" in watched.stderr) == (1, False)


@pytest.mark.parametrize("is_in_environment", [False, True])
def test_an_output_file_that_exists_is_not_taken_for_a_test(suite, tmp_path, monkeypatch, is_in_environment):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/pytest.ini").write_text("[pytest]\npython_functions = check_*\n")
    (tmp_path / "inner/test_inner.py").write_text("def check_one(): pass\n")
    (tmp_path / "earlier.json").write_text("{}")
    options = "--memprobe-output earlier.json"
    monkeypatch.setenv("PYTEST_ADDOPTS", options * is_in_environment)
    assert list(suite(f"--memprobe inner {options * (not is_in_environment)}").cases) == ["check_one"]
