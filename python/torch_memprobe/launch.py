"""Replaces the process by `memprobe run`, which starts the same command again. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import pytest

from .command import find_memprobe

# memprobe knows these files' formats. Any other gets JSON.
KNOWN_SUFFIXES = (".txt", ".json", ".jsonl", ".xml", ".html", ".prom")
# It tells the pytest that was started again that memprobe has its options.
STARTED = "MEMPROBE_PYTEST"


def options_for_run(given: Any) -> list[str]:
    try:
        words = shlex.split(given.memprobe_options)
    except ValueError as error:
        raise pytest.UsageError(f"--memprobe-options: {error}") from None
    if given.memprobe_output:
        names_format = any(word.startswith(("--format", "--json")) for word in words)
        is_json = not names_format and Path(given.memprobe_output).suffix not in KNOWN_SUFFIXES
        words += [f"--output={given.memprobe_output}", *["--json"] * is_json]
    return words + [f"--baseline={path}" for path in given.memprobe_baseline]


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
    try:
        memprobe = find_memprobe()
    except FileNotFoundError as error:
        raise pytest.UsageError(str(error)) from None
    sys.stdout.flush()
    environment = {**os.environ, STARTED: mode}
    if "PYTEST_ADDOPTS" in environment:
        environment["PYTEST_ADDOPTS"] = shlex.join(with_files_attached(shlex.split(environment["PYTEST_ADDOPTS"])))
    os.execve(memprobe, [memprobe, "run", "--pytest", mode, *options, "--", *with_files_attached(command)], environment)
