"""Runs `memprobe inspect` on the process that calls it. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import contextlib
import ctypes
import html
import json
import os
import subprocess
from typing import Any, Dict, Iterator

from .command import find_memprobe

PR_SET_PTRACER = 0x59616D61
MOST_ROWS = 15
LEAST_SHOWN_SHARE = 0.005


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB"


class Heap(Dict[str, Any]):
    """The `heap` of a report of `memprobe inspect`. It shows as a table of the largest holders."""

    def _rows(self) -> list[tuple[str, str, str, str]]:
        rows = []
        for one in self["holders"]:
            what = one["what"] if one["role"] in ("tensors", "other") else one["role"]
            what += "" if one["device"] == "cpu" else f" on {one['device']}"
            what += ", mapped from a file" if 2 * one.get("mapped_bytes", 0) > one["bytes"] else ""
            holder = ("garbage in the cycle " if one["held_as"] == "cycle" else "") + one["held_by"]
            if one["bytes"] >= LEAST_SHOWN_SHARE * self["devices"][one["device"]]:
                rows.append((size_text(one["bytes"]), what, holder, one.get("advice", "")))
        return rows[:MOST_ROWS]

    def _summary(self) -> str:
        sizes = (size_text(self[f"{part}_bytes"]) for part in ("resident", "live", "file", "allocator", "unexplained"))
        return "{} is resident. Holders have {}, files take {}, malloc keeps {} free, and {} is unexplained.".format(
            *sizes
        )

    def __repr__(self) -> str:
        rows = self._rows()
        width = max((len(row[1]) for row in rows), default=0)
        lines = [self._summary()]
        for size, what, holder, advice in rows:
            lines.append(f"{size:>10}  {what:{width}}  {holder}")
            lines += [" " * (width + 16) + advice] if advice else []
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            # Jupyter would take what stands between two dollar signs for a formula.
            start = f'<{tag} class="tex2jax_ignore mathjax_ignore" style="text-align: left">'
            return "<tr>" + "".join(f"{start}{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        head = line("th", ("Size", "What", "Held by", "What would free it"))
        body = "".join(line("td", row) for row in self._rows())
        return f"<p>{self._summary()}</p><table><thead>{head}</thead><tbody>{body}</tbody></table>"


@contextlib.contextmanager
def readable_by_descendants() -> Iterator[None]:
    """Under Yama's scope 1, a process names one that may read it, and that one's descendants may too.

    Without Yama the call fails, and nothing needs it.
    """
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    prctl(PR_SET_PTRACER, os.getpid(), 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_PTRACER, 0, 0, 0, 0)


def inspect() -> Heap:
    """Tells who holds the memory of this process. It frees nothing, and keeps nothing alive.

    Raises RuntimeError if the process cannot be read.
    """
    command = [find_memprobe(), "inspect", str(os.getpid()), "--no-children", "--json"]
    with readable_by_descendants():
        # With close_fds, an older Python would fork, and copy the page tables of a process that may be huge.
        finished = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", close_fds=False, check=False
        )
    if not finished.stdout:
        raise RuntimeError(finished.stderr.strip() or f"memprobe ended with the status {finished.returncode}")
    (result,) = json.loads(finished.stdout)["results"]
    if "heap" not in result:
        raise RuntimeError(result["reason"])
    return Heap(result["heap"])
