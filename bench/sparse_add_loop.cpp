// The loop of `memprobe leak --shape 16x16` as a program of its own, for heaptrack to watch.

#include <ATen/core/Tensor.h>
#include <ATen/ops/add.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/sparse_coo_tensor.h>

int main() {
  for (int i = 0; i < 1000; ++i) {
    const at::Tensor indices = at::arange(16, at::kLong).view({2, 8});
    at::add(at::rand({16, 16}), at::sparse_coo_tensor(indices, at::rand({8}), {16, 16}));
  }
}
