"""Imports a module, and writes the shared libraries that this adds to torch's to descriptor 3, in loading order."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from typing import Any


class LoadedObject(ctypes.Structure):
    _fields_ = [("address", ctypes.c_void_p), ("path", ctypes.c_char_p)]


def loaded_libraries() -> list[bytes]:
    paths: list[bytes] = []

    def visit(found: Any, size: int, data: int) -> int:
        paths.append(found.contents.path)
        return 0

    visitor = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(LoadedObject), ctypes.c_size_t, ctypes.c_void_p)
    ctypes.PyDLL(None).dl_iterate_phdr(visitor(visit), None)
    return paths


def main(module: str, torch_parent: str) -> None:
    os.set_inheritable(3, False)
    sys.path[0] = os.getcwd()
    sys.path.append(torch_parent)
    importlib.import_module("torch")
    before = set(loaded_libraries())
    try:
        importlib.import_module(module)
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
    with open(3, "wb") as answer:
        answer.write(b"\0".join(os.path.abspath(path) for path in loaded_libraries() if path not in before))
    os._exit(0)  # the module may have started threads


if __name__ == "__main__":
    main(*sys.argv[1:])
