"""The Python stacks of a finding are those that Python itself sees. `scripts/test-versions` tries each version."""

import json
import os
import sys

import pytest
from support import ROOT, result

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("interpreter", os.environ.get("MEMPROBE_TEST_PYTHONS", sys.executable).split(":"))
def test_every_frame_has_its_file_line_and_function(interpreter, tmp_path):
    script, seen_by_python = ROOT / "tests/fixtures/programs/python_stacks.py", tmp_path / "stacks.json"
    one = result("run", "--", interpreter, script, seen_by_python)
    expected = {int(size): stack for size, stack in json.loads(seen_by_python.read_text()).items()}
    assert max(map(len, expected.values())) > 150
    for field in ("python_stack", "python_allocation_stack"):
        reported = {
            finding["buffer"]["size_bytes"]: [[f["file"], f["line"], f["function"]] for f in finding[field]]
            for finding in one["findings"]
        }
        assert reported == expected
