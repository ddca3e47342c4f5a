"""Tells the library where each test is, and makes memprobe's findings that test's failure. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import gc
import textwrap
from typing import Any, Callable, Generator

import pytest
from _pytest import runner

from .library import NO_LIMIT, Library, Phase, Question

Wrapper = Generator[None, Any, None]

# Garbage is not kept, but a full collection is slow. A test without a limit gets one only above this.
LEAST_COLLECTED_BYTES = 16 << 20
# unittest runs setUp, tearDown and cleanups within what pytest takes for the call.
UNITTEST_FIXTURES = "_callSetUp", "_callTearDown", "_callCleanup"


def fail(report: pytest.TestReport, findings: list[str]) -> None:
    text = textwrap.dedent("".join(findings)).rstrip()
    if report.failed:
        report.sections.append(("memprobe", text))
        return
    report.outcome, report.longrepr = "failed", text
    vars(report).pop("wasxfail", None)


def with_last_teardown(item: pytest.Item, teardown: pytest.TestReport) -> list[pytest.TestReport]:
    """Under -x, pytest ends all fixtures with the test that failed. It could not, as it heard of the failure late."""
    session: Any = item.session
    if not session.shouldfail and not session.shouldstop:
        return [teardown]
    call = pytest.CallInfo.from_call(lambda: session._setupstate.teardown_exact(None), "teardown", KeyboardInterrupt)
    last = pytest.TestReport.from_item_and_call(item, call)
    return [report for report in (teardown, last) if report.failed] or [teardown]


class Watcher:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.findings: list[str] = []
        self.holds_reports = False
        self.call_report: pytest.TestReport | None = None

    def begin(self, item: pytest.Item) -> None:
        self.library.begin_test(item.nodeid)

    def look(self, item: pytest.Item) -> None:
        """Adds to the findings, after each phase."""

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        self.findings, self.call_report = [], None
        self.begin(item)
        yield

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Holds the reports back, so that what shows only at teardown is a failure too, and not a pass and an error."""
        # Another plugin may want to run the test itself, as one does that repeats failures.
        for other in reversed(item.ihook.pytest_runtest_protocol.get_hookimpls()):
            has_run = other.tryfirst or other.hookwrapper or getattr(other, "wrapper", False)
            if other.plugin is runner:
                break
            arguments = [{"item": item, "nextitem": nextitem}[name] for name in other.argnames]
            if not has_run and other.plugin is not self and other.function(*arguments) is not None:
                return True
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self.holds_reports = True
        *reports, teardown = runner.runtestprotocol(item, log=False, nextitem=nextitem)
        self.holds_reports = False
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        for report in with_last_teardown(item, teardown):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Wrapper:
        report = (yield).get_result()
        self.look(item)
        if report.when == "call":
            self.call_report = report
        if report.when == "teardown":
            self.library.end_test()
        if not self.findings or (report.when == "setup" and report.passed):
            return
        fail(self.call_report if self.holds_reports and self.call_report else report, self.findings)
        self.findings = []


class FaultWatcher(Watcher):
    faults_seen = 0
    findings_told = 0

    def begin(self, item: pytest.Item) -> None:
        self.findings_told = 0
        super().begin(item)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Wrapper:
        yield
        self.library.check_canaries()

    def pytest_collection_finish(self) -> None:
        self.library.check_canaries()

    def look(self, item: pytest.Item) -> None:
        seen, self.faults_seen = self.faults_seen, self.library.faults_so_far()
        if seen != self.faults_seen:
            findings = self.library.findings(Question.FAULTS, item.nodeid)
            self.findings += findings[self.findings_told :]
            self.findings_told = len(findings)


class MemoryWatcher(Watcher):
    retained = NO_LIMIT
    call_passed = False
    # The attributes of a unittest case, and the names that it had before it ran.
    fresh_case: tuple[dict[str, Any], set[str]] | None = None

    def limits_of(self, item: pytest.Item) -> dict[str, int]:
        """The closest marker that names a limit sets it."""
        limits: dict[str, int] = {}
        for marker in item.iter_markers("memprobe"):
            if marker.args or not marker.kwargs or set(marker.kwargs) - {"budget", "retained"}:
                raise ValueError('it takes budget and retained, as in memprobe(budget="200MiB")')
            for name, size in marker.kwargs.items():
                answer = str(NO_LIMIT) if size is None else self.library.ask(Question.SIZE, str(size))
                if not answer.lstrip("-").isdigit():
                    raise ValueError(f"{name}: {answer}")
                limits.setdefault(name, int(answer))
        return limits

    def begin(self, item: pytest.Item) -> None:
        try:
            limits = self.limits_of(item)
        except (ValueError, ConnectionError) as error:
            limits, self.findings = {}, [f"the memprobe marker: {error}"]
        self.retained, self.call_passed = limits.get("retained", NO_LIMIT), False
        self.library.begin_test(item.nodeid, **limits)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Wrapper:
        earlier = self.library.enter_phase(Phase.OTHER)
        if fixturedef.scope == "function":
            self.library.enter_phase(earlier if earlier == Phase.CALL else Phase.FIXTURE)
        yield
        self.library.enter_phase(earlier)

    def as_fixture(self, step: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any, **options: Any) -> None:
            __tracebackhide__ = True
            earlier = self.library.enter_phase(Phase.FIXTURE)
            try:
                step(*arguments, **options)
            finally:
                self.library.enter_phase(earlier)

        return call

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        case = getattr(item, "instance", None)
        steps = [name for name in UNITTEST_FIXTURES if hasattr(case, name)]
        self.fresh_case = (vars(case), set(vars(case))) if steps else None
        for name in steps:
            setattr(case, name, self.as_fixture(getattr(case, name)))
        self.library.enter_phase(Phase.CALL)
        outcome = yield
        self.library.enter_phase(Phase.OTHER)
        for name in steps:
            vars(case).pop(name, None)
        self.call_passed = outcome.excinfo is None
        self.findings += self.library.findings(Question.RISE, item.nodeid)

    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """Ends the test's own fixtures ahead of pytest, since a wider one may hold what the test kept."""
        attributes, first_names = self.fresh_case or ({}, set())
        self.fresh_case = None
        # pytest keeps the traceback of a test that failed, and so its variables.
        if not self.call_passed:
            return
        state: Any = item.session._setupstate
        self.library.enter_phase(Phase.FIXTURE)
        try:
            state.teardown_exact(item.parent)
        except BaseException:
            self.library.enter_phase(Phase.OTHER)
            state.teardown_exact(nextitem)
            raise
        self.library.enter_phase(Phase.OTHER)
        getattr(item, "funcargs", {}).clear()
        # pytest 7 keeps the case itself, and so what setUp has stored there.
        for name in set(attributes) - first_names:
            del attributes[name]
        accepted = LEAST_COLLECTED_BYTES if self.retained == NO_LIMIT else self.retained
        for generation, least_bytes in (1, min(accepted, 1 << 20)), (2, accepted):
            if self.library.kept_bytes() > least_bytes:
                gc.collect(generation)
        self.findings += self.library.findings(Question.KEPT, item.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        summary = self.library.ask(Question.SUMMARY)
        terminalreporter.section("memprobe")
        terminalreporter.line(summary or "no test rose by 1 MiB, or kept that much")
