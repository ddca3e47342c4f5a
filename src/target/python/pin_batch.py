"""Sends one batch through a pin function, and describes it before and after. memprobe judges the descriptions.

The request and the replies are JSON messages on descriptor 3, each after its length. Any Python from 3.8 runs it.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import importlib
import importlib.util
import inspect
import itertools
import json
import os
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

CHANNEL = 3
LENGTH = struct.Struct("=Q")
MAX_DEPTH = 100


def send(message: dict[str, Any]) -> None:
    body = json.dumps(message, ensure_ascii=False).encode(errors="replace")
    with open(CHANNEL, "wb", closefd=False) as channel:
        channel.write(LENGTH.pack(len(body)) + body)


def receive() -> Any:
    with open(CHANNEL, "rb", closefd=False) as channel:
        return json.loads(channel.read(LENGTH.unpack(channel.read(LENGTH.size))[0]))


def load_function(name: str) -> Callable[[Any], Any]:
    """Finds MODULE:FUNCTION or FILE.py:FUNCTION. A `device` argument without a default gets None."""
    where, _, attributes = name.rpartition(":")
    found: Any
    if where.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.abspath(where)))
        spec = importlib.util.spec_from_file_location("memprobe_pin_function", where)
        if spec is None or spec.loader is None:
            raise ImportError(where)
        found = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(found)
    else:
        sys.path.append(os.getcwd())
        found = importlib.import_module(where)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    parameters = list(inspect.signature(found).parameters.values())
    needs_device = any(p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters[1:2])
    return lambda batch: found(batch, None) if needs_device else found(batch)


class Batches:
    """Builds batches and describes what comes back. Without a GPU, their tensors record the pin calls."""

    def __init__(self, torch: Any, use_gpu: bool) -> None:
        self.torch = torch
        self.use_gpu = use_gpu
        self.numbers = itertools.count(1)
        # Holding each pinned copy keeps its address from being used again.
        self.pinned: dict[int, Any] = {}
        batches = self

        class Recorder(torch.Tensor):  # type: ignore[misc]
            @classmethod
            def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                name = getattr(func, "__name__", "")
                if name == "pin_memory":
                    return batches.pin(args[0])
                if name == "is_pinned":
                    return batches.is_pinned(args[0])
                return super().__torch_function__(func, types, args, kwargs or {})

        self.recorder = Recorder

    def values_of(self, tensor: Any) -> Any:
        """The dense tensor that holds the elements."""
        with self.torch._C.DisableTorchFunction():
            if tensor.is_sparse:
                return tensor._values()
            return tensor.detach() if tensor.layout == self.torch.strided else tensor.values()

    def storage_key(self, tensor: Any) -> int:
        """The same for all views of one storage, an empty one too."""
        values = self.values_of(tensor)
        storage = values.untyped_storage() if hasattr(values, "untyped_storage") else values.storage()
        return int(storage._cdata)

    def pin(self, tensor: Any) -> Any:
        with self.torch._C.DisableTorchFunction():
            copy = self.torch.Tensor._make_subclass(self.recorder, tensor.clone())
        self.pinned[self.storage_key(copy)] = copy
        return copy

    def is_pinned(self, tensor: Any) -> bool:
        return bool(self.values_of(tensor).is_pinned()) if self.use_gpu else self.storage_key(tensor) in self.pinned

    def tensor(self, spec: dict[str, Any]) -> Any:
        """Every tensor gets other values, so that two which swap places are told apart."""
        torch = self.torch
        dtype = getattr(torch, spec["dtype"])
        first = next(self.numbers)
        pattern = (torch.arange(127) * (1 + first // 127) + first) % 127
        pattern = (first >> torch.arange(127) % 16) % 2 if dtype == torch.bool else pattern
        pattern = pattern.float() if spec["quantized"] else pattern.to(dtype)
        storage = pattern.repeat(spec["storage_elements"] // 127 + 1)[: spec["storage_elements"]]
        if spec["quantized"]:
            storage = torch.quantize_per_tensor(storage, 1.0, 0, dtype)
        made = storage.as_strided(spec["sizes"], spec["strides"], spec["offset"])
        if spec["layout"] in ("sparse", "csr"):
            made = made.to_sparse() if spec["layout"] == "sparse" else made.to_sparse_csr()
        return made if self.use_gpu else torch.Tensor._make_subclass(self.recorder, made)

    def build(self, node: dict[str, Any]) -> Any:
        kind = node["kind"]
        if kind == "tensor":
            return self.tensor(node["tensor"])
        if kind in ("str", "bytes", "int", "none"):
            number = next(self.numbers)
            return {"str": f"text{number}", "bytes": b"bytes%d" % number, "int": number, "none": None}[kind]
        keys = [child["key"] for child in node["children"]]
        items = [self.build(child) for child in node["children"]]
        if kind in ("list", "tuple"):
            return items if kind == "list" else tuple(items)
        if kind == "namedtuple":
            return collections.namedtuple("NamedTuple", keys, rename=True)(*items)
        if kind == "dataclass":
            return dataclasses.make_dataclass("DataClass", keys)(*items)
        fields = {key: items[i] for i, key in enumerate(keys)}
        if kind == "defaultdict":
            return collections.defaultdict(list, fields)
        return collections.OrderedDict(fields) if kind == "ordereddict" else fields

    def fingerprint(self, tensor: Any) -> str:
        values = self.values_of(tensor)
        values = values.int_repr() if values.is_quantized else values
        step = max(values.numel() // 4096, 1) | 1
        digest = hashlib.sha256(repr(values.reshape(-1)[::step].tolist()).encode()).hexdigest()[:8]
        return f"a {tensor.dtype} tensor of shape {list(tensor.shape)} (values {digest})"

    def describe(self, data: Any, key: str = "", depth: int = 0) -> dict[str, Any]:
        node = {"key": key, "type": "None" if data is None else type(data).__name__, "type_id": id(type(data))}
        if isinstance(data, self.torch.Tensor):
            content = self.fingerprint(data)
            # An empty tensor has no memory for the driver to call pinned.
            pinned = self.is_pinned(data) or (self.use_gpu and self.values_of(data).numel() == 0)
            return {**node, "kind": "tensor", "type": "Tensor", "content": content, "pinned": pinned}
        items = items_of(data) if depth < MAX_DEPTH else None
        if items is None:
            return {**node, "kind": "leaf", "content": repr(data)[:200]}
        content = ""
        if isinstance(data, collections.defaultdict):
            content = f"a defaultdict of {getattr(data.default_factory, '__name__', data.default_factory)}"
        children = [self.describe(item, name, depth + 1) for name, item in items]
        return {**node, "kind": "container", "content": content, "children": children}


def items_of(data: Any) -> Iterator[tuple[str, Any]] | None:
    """A container's items, each with the Python that reaches it; None for anything else."""
    if isinstance(data, Mapping):
        return ((f"[{key!r}]", item) for key, item in data.items())
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return ((f".{name}", getattr(data, name)) for name in data._fields)
    if isinstance(data, (list, tuple)):
        return ((f"[{i}]", item) for i, item in enumerate(data))
    if dataclasses.is_dataclass(data):
        return ((f".{field.name}", getattr(data, field.name, None)) for field in dataclasses.fields(data))
    return None


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def needs_a_gpu(error: Exception) -> bool:
    words = ("cuda", "nvidia", "accelerator", "pin_memory=true", "pinned memory", "aten::_pin_memory")
    return isinstance(error, (RuntimeError, AssertionError)) and any(word in str(error).lower() for word in words)


def check(function_name: str, packages: str, gpu: int, request: dict[str, Any]) -> dict[str, Any]:
    if os.path.realpath(packages) not in map(os.path.realpath, sys.path):
        sys.path.insert(0, packages)
    try:
        torch = importlib.import_module("torch")
    except Exception as error:
        return {"broken_torch": f"the PyTorch in {packages} is broken: it cannot be imported: {explain(error)}"}
    step = f"pin memory for cuda:{gpu} with torch {torch.__version__}" if gpu >= 0 else "use torch"
    try:
        if gpu >= 0:
            torch.cuda.set_device(gpu)
            if torch.ones(1).is_pinned() or not torch.ones(1).pin_memory().is_pinned():
                raise RuntimeError("is_pinned() does not tell pinned from ordinary memory")
        batches = Batches(torch, gpu >= 0)
        step = f"load --pin-fn {function_name}"
        function = load_function(function_name)
        step = "build the batch"
        batch = batches.build(request)
        before = batches.describe(batch)
    except Exception as error:
        return {"trouble": f"cannot {step}: {explain(error)}"}
    send({"started": True})
    try:
        after = function(batch)
    except Exception as error:
        if isinstance(error, MemoryError) or needs_a_gpu(error):
            return {"trouble": f"the pin function needs a GPU or more memory: {explain(error)}"}
        return {"before": before, "after": before, "thrown": explain(error)}
    try:
        return {"before": before, "after": batches.describe(after)}
    except Exception as error:
        return {"trouble": f"cannot read what the pin function returned: {explain(error)}"}


if __name__ == "__main__":
    send(check(sys.argv[1], sys.argv[2], int(sys.argv[3]), receive()))
    os._exit(0)
