"""Puts every thread of the program under the dispatch modes of `--unset` and `--record`."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any, Callable


class ThreadModes:
    """Leaves the modes when Python ends the thread. LibTorch would drop them only after `join` has returned, and aborts
    if the interpreter is shutting down by then."""

    def __init__(self, kinds: list[Any]) -> None:
        self.thread = threading.get_ident()
        self.modes = [kind().__enter__() for kind in kinds]

    def __del__(self, current_thread: Callable[[], int] = threading.get_ident) -> None:
        while self.modes and current_thread() == self.thread:
            self.modes.pop().__exit__(None, None, None)


def start(load: Callable[[str], Any], unset: bool, record_file: bytes, fault_listeners: list[Any]) -> None:
    kinds = [load("unset")["start"]()] if unset else []
    kinds += [load("record")["start"](os.fsdecode(record_file), fault_listeners)] if record_file else []
    kinds = [kind for kind in kinds if kind is not None]
    for kind in kinds:
        # Without these, torch.compile would give up.
        kind.supports_higher_order_operators = True
        kind.ignore_compile_internals = classmethod(lambda cls: True)
        kind().__enter__()
    this_thread = threading.local()

    def watch_new_thread(*_: Any) -> None:
        sys.setprofile(None)
        this_thread.modes = ThreadModes(kinds)

    threading.setprofile(watch_new_thread)
