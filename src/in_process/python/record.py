"""`memprobe run --record`: appends the program's distinct operator calls to a file, as JSON lines for the supervisor.

A call is written before it is made, so that one which crashes is there too, and is taken back if it raises.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import json
import os
import runpy
import sys
import threading
from typing import Any, Callable, Iterator

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

# How many calls a process keeps of one operator: in all, with the same dtypes and kinds of layout, and with the same
# sizes too, but other integers.
MOST_CALLS, MOST_OF_A_KIND, MOST_OF_A_FORM = 128, 64, 4
MOST_COMPARED_VALUES = 256
MOST_FILE_BYTES = 256 << 20

library = ctypes.CDLL(None)
FOLDER = os.path.dirname(__file__)
call_words = runpy.run_path(f"{FOLDER}/call_words.py")
loaded_libraries = runpy.run_path(f"{FOLDER}/list_imported.py")["loaded_libraries"]
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def leaves(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield len(value)
            yield from leaves(value)
        else:
            yield value


def kind_of(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, (bool, str, torch.dtype)) else type(value)
    is_dense = value.layout == torch.strided and not value.is_nested
    return value.dtype, value.layout, value.is_cpu, value.dim(), is_dense and value.is_contiguous()


def form_of(value: Any) -> Any:
    """Reals are left out: a learning rate changes at every step, and decides no access."""
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return value if isinstance(value, int) else None
    return (value.shape, value.stride(), value.storage_offset() != 0) if value.layout == torch.strided else value.shape


def integers_of(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.dtype not in (torch.int32, torch.int64) or value.is_nested:
        return None
    is_readable = value.layout == torch.strided and 0 < value.numel() <= MOST_COMPARED_VALUES and value.data_ptr() != 0
    return str(call_words["as_list"](value)) if is_readable else None


def is_native(name: str) -> bool:
    """Whether the operator and a kernel of it were registered outside Python."""
    places = {}
    for line in torch._C._dispatch_dump(name).splitlines():
        key, _, place = line.partition(": registered at ")
        places[key] = bool(place) and ".py:" not in place and not place.startswith(("/dev/null", "<"))
    has_kernel = any(
        native
        for key, native in places.items()
        if "CPU" in key or key.startswith(("CUDA", "Comp", "Autograd[", "catchall"))
    )
    return places.get("debug", False) and has_kernel


class Recorder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.torch_libraries = set(loaded_libraries())
        self.torch_operators = set(torch._C._dispatch_get_registrations_for_dispatch_key(""))
        self.counts: collections.Counter[Any] = collections.Counter()
        self.native: dict[Any, bool] = {}
        self.serials = itertools.count()
        self.running: dict[int, tuple[Any, Any, Any]] = {}  # by thread
        self.write(torch=sys.executable)

    def write(self, **fields: Any) -> None:
        """It keeps no descriptor, since a program may close them all."""
        line = json.dumps(fields).encode() + b"\n"
        with contextlib.suppress(OSError), open(self.path, "ab", buffering=0) as file:
            if file.tell() < MOST_FILE_BYTES and file.write(line) == len(line):
                return
        library.memprobe_count_lost_call()

    def leave_out(self, operator: Any, reason: str) -> None:
        self.counts[operator, reason] += 1
        if self.counts[operator, reason] == 1:
            self.write(left_out=operator._schema.name, reason=reason)

    def is_wanted(self, operator: Any) -> bool:
        if operator not in self.native:
            schema = operator._schema
            namespace = schema.name.partition("::")[0]
            name = ".".join(filter(None, (schema.name, schema.overload_name)))
            self.native[operator] = namespace != "profiler" and is_native(name)
            strings = [one.name for one in schema.arguments if "str" in str(one.type)]
            if strings:
                self.write(operator=name, strings=strings)
            if namespace not in ("aten", "prim", "profiler") and not self.native[operator]:
                self.leave_out(operator, "it is written in Python")
            elif self.native[operator] and name not in self.torch_operators:
                paths = [
                    os.path.abspath(os.fsdecode(one)) for one in loaded_libraries() if one not in self.torch_libraries
                ]
                self.write(namespace=namespace, libraries=paths)
        return self.native[operator]

    def is_new(self, operator: Any, values: list[Any], goes_back: bool) -> bool:
        kind = operator, goes_back, *map(kind_of, values)
        form = kind, *map(form_of, values)
        counts = self.counts
        if counts[form] >= MOST_OF_A_FORM * (1 if operator._schema.name.startswith("aten::") else 4):
            return False
        if counts[operator] >= MOST_CALLS or counts[kind] >= MOST_OF_A_KIND:
            if counts[form] == 0:
                self.leave_out(operator, "the plan has enough calls of it")
            return False
        try:
            call = form, *map(integers_of, values)
        except RuntimeError:  # the operator will say what is wrong with that tensor
            return False
        if call in counts:
            return False
        counts.update((operator, kind, form, call))
        return True

    def words_of(self, operator: Any, args: Any, kwargs: Any, in_full: bool = False) -> list[str] | None:
        values = leaves((*args, *kwargs.values()))
        on_gpu = any(getattr(getattr(value, "device", value), "type", "") == "cuda" for value in values)
        try:
            return list(call_words["CallWriter"](operator._schema, args, kwargs, on_gpu, in_full).words())
        except call_words["UnwritableError"] as error:
            self.leave_out(operator, str(error))
        except (RuntimeError, KeyError) as error:
            self.leave_out(operator, "its arguments cannot be read: " + str(error).partition("\n")[0])
        return None

    def record(self, operator: Any, call: Callable[..., Any], args: Any, kwargs: Any, goes_back: bool = False) -> Any:
        values = list(leaves((*args, *kwargs.values())))
        if not all(call_words["is_plain"](one) for one in values if isinstance(one, torch.Tensor)):
            return call(*args, **kwargs)
        with no_dispatch(), torch.no_grad():
            is_wanted = self.is_wanted(operator)
            words = (
                self.words_of(operator, args, kwargs)
                if is_wanted and self.is_new(operator, values, goes_back)
                else None
            )
        serial = f"{os.getpid()}-{next(self.serials)}" if words else ""
        if words:
            self.write(serial=serial, call=words)
        thread = threading.get_ident()
        outer = self.running.pop(thread, None)
        if is_wanted:
            self.running[thread] = operator, args, kwargs
        try:
            returned = call(*args, **kwargs)
        except BaseException:
            if words:
                self.write(serial=serial)
            raise
        finally:
            self.running.pop(thread, None)
            if outer:
                self.running[thread] = outer
        if (
            words
            and goes_back
            and any("CppNode" in one.grad_fn.name() for one in leaves([returned]) if getattr(one, "grad_fn", None))
        ):
            self.write(serial=serial, call=[*words, "--backward"])
        return returned

    def on_fault(self, thread: int) -> None:
        """Runs on another thread, while the one that faulted stands still."""
        for in_full in (False, True) if thread in self.running else ():
            with torch.no_grad():
                words = self.words_of(*self.running[thread], in_full)
            if words:
                self.write(suspect=words)


def overload_for(packet: Any, args: Any, kwargs: Any) -> Any:
    names = packet.overloads()
    if len(names) > 1 and hasattr(torch._C, "_jit_resolve_packet"):
        try:
            return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))
        except RuntimeError:
            return None
    return getattr(packet, names[0]) if len(names) == 1 else None


def watch_custom_calls(recorder: Recorder, kind: Any) -> None:
    """A dispatch mode never sees a custom operator that has one kernel for all back ends, or works within autograd."""
    original = kind.__call__

    def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or str(callee).startswith(("aten.", "prim.", "prims.")):
            return original(callee, *args, **kwargs)
        operator = callee if kind is torch._ops.OpOverload else overload_for(callee, args, kwargs)
        if operator is None:
            return original(callee, *args, **kwargs)
        goes_back = torch.is_grad_enabled() and any(
            getattr(one, "requires_grad", False) for one in leaves((*args, *kwargs.values()))
        )
        return recorder.record(operator, original.__get__(callee), args, kwargs, goes_back)

    kind.__call__ = call


def start(path: str, fault_listeners: list[Callable[[int], None]]) -> Any:
    """Returns the class of the mode for each thread to enter."""
    recorder = Recorder(path)
    fault_listeners.append(recorder.on_fault)
    call_overload = torch._ops.OpOverload.__call__
    for kind in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
        watch_custom_calls(recorder, kind)

    class RecordMode(TorchDispatchMode):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not isinstance(operator, torch._ops.OpOverload):
                return operator(*args, **(kwargs or {}))
            call = call_overload.__get__(operator)
            if recorder.running.get(threading.get_ident(), [None])[0] is operator:
                return call(*args, **(kwargs or {}))
            return recorder.record(operator, call, args, kwargs or {})

    return RecordMode
