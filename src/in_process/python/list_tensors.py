"""Tells where the tensors of a `torch.save` file lie, as JSON on descriptor 3; or, as a string, why it cannot.

It needs no torch, and runs no code from the file: whatever the pickle names becomes a stand-in that does nothing.
"""

from __future__ import annotations

import collections
import json
import pickle
import struct
import sys
import zipfile
from typing import IO, Any, Iterator

OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_BYTES = {
    **dict.fromkeys(["Bool", "Byte", "Char", "QInt8", "QUInt8", "QUInt4x2", "QUInt2x4", "Untyped"], 1),
    **dict.fromkeys(["Short", "Half", "BFloat16"], 2),
    **dict.fromkeys(["Int", "Float", "QInt32"], 4),
    **dict.fromkeys(["Long", "Double", "ComplexFloat"], 8),
    "ComplexDouble": 16,
}
# Newer dtypes have no storage class, and are named beside the storage.
NAMED_DTYPE_BYTES = {"uint16": 2, "uint32": 4, "complex32": 4, "uint64": 8}


class UnusableError(Exception):
    """Its text is for the user."""


class StandIn:
    """Takes the place of a class or function, and keeps what the pickle hands to it."""

    name = ""
    arguments: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> StandIn:
        made = super().__new__(cls)
        made.arguments, made.items, made.state = arguments, {}, None
        return made

    def __call__(self, *arguments: Any) -> StandIn:
        return StandIn(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class Storage:
    def __init__(self, kind: Any, key: str, count: int) -> None:
        self.kind = kind.name.rpartition(".")[2].replace("Storage", "")
        self.key = key
        self.size_bytes = count * STORAGE_BYTES[self.kind]


class InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        return type("StandIn", (StandIn,), {"name": f"{module}.{name}"})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":
            return saved[1]  # the old format keeps the source of a module's class
        return self.storages.setdefault(saved[2], Storage(saved[1], saved[2], saved[4]))


class Checkpoint:
    """The unpickled content, and for each storage where its bytes start and how many there are."""

    def __init__(self, file: IO[bytes]) -> None:
        self.content: Any = None
        self.places: dict[str, tuple[int, int]] = {}
        self.byte_order = "little"
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        self.read_zip(file) if is_zip else self.read_old_format(file)

    def read_zip(self, file: IO[bytes]) -> None:
        archive = zipfile.ZipFile(file)
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        for member in members.values():
            if member.CRC == 0:  # as after torch.serialization.set_crc32_options(False)
                del member.CRC  # zipfile then checks none
        if "data.pkl" not in members:
            raise UnusableError(
                "it is a zip archive, but not of torch.save; from a .npz, save one array with numpy.save"
            )
        unpickler = InertUnpickler(archive.open(members["data.pkl"]))
        self.content = unpickler.load()
        if "byteorder" in members:
            self.byte_order = archive.read(members["byteorder"]).decode()
        for key in unpickler.storages:
            member = members[f"data/{key}"]
            if member.compress_type != zipfile.ZIP_STORED:
                raise UnusableError("its tensors were compressed after it was saved; load it and save it again")
            file.seek(member.header_offset + 26)  # the lengths of the name and the extra field end the local header
            self.places[key] = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), member.file_size

    def read_old_format(self, file: IO[bytes]) -> None:
        if InertUnpickler(file).load() != OLD_FORMAT_MAGIC:
            raise UnusableError("it is a pickle, but not of torch.save")
        for _ in ("version", "machine"):
            InertUnpickler(file).load()
        unpickler = InertUnpickler(file)
        self.content = unpickler.load()
        keys = InertUnpickler(file).load()
        position = file.tell()
        for key in keys:
            self.places[key] = position + 8, unpickler.storages[key].size_bytes  # each starts with its length
            position = sum(self.places[key])

    def describe(self, tensor: StandIn) -> dict[str, Any]:
        builder = tensor.name.rpartition("._rebuild_")[2]
        if builder not in ("tensor", "tensor_v2", "tensor_v3", "qtensor"):
            return {"flaw": "that tensor is not a dense one with its values in the file"}
        storage, offset, shape, strides, *more = tensor.arguments
        dtype, element_bytes = storage.kind.replace("Complex", "c"), STORAGE_BYTES[storage.kind]
        if builder == "tensor_v3":
            dtype = more[2].name
            element_bytes = NAMED_DTYPE_BYTES.get(dtype.rpartition(".")[2], 1)
        if any(isinstance(flags, dict) and (flags.get("conj") or flags.get("neg")) for flags in more):
            return {"flaw": "that tensor is a lazy view; save it after resolve_conj() and resolve_neg()"}
        start, size_bytes = self.places[storage.key]
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        numbers_fit = len(shape) == len(strides) and all(0 <= number < 2**57 for number in (offset, *shape, *strides))
        if not numbers_fit or (0 not in shape and (offset + span) * element_bytes > size_bytes):
            return {"flaw": "that tensor does not fit its storage"}
        found = {"dtype": dtype, "shape": list(map(int, shape)), "strides": list(map(int, strides))}
        if builder == "qtensor":
            if more[0][0].name != "torch.per_tensor_affine":
                return {"flaw": "that tensor is quantized by channel"}
            found.update(scale=float(more[0][1]), zero_point=int(more[0][2]))
        return {**found, "start": start + offset * element_bytes, "swapped": self.byte_order != sys.byteorder}


def tensors_under(value: Any, path: tuple[str, ...], above: frozenset[int]) -> Iterator[tuple[str, StandIn]]:
    """A key is the way to a tensor, with dots between the steps. A module's tensors get their state_dict names."""
    if id(value) in above:
        return
    parts: list[tuple[Any, Any]] = []
    if isinstance(value, dict):
        parts = [(None if key in ("_parameters", "_buffers", "_modules") else key, item) for key, item in value.items()]
    elif isinstance(value, (list, tuple)):
        parts = list(enumerate(value))
    elif isinstance(value, StandIn) and value.name.startswith("torch._utils._rebuild_parameter"):
        parts = [(None, value.arguments[0])]
    elif isinstance(value, StandIn) and value.name.startswith("torch._tensor._rebuild_from_type"):
        parts = [(None, value.arguments[0](*value.arguments[2]))]
    elif isinstance(value, StandIn) and value.name.startswith("torch._utils._rebuild_"):
        yield ".".join(path), value
    elif isinstance(value, StandIn):
        parts = [(None, value.arguments), (None, value.items), (None, value.state)]
    for step, part in parts:
        yield from tensors_under(part, path if step is None else (*path, str(step)), above | {id(value)})


def listing(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            saved = Checkpoint(file)
        return {key: saved.describe(tensor) for key, tensor in tensors_under(saved.content, (), frozenset())}
    except UnusableError as error:
        return str(error)
    except Exception as error:
        return f"it is damaged or cut short ({type(error).__name__}: {error})"


if __name__ == "__main__":
    with open(3, "w", encoding="utf-8", errors="replace") as answer:
        json.dump(listing(sys.argv[1]), answer, ensure_ascii=False)
