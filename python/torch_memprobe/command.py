"""Finds the memprobe command. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import os
import shutil
from pathlib import Path


def find_memprobe() -> str:
    """pip puts it into the prefix that this package is in, which need not be on the PATH."""
    folders = [str(folder / "bin") for folder in list(Path(__file__).parents)[1:5]]
    found = shutil.which("memprobe", path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))
    if not found:
        raise FileNotFoundError("the command memprobe is missing; install torch-memprobe again")
    return found
