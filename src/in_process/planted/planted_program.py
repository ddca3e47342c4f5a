"""The selftest's program. With the argument `planted`, it reads one element past the end of a tensor."""

import ctypes
import sys

import torch

values = torch.ones(5)
ctypes.string_at(values.data_ptr(), 24 if sys.argv[1] == "planted" else 20)
