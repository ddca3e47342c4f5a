"""Runs the samples that PyTorch tests itself with (OpInfo), forwards and backwards, for `memprobe run --record`."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

SAMPLES = {torch.float32: 6, torch.complex64: 2, torch.int64: 2}


def replay(info: Any, sample: Any) -> None:
    # Without autograd, composite operators are seen whole; with it, their parts and their gradients are.
    with contextlib.suppress(Exception):
        for output in tree_leaves(info(sample.input, *sample.args, **sample.kwargs)):
            if isinstance(output, torch.Tensor) and output.requires_grad:
                output.backward(torch.ones_like(output), retain_graph=True)
    with contextlib.suppress(Exception), torch.inference_mode():
        info(sample.input, *sample.args, **sample.kwargs)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for dtype, info in itertools.product(SAMPLES, op_db):
        if dtype in info.supported_dtypes("cpu"):
            with_gradient = info.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
            for sample in itertools.islice(info.sample_inputs("cpu", dtype, with_gradient), SAMPLES[dtype]):
                replay(info, sample)


if __name__ == "__main__":
    main()
