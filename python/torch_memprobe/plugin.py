"""The options and the marker, which is all that a run pays for if it asks for neither mode. PYTEST_DONT_REWRITE"""

from __future__ import annotations

from typing import Any, Generator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("memprobe").addoption
    add("--memprobe", action="store_true", help="Fail each test that makes a memory fault")
    add(
        "--memprobe-memory", action="store_true", help="Count each test's memory instead, and apply the memprobe marker"
    )
    add("--memprobe-baseline", action="append", default=[], metavar="FILE", help="Excuse the findings of this report")
    add("--memprobe-output", metavar="FILE", help="Write memprobe's report: JSON, or by the suffix .txt, .xml or .html")
    add("--memprobe-options", default="", metavar="WORDS", help="More options for memprobe run, such as '--side start'")


def mode_of(options: Any) -> str | None:
    if options.memprobe and options.memprobe_memory:
        raise pytest.UsageError("--memprobe-memory counts in place of guarding, so it cannot go with --memprobe")
    if not options.memprobe and not options.memprobe_memory:
        if options.memprobe_baseline or options.memprobe_output or options.memprobe_options:
            raise pytest.UsageError("memprobe's other options need --memprobe or --memprobe-memory")
        return None
    if any(getattr(options, name, False) for name in ("help", "version", "collectonly", "markers", "showfixtures")):
        return None
    return "faults" if options.memprobe else "memory"


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """This comes before pytest captures the streams, and before a conftest.py can import torch."""
    mode = mode_of(early_config.known_args_namespace)
    if mode:
        from . import launch

        launch.start_again_if_unwatched(mode, early_config)
    yield


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "memprobe(budget=SIZE, retained=SIZE): under --memprobe-memory, how far the test's call may rise, "
        "and how much the test may keep",
    )
    mode = mode_of(config.option)
    if mode:
        from . import library, watch

        watcher = watch.FaultWatcher if mode == "faults" else watch.MemoryWatcher
        config.pluginmanager.register(watcher(library.Library(mode)), "memprobe-watcher")
