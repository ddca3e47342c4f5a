"""The test suite of docs/guides/kernels.md."""

import unittest

import torch

torch.ops.load_library("libdemo.so")


class WindowSum(unittest.TestCase):
    def test_sums_each_window(self) -> None:
        self.assertEqual(torch.ops.demo.window_sum(torch.ones(64), 8).tolist(), [8.0] * 8)
