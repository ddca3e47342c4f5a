"""Tells `run --peak` which tensors the program's optimizers hold. It runs none of the program's code."""

from __future__ import annotations

import atexit
import ctypes
import gc
import sys
import types
import weakref
from typing import Any, Iterator

PARAMETERS, OPTIMIZER = 0, 2  # as role.h numbers them
# An optimizer may keep its state in objects of its own, but these lead on to the rest of the program.
NOT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType, types.GeneratorType)
MOST_DEPTH = 7

torch: Any = sys.modules["torch"]
note_role = ctypes.PyDLL(None).memprobe_note_role
note_role.argtypes, note_role.restype = [ctypes.c_int, ctypes.c_void_p], None
optimizers: list[weakref.ref[Any]] = []


def tensors_below(root: object, seen: set[int]) -> Iterator[Any]:
    level = [root]
    for _ in range(MOST_DEPTH):
        level = [
            one for one in level if id(one) not in seen and not issubclass(type(one), (*NOT_STATE, torch.nn.Module))
        ]
        seen.update(map(id, level))
        yield from (one for one in level if issubclass(type(one), torch.Tensor))
        # A subclass of Tensor may wrap others, as quantized state does.
        level = gc.get_referents(*(one for one in level if type(one) not in (torch.Tensor, torch.nn.Parameter)))


def note_tensors_of(optimizer: Any) -> None:
    fields = object.__getattribute__(optimizer, "__dict__")
    seen = {id(optimizer)}
    trained = [group.get("params") for group in fields.get("param_groups", ()) if type(group) is dict]
    for role, root in (PARAMETERS, trained), (OPTIMIZER, list(fields.values())):
        for tensor in tensors_below(root, seen):
            note_role(role, torch.Tensor._cdata.__get__(tensor))


def note_state(search: int) -> None:
    """Searching all objects for new optimizers takes far longer than the rest."""
    collects = gc.isenabled()
    gc.disable()
    try:
        if search:
            optimizers[:] = [
                weakref.ref(one) for one in gc.get_objects() if type.__subclasscheck__(torch.optim.Optimizer, type(one))
            ]
        with torch._C.DisableTorchFunction():
            for optimizer in [reference() for reference in optimizers]:
                if optimizer is not None:
                    note_tensors_of(optimizer)
    finally:
        if collects:
            gc.enable()


atexit.register(note_state, 0)
