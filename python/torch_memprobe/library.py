"""The functions of the library that `memprobe run` preloads, in plugin_calls.cpp. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import ctypes
import enum
from typing import Any

import pytest

NO_LIMIT = -1


class Phase(enum.IntEnum):
    OTHER = 0
    FIXTURE = 1
    CALL = 2


class Question(enum.IntEnum):
    FAULTS = 0
    RISE = 1
    KEPT = 2
    SIZE = 3
    SUMMARY = 4


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


class Library:
    def __init__(self, mode: str) -> None:
        process = ctypes.CDLL(None)

        def function(name: str, result: Any, *arguments: Any) -> Any:
            return ctypes.CFUNCTYPE(result, *arguments)((f"memprobe_{name}", process))

        if not hasattr(process, "memprobe_watches") or function("watches", ctypes.c_char_p)() != mode.encode():
            raise pytest.UsageError(
                f"this process is not watched for its {mode}. Either memprobe's library could not be preloaded, "
                "or pytest was started under memprobe run with another mode, which the plugin does not need"
            )
        self._begin_test = function("begin_test", None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
        self._ask = function("ask", ctypes.c_char_p, ctypes.c_int, ctypes.c_char_p)
        self.end_test = function("end_test", None)
        self.enter_phase = function("enter_phase", ctypes.c_int, ctypes.c_int)
        self.kept_bytes = function("kept_bytes", ctypes.c_int64)
        self.check_canaries = function("check_canaries", None)
        self.faults_so_far = function("faults_so_far", ctypes.c_uint64)

    def begin_test(self, test: str, budget: int = NO_LIMIT, retained: int = NO_LIMIT) -> None:
        self._begin_test(encoded(test), budget, retained)

    def ask(self, question: Question, text: str = "") -> str:
        """Raises ConnectionError if memprobe does not answer."""
        answer: bytes | None = self._ask(question, encoded(text))
        if answer is None:
            raise ConnectionError("memprobe could not be asked, as happens when no file descriptor is left")
        return answer.decode(errors="replace")

    def findings(self, question: Question, test: str) -> list[str]:
        try:
            return list(filter(None, self.ask(question, test).split("\f")))
        except ConnectionError as error:
            return [f"  {error}\n"]
