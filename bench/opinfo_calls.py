"""Turns the samples that PyTorch tests itself with (OpInfo) into memprobe calls.

Each sample runs in Python, forwards and backwards. Every aten:: call that returns is written down with its tensors.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import warnings
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SAMPLES = 12
CALLS_PER_DTYPE = {torch.float32: 3, torch.complex64: 1, torch.int64: 1}
MAX_ELEMENTS = 1 << 18


class UnwritableError(Exception):
    """A value that a .npy file or a literal cannot hold."""


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.files = 0
        self.dtype = torch.float32
        self.calls: list[list[str]] = []
        self.forms: dict[tuple[str, Any], set[str]] = collections.defaultdict(set)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {**{a.name: value for a, value in zip(operator._schema.arguments, args)}, **(kwargs or {})}
        for argument in operator._schema.arguments:
            if str(argument.type) == "Tensor" and isinstance(given.get(argument.name), (int, float, complex)):
                given[argument.name] = torch.tensor(given[argument.name])  # Python wraps these on the way in
        known = self.forms[operator.name(), self.dtype]
        form = repr([getattr(value, "shape", value) for value in tree_leaves(given)])
        words = None
        if operator.namespace == "aten" and form not in known and len(known) < CALLS_PER_DTYPE[self.dtype]:
            with contextlib.suppress(UnwritableError):
                words = [operator.name(), *(f"{name}={self.literal(value)}" for name, value in given.items())]
        result = operator(*args, **(kwargs or {}))
        if words is not None:
            known.add(form)
            self.calls.append(words)
        return result

    def literal(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if isinstance(value, (list, tuple)):
            return "[" + ",".join(map(self.literal, value)) + "]"
        if isinstance(value, str):
            return f"'{value}'"
        if value is None or isinstance(value, (int, float, complex, torch.device)):
            return str(value).lower().strip("()")
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return str(value)
        raise UnwritableError

    def tensor(self, value: Any) -> str:
        if value.layout != torch.strided or value.numel() > MAX_ELEMENTS:
            raise UnwritableError
        try:
            array = value.numpy(force=True)
        except (TypeError, RuntimeError) as error:
            raise UnwritableError from error
        self.files += 1
        numpy.save(self.folder / f"{self.files}.npy", array)
        return f"@{self.folder}/{self.files}.npy"


def replay(info: Any, sample: Any, recorder: Recorder) -> None:
    # Without autograd, composite operators are seen whole; with it, their parts and their gradients are.
    with contextlib.suppress(Exception), recorder:
        result = info(sample.input, *sample.args, **sample.kwargs)
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and output.requires_grad:
                output.backward(torch.ones_like(output), retain_graph=True)
    with contextlib.suppress(Exception), torch.inference_mode(), recorder:
        info(sample.input, *sample.args, **sample.kwargs)


def record_calls(folder: Path) -> list[list[str]]:
    """The words of each call. Their tensors are saved in the folder."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    recorder = Recorder(folder)
    for recorder.dtype, info in itertools.product(CALLS_PER_DTYPE, op_db):
        if recorder.dtype in info.supported_dtypes("cpu"):
            with_gradient = info.supports_autograd and (recorder.dtype.is_floating_point or recorder.dtype.is_complex)
            for sample in itertools.islice(info.sample_inputs("cpu", recorder.dtype, with_gradient), SAMPLES):
                replay(info, sample, recorder)
    return recorder.calls
