"""Replaces the process by `memprobe run`, which starts the same command again. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import pytest

FORMATS = {".txt": "text", ".jsonl": "jsonl", ".xml": "junit", ".html": "html", ".prom": "prometheus"}
# It tells the pytest that was started again that memprobe has its options.
STARTED = "MEMPROBE_PYTEST"


def find_memprobe() -> str:
    """pip puts it into the prefix that this package is in, which need not be on the PATH."""
    folders = [str(folder / "bin") for folder in Path(__file__).parents[1:5]]
    found = shutil.which("memprobe", path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))
    if not found:
        raise pytest.UsageError("the command memprobe is missing; install torch-memprobe again")
    return found


def options_for_run(given: Any) -> list[str]:
    words = [f"--baseline={path}" for path in given.memprobe_baseline]
    if given.memprobe_output:
        words += [
            f"--output={given.memprobe_output}",
            "--format",
            FORMATS.get(Path(given.memprobe_output).suffix, "json"),
        ]
    try:
        return words + shlex.split(given.memprobe_options)
    except ValueError as error:
        raise pytest.UsageError(f"--memprobe-options: {error}") from None


def with_files_attached(words: list[str]) -> list[str]:
    """pytest chooses its root folder before it knows our options, and takes a lone word that is a file for a test."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in ("--memprobe-output", "--memprobe-baseline"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def start_again_if_unwatched(mode: str, config: pytest.Config) -> None:
    options = options_for_run(config.known_args_namespace)
    if "MEMPROBE_RUN" in os.environ:
        if options and STARTED not in os.environ:
            raise pytest.UsageError("pytest already runs under memprobe, so give that its baseline, output and options")
        return
    if list(config.invocation_params.args) != sys.argv[1:]:
        raise pytest.UsageError(
            f"another program runs pytest within itself, so start that as: memprobe run --pytest {mode} -- COMMAND..."
        )
    # Unlike sys.argv, this has Python's own options.
    command = [sys.executable, *map(os.fsdecode, Path("/proc/self/cmdline").read_bytes().split(b"\0")[1:-1])]
    memprobe = find_memprobe()
    sys.stdout.flush()
    environment = {**os.environ, STARTED: mode}
    if "PYTEST_ADDOPTS" in environment:
        environment["PYTEST_ADDOPTS"] = shlex.join(with_files_attached(shlex.split(environment["PYTEST_ADDOPTS"])))
    os.execve(memprobe, [memprobe, "run", "--pytest", mode, *options, "--", *with_files_attached(command)], environment)
