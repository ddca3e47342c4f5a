// The operator of docs/guides/kernels.md. It has a bug on purpose.

#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

/// Sums each run of `width` elements.
at::Tensor window_sum(const at::Tensor& signal, std::int64_t width) {
  TORCH_CHECK(signal.dim() == 1 && width > 0 && width <= 1024, "needs a 1-d signal and a width from 1 to 1024");
  const at::Tensor dense = signal.contiguous();
  at::Tensor sums = at::zeros({(dense.numel() + width - 1) / width}, dense.options());
  const float* in = dense.data_ptr<float>();
  auto* out = sums.data_ptr<float>();
  for (std::int64_t window = 0; window < sums.numel(); ++window) {
    for (std::int64_t i = 0; i < width; ++i) out[window] += in[window * width + i];
  }
  return sums;
}

TORCH_LIBRARY(demo, library) { library.def("window_sum(Tensor signal, int width) -> Tensor", window_sum); }
