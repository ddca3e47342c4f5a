"""Sends one batch through a pin function, and describes it before and after. memprobe judges the descriptions.

The request and the replies are JSON messages on descriptor 3, each after its length. Any Python from 3.8 runs it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import itertools
import json
import os
import struct
import sys
from collections.abc import Callable
from typing import Any

from back_end import start_device
from batch_view import Describer, values_of

CHANNEL = 3
LENGTH = struct.Struct("=Q")


def send(message: dict[str, Any]) -> None:
    body = json.dumps(message, ensure_ascii=False).encode(errors="replace")
    with open(CHANNEL, "wb", closefd=False) as channel:
        channel.write(LENGTH.pack(len(body)) + body)


def receive() -> Any:
    with open(CHANNEL, "rb", closefd=False) as channel:
        return json.loads(channel.read(LENGTH.unpack(channel.read(LENGTH.size))[0]))


def load_file(path: str) -> Any:
    """It takes the name that an import would give it, so that other modules and spawned workers find its classes."""
    sys.path.insert(0, os.path.dirname(path))
    stem = os.path.basename(path)[: -len(".py")]
    for name in stem, f"memprobe_{len(sys.modules)}":
        if getattr(sys.modules.get(name), "__file__", None) == path:
            return sys.modules[name]
        spec = importlib.util.spec_from_file_location(name, path)
        if name not in sys.modules and "." not in name and spec is not None and spec.loader is not None:
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    raise ImportError(path)


def load_function(name: str) -> Any:
    """Finds MODULE:FUNCTION or FILE.py:FUNCTION."""
    where, _, attributes = name.rpartition(":")
    found = load_file(where) if where.endswith(".py") else importlib.import_module(where)
    return functools.reduce(getattr, attributes.split("."), found)


def load_pin_function(name: str) -> Callable[[Any], Any]:
    """A `device` argument without a default gets None."""
    found = load_function(name)
    parameters = list(inspect.signature(found).parameters.values())
    needs_device = any(p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters[1:2])
    return lambda batch: found(batch, None) if needs_device else found(batch)


def users_batch(torch: Any, source: str) -> Any:
    made = load_function(source)()
    if not isinstance(made, torch.utils.data.DataLoader):
        return made
    made.pin_memory = False  # the batch is wanted as the pin function would get it
    for batch in made:
        return batch
    raise ValueError("its DataLoader is empty")


class PinRecorder:
    """Without a GPU, stands in for the pin_memory and is_pinned of every tensor."""

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        # Holding each pinned copy keeps its address from being used again.
        self.pinned: dict[int, Any] = {}
        torch.Tensor.pin_memory = lambda tensor, device=None: self.pin(tensor)
        torch.Tensor.is_pinned = lambda tensor, device=None: self.is_pinned(tensor)

    def storage_key(self, tensor: Any) -> int:
        """The same for all views of one storage, an empty one too."""
        values = values_of(self.torch, tensor)
        storage = values.untyped_storage() if hasattr(values, "untyped_storage") else values.storage()
        return int(storage._cdata)

    def pin(self, tensor: Any) -> Any:
        copy = tensor.clone()
        self.pinned[self.storage_key(copy)] = copy
        return copy

    def is_pinned(self, tensor: Any) -> bool:
        return self.storage_key(tensor) in self.pinned


class NoPinnedMemoryError(Exception):
    pass


def pin_test(torch: Any, device: str) -> Callable[[Any], bool]:
    if device == "cpu":
        return PinRecorder(torch).is_pinned
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    else:
        start_device(torch, device)
        try:
            torch.ones(1).pin_memory()
        except RuntimeError as error:
            raise NoPinnedMemoryError(str(error)) from error
    if torch.ones(1).is_pinned() or not torch.ones(1).pin_memory().is_pinned():
        raise RuntimeError("is_pinned() does not tell pinned from ordinary memory")
    # An empty tensor has no memory for the driver to call pinned.
    return lambda tensor: bool(values_of(torch, tensor).is_pinned() or values_of(torch, tensor).numel() == 0)


class Literals:
    """Builds the batch that a command line describes."""

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.numbers = itertools.count(1)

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
        return made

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


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def needs_a_gpu(error: Exception) -> bool:
    words = ("cuda", "nvidia", "accelerator", "pin_memory=true", "pinned memory", "aten::_pin_memory")
    return isinstance(error, (RuntimeError, AssertionError)) and any(word in str(error).lower() for word in words)


def check(
    function_name: str, packages: str, device: str, source: str, modules: list[str], request: Any
) -> dict[str, Any]:
    if os.path.realpath(packages) not in map(os.path.realpath, sys.path):
        sys.path.insert(0, packages)
    try:
        torch = importlib.import_module("torch")
    except Exception as error:
        return {"broken_torch": f"the PyTorch in {packages} is broken: it cannot be imported: {explain(error)}"}
    step = f"pin memory for {device} with torch {torch.__version__}" if device != "cpu" else "use torch"
    try:
        sys.path.append(os.getcwd())
        for module in modules:
            importlib.import_module(module)
        is_pinned = pin_test(torch, device)
        step = f"load --pin-fn {function_name}"
        function = load_pin_function(function_name)
        step = f"get a batch from {source}" if source else "build the batch"
        batch = users_batch(torch, source) if source else Literals(torch).build(request)
        describer = Describer(torch, is_pinned)
        before = describer.describe(batch)
        if source and describer.tensors == 0:
            return {
                "trouble": f"{source} gave a {type(batch).__name__} with no tensor in it, so there is nothing to pin"
            }
        describer.watch_own_pins()
    except NoPinnedMemoryError as error:
        return {"not_on_device": f"the back end has no pinned memory: {error}"[:2000]}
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
        return {"before": before, "after": Describer(torch, is_pinned).describe(after)}
    except Exception as error:
        return {"trouble": f"cannot read what the pin function returned: {explain(error)}"}


if __name__ == "__main__":
    _, pin_function, site_packages, device_name, batch_source, *imports = sys.argv
    del sys.argv[1:]  # the user's module may parse them
    send(check(pin_function, site_packages, device_name, batch_source, imports, receive()))
    os._exit(0)
