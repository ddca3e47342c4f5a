"""Writes an operator call as the words of `memprobe op`."""

from __future__ import annotations

import math
from typing import Any

import torch

DTYPES = {
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"complex{bits}": f"c{bits}" for bits in (32, 64, 128)},
    **{f"{sign}int{bits}": f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float8_{kind}": f"f8{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
    **{"bfloat16": "bf16", "bool": "bool", "quint8": "qu8", "qint8": "qi8", "qint32": "qi32"},
}
# Up to this many values are listed: of any tensor, of one whose values may matter, and of one whose values do.
FEW, SOME, MANY = 16, 1024, 16384
# `--unset` puts a check in the place of Tensor.tolist, and recording a value is no use of it.
as_list = torch.Tensor.__mro__[1].tolist


class UnwritableError(Exception):
    """Its text says why the call cannot be in a plan."""


def is_plain(tensor: torch.Tensor) -> bool:
    """Not a subclass, a meta tensor, or a wrapper such as vmap's, which has no storage."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not (tensor.is_cpu or tensor.is_cuda):
        return False
    return tensor.layout != torch.strided or bool(
        torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)
    )


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).replace("torch.", "")
    if name not in DTYPES:
        raise UnwritableError(f"no literal has the dtype {name}")
    return DTYPES[name]


def sizes_text(sizes: Any) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def number_text(number: Any) -> str:
    if isinstance(number, complex):
        return f"{number.real}{number.imag:+}j"
    return str(int(number) if isinstance(number, bool) else number)


def listed(values: torch.Tensor) -> str:
    digits = 17 if values.dtype == torch.float64 else 9
    return "=" + ",".join(
        f"{one:.{digits}g}" if isinstance(one, float) else number_text(one) for one in as_list(values)
    )


def holds_indices(reals: torch.Tensor, shape: torch.Size) -> bool:
    """Whether all are whole numbers, or a column is, as that of the batch numbers among boxes."""
    whole = reals == reals.trunc()
    is_table = len(shape) == 2 and shape[1] <= FEW and len(reals) == shape.numel()
    return bool(whole.reshape(shape).all(0).any() if is_table else whole.all() and reals.max() > 1)


def values_text(tensor: torch.Tensor, is_custom: bool, in_full: bool) -> str:
    """A range stands for a large tensor only where any values from it are as valid as the real ones."""
    stored = tensor.as_strided(
        [min(size, 1) if step == 0 else size for size, step in zip(tensor.shape, tensor.stride())], tensor.stride()
    )
    values = (stored.dequantize() if tensor.is_quantized else stored.detach()).cpu().reshape(-1)
    if values.is_complex():
        return listed(values.to(torch.complex128)) if 0 < len(values) <= FEW else ""
    is_index = values.dtype in (torch.int32, torch.int64)
    if values.dtype != torch.float64:
        values = values.to(torch.float32 if values.is_floating_point() else torch.int64)
    if len(values) == 0 or bool((values == values[0]).all()):
        return listed(values[:1]) if len(values) else ""
    if is_index and torch.equal(values, torch.arange(len(values))):
        return "=ascending"
    if values.is_floating_point():
        matters = is_custom and holds_indices(values, tensor.shape)
    else:
        matters = is_index and (is_custom or bool((values[1:] >= values[:-1]).all()))
    may_matter = in_full or not values.is_floating_point() or not bool(values.isfinite().all())
    if len(values) <= (MANY if matters else SOME if may_matter else FEW):
        return listed(values)
    if matters:
        raise UnwritableError(f"it has more than {MANY} values that would have to be kept")
    finite = values[values.isfinite()]
    return listed(torch.stack([finite.min(), finite.max()])).replace(",", "..") if len(finite) else "=nan"


def sparse_text(tensor: torch.Tensor) -> str:
    start = f"{dtype_name(tensor.dtype)}:{sizes_text(tensor.shape)}"
    if tensor.layout == torch.sparse_coo and tensor.dense_dim() == 0:
        return f"{start}:sparse:nnz{tensor._nnz()}{'' if tensor.is_coalesced() else ':uncoalesced'}"
    if tensor.layout == torch.sparse_csr and tensor.dim() == 2 and tensor.values().dim() == 1:
        return f"{start}:csr:nnz{tensor._nnz()}"
    raise UnwritableError(f"no literal has this kind of {tensor.layout} tensor")


class CallWriter:
    def __init__(self, schema: Any, args: Any, kwargs: Any, on_gpu: bool, in_full: bool) -> None:
        self.schema, self.on_gpu, self.in_full = schema, on_gpu, in_full
        self.given = {**{one.name: value for one, value in zip(schema.arguments, args)}, **kwargs}
        self.is_custom = not schema.name.startswith("aten::")

    def words(self) -> list[str]:
        words = [".".join(filter(None, (self.schema.name, self.schema.overload_name)))]
        for position, argument in enumerate(self.schema.arguments):
            if argument.name in self.given:
                by_name = argument.kwarg_only or len(words) <= position
                words.append(f"{argument.name}=" * by_name + self.literal(self.given[argument.name], argument))
        return words + ["--device", "cuda"] * self.on_gpu

    def literal(self, value: Any, argument: Any) -> str:
        if isinstance(value, torch.Tensor):
            is_out = argument.kwarg_only and argument.alias_info is not None and argument.alias_info.is_write
            return self.tensor(value, is_out)
        if isinstance(value, (list, tuple)):
            return "[" + ",".join(self.literal(item, argument) for item in value) + "]"
        if isinstance(value, (bool, int, float, complex)):
            return self.number(value, str(argument.type))
        if isinstance(value, str):
            return f"'{value}'"
        if isinstance(value, torch.Generator):
            return "generator"
        if isinstance(value, torch.dtype):
            return dtype_name(value)
        if isinstance(value, torch.device) and value.type in ("cpu", "cuda"):
            return str(value.type)
        if value is None or isinstance(value, (torch.layout, torch.memory_format)):
            return str(value).lower().replace("torch.", "").lstrip("_")
        raise UnwritableError(f"no literal has the type {type(value).__name__}")

    def number(self, value: Any, type_name: str) -> str:
        if "Tensor" in type_name:  # Python hands over a number where it would wrap one
            dtype = {bool: "bool", int: "i64", float: "f64", complex: "c128"}[type(value)]
            return f"{dtype}:scalar{':cpu' * self.on_gpu}={number_text(value)}"
        if isinstance(value, int) and abs(value) >= 2**63 and value != -(2**63):
            return str(float(value))
        is_flag = "bool" in type_name or (isinstance(value, bool) and "number" in type_name)
        return str(bool(value)).lower() if is_flag else number_text(value)

    def tensor(self, tensor: torch.Tensor, is_out: bool) -> str:
        if tensor.is_nested or tensor._is_zerotensor():
            raise UnwritableError("no literal is a nested or a zero tensor")
        place = ":cpu" * (self.on_gpu and tensor.is_cpu)
        if tensor.layout != torch.strided:
            return sparse_text(tensor) + place
        text = f"{dtype_name(tensor.dtype)}:{sizes_text(tensor.shape)}"
        if tensor.is_quantized:
            if tensor.qscheme() != torch.per_tensor_affine:
                raise UnwritableError("no literal is quantized by channel")
            text += f":scale{tensor.q_scale()}:zero{tensor.q_zero_point()}"
        if tensor.numel() == 0:
            return text + place
        if list(tensor.stride()) != [math.prod(tensor.shape[d + 1 :]) for d in range(tensor.dim())]:
            text += ":strides" + sizes_text(tensor.stride())
        shift, offset_bytes = tensor.data_ptr() % tensor.element_size(), tensor.storage_offset() * tensor.element_size()
        if shift or offset_bytes:
            text += f":byteoffset{offset_bytes + shift}" if shift else f":offset{tensor.storage_offset()}"
        if tensor.data_ptr() == offset_bytes:
            raise UnwritableError("a tensor has lost its storage")
        return text + place + ("" if is_out else values_text(tensor, self.is_custom, self.in_full))
