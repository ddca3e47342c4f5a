"""Describes a batch as a tree of plain values, for pin_batch.py."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import hashlib
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

MAX_DEPTH = 100
MAX_NODES = 1_000_000
# What these refer to is no part of a batch.
OPAQUE = (str, bytes, bytearray, range, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


def values_of(torch: Any, tensor: Any) -> Any:
    """The plain, dense tensor that holds the elements."""
    with torch._C.DisableTorchFunction():
        if tensor.is_sparse:
            return tensor._values()
        return tensor.detach() if tensor.layout == torch.strided else tensor.values()


def items_of(data: Any) -> list[tuple[str, Any]] | None:
    """A container's items, each with the Python that reaches it; None for anything else."""
    if isinstance(data, Mapping):
        return [(f"[{key!r}]", item) for key, item in data.items()]
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return [(f".{name}", getattr(data, name)) for name in data._fields]
    if isinstance(data, Sequence):
        return [(f"[{i}]", item) for i, item in enumerate(data)]
    if dataclasses.is_dataclass(data):
        return [(f".{field.name}", getattr(data, field.name, None)) for field in dataclasses.fields(data)]
    return None


def attributes_of(data: Any, items: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Those that the items do not already stand for, as they do for a UserDict's `data`."""
    found = dict(getattr(data, "__dict__", {}))
    for owner in type(data).__mro__:
        slots = (name for name, slot in vars(owner).items() if isinstance(slot, types.MemberDescriptorType))
        if "__slots__" in vars(owner):
            found.update({name: getattr(data, name) for name in slots if hasattr(data, name)})

    def holds_the_items(value: Any) -> bool:
        inner = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
        return len(inner) == len(items) != 0 and all(one is item for one, (_, item) in zip(inner, items))

    keys = {key for key, _ in items}
    return [
        (f".{name}", value) for name, value in found.items() if f".{name}" not in keys and not holds_the_items(value)
    ]


class Describer:
    def __init__(self, torch: Any, is_pinned: Callable[[Any], bool]) -> None:
        self.torch = torch
        self.is_pinned = is_pinned
        self.nodes = 0
        self.tensors = 0
        # For each class that has a pin_memory of its own, the nodes of its objects.
        self.own_pins: dict[Any, list[dict[str, Any]]] = collections.defaultdict(list)

    def fingerprint(self, tensor: Any) -> str:
        values = values_of(self.torch, tensor)
        values = values.int_repr() if values.is_quantized else values
        step = max(values.numel() // 4096, 1) | 1
        digest = hashlib.sha256(repr(values.reshape(-1)[::step].tolist()).encode()).hexdigest()[:8]
        return f"a {tensor.dtype} tensor of shape {list(tensor.shape)} (values {digest})"

    def describe(self, data: Any, key: str = "", attribute: bool = False, above: Sequence[int] = ()) -> dict[str, Any]:
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise ValueError(f"it reaches more than {MAX_NODES:,} objects")
        name = "None" if data is None else type(data).__name__
        node: dict[str, Any] = {"key": key, "attribute": attribute, "type": name, "type_id": id(type(data))}
        if isinstance(data, self.torch.Tensor):
            self.tensors += 1
            content = self.fingerprint(data)
            return {**node, "kind": "tensor", "type": "Tensor", "content": content, "pinned": self.is_pinned(data)}
        if id(data) in above or len(above) == MAX_DEPTH:
            return {**node, "kind": "leaf", "content": f"a {name} that is not followed"}
        items = None if isinstance(data, OPAQUE) else items_of(data)
        attributes = [] if isinstance(data, OPAQUE) else attributes_of(data, items or [])
        if items is None and not attributes:
            # A copy has another address.
            return {**node, "kind": "leaf", "content": re.sub(r" at 0x[0-9a-f]+", "", repr(data))[:200]}
        node.update(kind="container", content="")
        if isinstance(data, collections.defaultdict):
            node["content"] = f"a defaultdict of {getattr(data.default_factory, '__name__', data.default_factory)}"
        if callable(getattr(type(data), "pin_memory", None)):
            self.own_pins[type(data)].append(node)
        above = (*above, id(data))
        node["children"] = [self.describe(item, name, False, above) for name, item in items or []]
        node["children"] += [self.describe(value, name, True, above) for name, value in attributes]
        return node

    def watch_own_pins(self) -> None:
        """From here on, the nodes tell whether their class's pin_memory has run."""

        def watched(method: Any, nodes: list[dict[str, Any]]) -> Any:
            def pin_memory(*args: Any, **kwargs: Any) -> Any:
                for node in nodes:
                    node["own_pin_ran"] = True
                return method(*args, **kwargs)

            for node in nodes:
                node["own_pin_ran"] = False
            return functools.wraps(method)(pin_memory)

        for owner, nodes in self.own_pins.items():
            owner.pin_memory = watched(owner.pin_memory, nodes)
