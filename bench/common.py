"""What the benchmarks share. They run the memprobe that scripts/run built."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path
from typing import Any

BINARY = os.environ.get("MEMPROBE_BINARY", str(Path(__file__).resolve().parents[1] / "build/bin/memprobe"))


def run(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([BINARY, *words], capture_output=True, text=True)


def report(*words: str) -> Any:
    finished = run(*words, "--json")
    if not finished.stdout:
        raise SystemExit(finished.stderr)
    return json.loads(finished.stdout)
