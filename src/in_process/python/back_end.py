"""Imports a back end's packages, and then lists its devices or becomes memprobe's worker for them.

Usage: back_end.py list|WORKER_LIBRARY TORCH_PARENT TYPES MODULE...
The list is JSON on descriptor 3. TYPES, with commas between them, are wanted in it even if they have no device.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import sys
import warnings
from typing import Any


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".split(" This could be because the operator")[0][:1500]


def import_all(torch_parent: str, modules: list[str]) -> Any:
    sys.path[0] = os.getcwd()
    sys.path.append(torch_parent)
    for module in ["torch", *modules]:
        try:
            importlib.import_module(module)
        except Exception as error:
            sys.exit(f"import {module}: {explain(error)}")
    return sys.modules["torch"]


def start_device(torch: Any, name: str) -> None:
    """A back end starts at the first tensor that Python makes on it."""
    device = torch.device(name)
    set_device = getattr(getattr(torch, device.type, None), "set_device", None)
    if set_device is not None:
        set_device(device.index)
    torch.empty(1, device=device)


def device_count(torch: Any, kind: str) -> int:
    module: Any = getattr(torch, kind, None)
    if hasattr(module, "device_count"):
        return int(module.device_count())
    if hasattr(module, "is_available") and not module.is_available():
        return 0
    with contextlib.suppress(Exception):  # it came with torch 2.6, and needs hooks that a back end may lack
        if torch.accelerator.current_accelerator().type == kind:
            return max(int(torch.accelerator.device_count()), 1)
    return 1


def describe(torch: Any, kind: str) -> dict[str, Any]:
    try:
        torch.device(kind)
    except RuntimeError:
        return {"known": False}
    try:
        count = device_count(torch, kind)
        if count != 0:
            start_device(torch, f"{kind}:0")
    except Exception as error:
        return {"known": True, "failure": explain(error)}
    names = [""] * count
    with contextlib.suppress(Exception):  # a back end need not have names
        names = [str(getattr(torch, kind).get_device_name(index)) for index in range(count)]
    return {"known": True, "names": names}


def own_types(torch: Any) -> list[str]:
    """Those that this PyTorch was built for or has been given, but for NVIDIA's."""
    built_for = {"cuda": getattr(torch.version, "hip", None), "xpu": getattr(torch.version, "xpu", None)}
    added = getattr(torch._C, "_get_privateuse1_backend_name", lambda: "privateuseone")()
    modules = {kind: hasattr(torch, kind) for kind in (added, "hpu", "xla")}
    return [kind for kind, is_there in {**built_for, **modules}.items() if is_there]


def list_devices(torch: Any, wanted: list[str]) -> None:
    own = own_types(torch)
    found = {kind: {**describe(torch, kind), "own": kind in own} for kind in dict.fromkeys(own + wanted)}
    with open(3, "w") as answer:
        json.dump(found, answer)
    os._exit(0)  # the back end may have started threads


def serve(torch: Any, library: str) -> None:
    """The worker runs without the GIL, so kernels that are written in Python can take it."""

    def fork() -> int:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                return os.fork()
        except OSError as error:
            ctypes.set_errno(error.errno or 0)
            return -1

    def start(name: bytes, failure: int, room_bytes: int) -> None:
        try:
            start_device(torch, name.decode())
        except Exception as error:
            text = explain(error).encode(errors="replace")[:room_bytes]
            ctypes.memmove(failure, text, len(text))

    ctypes.CDLL(library).memprobe_serve(
        ctypes.CFUNCTYPE(ctypes.c_int, use_errno=True)(fork),
        ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)(start),
    )


def main(task: str, torch_parent: str, types: str, *modules: str) -> None:
    os.set_inheritable(3, False)
    del sys.argv[1:]
    if task != "list":
        os.environ.pop("LD_PRELOAD", None)  # programs that an import starts are not under test
    torch = import_all(torch_parent, list(modules))
    if task == "list":
        list_devices(torch, [kind for kind in types.split(",") if kind])
    serve(torch, task)


if __name__ == "__main__":
    main(*sys.argv[1:])
