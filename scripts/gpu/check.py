"""Runs every CUDA check on this machine's first GPU, the most important first, with the PyTorch of MEMPROBE_TORCH or
python3. FOLDER gets summary.txt, and gpu-check.tar.gz with every report and raw sanitizer log. Both are up to date
after each step."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Sequence

from steps import FIRST, STEPS, Step

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
BINARY = Path(os.environ.get("MEMPROBE_BINARY") or BUILD / "bin/memprobe")
GRACE_SECONDS = 5
MIB = 1 << 20
MOST_ERROR = 0.1
MACHINE = "uname -a; cat /etc/os-release; nproc; timeout 10 nvidia-smi; timeout 5 compute-sanitizer --version"


@dataclass
class Verdict:
    status: str  # pass, FAIL or ERROR
    text: str
    details: list[str] = field(default_factory=list)


def outcome(result: dict[str, Any]) -> str:
    return str(result["findings"][0]["kind"] if result["findings"] else result["status"])


def explain(results: list[dict[str, Any]]) -> list[str]:
    """What the first few different results say."""
    said = {
        (one["findings"][0]["message"] if one["findings"] else one.get("reason", "it passed")): one for one in results
    }
    return [f"{one['reproduce']}\n  {text[:700]}" for text, one in list(said.items())[:3]]


def judge(step: Step, report: dict[str, Any], output: str) -> Verdict:
    results = report["results"]
    counts = ", ".join(f"{count} {name}" for name, count in Counter(map(outcome, results)).items())
    if all(one["status"] == "skip" for one in results):
        return Verdict("ERROR", counts, explain(results))
    wrong = [one for one in results if not {outcome(one), one["status"]} & {*step.expected, "skip"}]
    if wrong:
        status = "ERROR" if all(one["status"] == "error" for one in wrong) else "FAIL"
        return Verdict(status, f"{counts}; expected {' or '.join(step.expected)}", explain(wrong))
    if missing := [text for text in step.says if text not in json.dumps(results)]:
        return Verdict("FAIL", f"{counts}; the report lacks {' and '.join(missing)}", explain(results))
    ours = results[0]["metrics"].get("device_peak_bytes")
    if "--peak" in step.line and f"max_memory_allocated {ours}\n" not in output:
        return Verdict("FAIL", f"{counts}; torch.cuda.max_memory_allocated is not {ours}", [output[-700:]])
    return Verdict(
        "pass", counts, explain([one for one in results if one["findings"]]) if "fail" in step.expected else []
    )


def run_until(command: Sequence[str | Path], folder: Path, deadline: float) -> bool:
    """Whether it ended in time. One that is stuck in the driver may outlive even SIGKILL, and is then left behind."""
    env = {**os.environ, "MEMPROBE_KEEP_LOGS": str(folder / "logs")}
    with open(folder / "output.txt", "w") as output:
        print(shlex.join(map(str, command)), file=output, flush=True)
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(deadline - time.monotonic())
        return True
    process.send_signal(signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    process.kill()
    return False


def beside_fit(command: list[str], folder: Path, deadline: float) -> Verdict:
    """Sets the simulation of a scene beside its run on the real card. The card is matched by its size."""
    real = json.loads((folder / "report.json").read_text())["results"][0]["metrics"]
    card = re.search(r"^card (.*) has (\d+) context (\d+)$", (folder / "output.txt").read_text(errors="replace"), re.M)
    if not card:
        return Verdict("ERROR", "the scene did not describe the card")
    cards = json.loads((BINARY.parents[1] / "share/memprobe/fit/cards.json").read_text())["cards"]
    like = min(cards, key=lambda one: (one["name"] not in card[1].lower(), abs(one["memory_mib"] * MIB - int(card[2]))))
    (folder := folder / "fit").mkdir()
    options = "--json", "--output", str(folder / "report.json"), "fit", "--gpu", f"{like['name']}:{card[2]}"
    # The scenes write nothing, and a rented machine may allow no sandbox.
    scene = command[command.index("--") :]
    if not run_until([BINARY, *options, "--allow-write=/", "--allow-network", *scene], folder, deadline):
        return Verdict("ERROR", "fit did not end in time")
    results = json.loads((folder / "report.json").read_text())["results"]
    if results[0]["status"] != "pass":
        return Verdict("ERROR", "fit gave no figures", explain(results))
    error = results[0]["metrics"]["device_reserved_bytes"] / real["device_reserved_bytes"] - 1
    context = f"the context takes {int(card[3]) // MIB} MiB, and {like['name']} allows {like['context_mib']}"
    return Verdict("pass" if abs(error) <= MOST_ERROR else "FAIL", f"fit reserves {error:+.1%}; {context}")


def take(step: Step, folder: Path, deadline: float, most_seconds: float) -> tuple[Verdict, float]:
    folder.mkdir()
    started = time.monotonic()
    if started >= deadline:
        return Verdict("ERROR", "no time was left"), 0
    command = [str(BINARY), "--json", "--output", str(folder / "report.json"), *shlex.split(step.line)]
    if step.scene:
        command += ["--", sys.executable, str(HERE / "scenes.py"), step.scene, str(BINARY.parents[1])]
    output = folder / "output.txt"
    if not run_until(command, folder, min(deadline, started + most_seconds)):
        verdict = Verdict("ERROR", "it did not end in time")
    elif (folder / "report.json").exists():
        verdict = judge(step, json.loads((folder / "report.json").read_text()), output.read_text(errors="replace"))
    else:
        verdict = Verdict("ERROR", "it gave no report", [output.read_text(errors="replace")[-700:]])
    if step.is_also_simulated and verdict.status == "pass":
        verdict = beside_fit(command, folder, deadline)
    return verdict, time.monotonic() - started


class Record:
    """The summary, on stdout and in its file, and the archive."""

    def __init__(self, folder: Path) -> None:
        self.summary = folder / "summary.txt"
        self.archive = folder / "gpu-check.tar.gz"
        self.kept = [self.summary]
        self.statuses: Counter[str] = Counter()
        self.details: dict[str, str] = {}
        self.summary.write_text("")

    def add(self, folder: Path, verdict: Verdict, seconds: float) -> None:
        self.statuses[verdict.status] += 1
        self.kept.append(folder)
        for detail in verdict.details:
            self.details.setdefault(detail.partition("\n")[2] or detail, f"{folder.name}: {detail}")
        self.say(f"{verdict.status:5}  {folder.name:20} {seconds:4.0f} s  {verdict.text}")

    def say(self, text: str) -> None:
        with open(self.summary, "a") as summary:
            print(text, file=summary)
        unfinished = self.archive.with_suffix(".part")
        with tarfile.open(unfinished, "w:gz", compresslevel=3) as archive:
            for path in self.kept:
                archive.add(path, f"gpu-check/{path.name}")
        unfinished.replace(self.archive)
        print(text, flush=True)


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", nargs="?", type=Path, default=BUILD / "gpu-check")
    parser.add_argument("--only", metavar="GLOB", action="append", help="the steps with such a name; it may repeat")
    parser.add_argument("--seconds", type=float, default=450, help="for the whole check (default %(default)s)")
    jobs = max(1, min(6, len(os.sched_getaffinity(0)) // 2))
    parser.add_argument("--jobs", type=int, default=jobs, help="steps at a time (here %(default)s)")
    given = parser.parse_args()
    given.steps = [step for step in STEPS if any(fnmatch.fnmatch(step.name, glob) for glob in given.only or ["*"])]
    if not given.steps:
        parser.error("--only matches none of " + ", ".join(step.name for step in STEPS))
    if given.jobs < 1:
        parser.error("--jobs must be at least 1")
    return given


def check(given: argparse.Namespace, scratch: Path) -> int:
    started = time.monotonic()
    deadline = started + given.seconds
    given.folder.mkdir(parents=True, exist_ok=True)
    record = Record(given.folder)
    (scratch / "machine").mkdir()
    run_until(["sh", "-c", MACHINE], scratch / "machine", deadline)
    record.kept.append(scratch / "machine")
    record.add(scratch / FIRST.name, *take(FIRST, scratch / FIRST.name, deadline, given.seconds / 4))
    steps = [] if record.statuses["ERROR"] else given.steps
    with ThreadPoolExecutor(given.jobs) as pool:
        together = [step for step in steps if not step.is_also_simulated]
        taken = {pool.submit(take, step, scratch / step.name, deadline, given.seconds / 2): step for step in together}
        try:
            for done in as_completed(taken):
                record.add(scratch / taken[done].name, *done.result())
        finally:
            for waiting in taken:
                waiting.cancel()
    for step in steps:
        if step.is_also_simulated:  # these measure the context, so they need the card to themselves
            record.add(scratch / step.name, *take(step, scratch / step.name, deadline, given.seconds / 2))
    passed, failed = record.statuses["pass"], record.statuses["FAIL"]
    unchecked = 1 + len(given.steps) - passed - failed
    total = f"{passed} passed, {failed} failed, {unchecked} not checked in {time.monotonic() - started:.0f} s"
    record.say("\n".join(["", *record.details.values(), f"{total}; the reports are in {record.archive}"]))
    return 1 if failed else 3 if unchecked else 0


def main() -> int:
    given = options()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return check(given, Path(scratch))
    except OSError as error:
        print(f"memprobe: {error}" + ("" if BINARY.exists() else "; scripts/run --version builds it"), file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
