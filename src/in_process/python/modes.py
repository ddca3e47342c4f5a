"""Puts every thread of the program under the dispatch modes of `--unset` and `--record`."""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily


class ThreadModes:
    """Leaves the modes when Python ends the thread. LibTorch would drop them only after `join` has returned, and aborts
    if the interpreter is shutting down by then."""

    def __init__(self, kinds: list[Any]) -> None:
        self.thread = threading.get_ident()
        self.modes = [kind().__enter__() for kind in kinds]

    def __del__(self, current_thread: Callable[[], int] = threading.get_ident) -> None:
        while self.modes and current_thread() == self.thread:
            self.modes.pop().__exit__(None, None, None)


def outside_modes(kinds: list[Any], construct: Callable[..., Any]) -> Callable[..., Any]:
    """A tensor that has passed through a mode has its Python object, so PyTorch refuses to give it one of another
    class, and 1.13 even one of the same class. The calls that do so compute nothing, and can do without our modes."""

    @functools.wraps(construct)
    def constructing(*args: Any, **kwargs: Any) -> Any:
        if type(_get_current_dispatch_mode()) not in kinds:
            return construct(*args, **kwargs)
        with _pop_mode_temporarily():
            return constructing(*args, **kwargs)

    return constructing


def start(load: Callable[[str], Any], unset: bool, record_file: bytes, fault_listeners: list[Any]) -> None:
    kinds = [load("unset")["start"]()] if unset else []
    kinds += [load("record")["start"](os.fsdecode(record_file), fault_listeners)] if record_file else []
    kinds = [kind for kind in kinds if kind is not None]
    for kind in kinds:
        # Without these, torch.compile would give up.
        kind.supports_higher_order_operators = True
        kind.ignore_compile_internals = classmethod(lambda cls: True)
        # Older versions free a mode that nothing else holds as they pop it, and then use it (pytorch#169148).
        kind.on_main_thread = kind().__enter__()
    torch.Tensor.__new__ = staticmethod(outside_modes(kinds, torch.Tensor.__new__))
    torch.Tensor.as_subclass = outside_modes(kinds, torch.Tensor.as_subclass)
    this_thread = threading.local()

    def watch_new_thread(*_: Any) -> None:
        sys.setprofile(None)
        this_thread.modes = ThreadModes(kinds)

    threading.setprofile(watch_new_thread)
