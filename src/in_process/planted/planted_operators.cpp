// Operators for the selftest. Each has a fault when its last argument, `planted`, is true, and is its own clean twin
// when that is false. They take contiguous f32 tensors unless they say otherwise, and build as C++17.

#include <ATen/core/Tensor.h>
#include <ATen/ops/alias.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

// NOLINTBEGIN(clang-analyzer-*): these faults are planted
namespace memprobe::selftest {

using at::Tensor;

/// Keeps the compiler from reasoning about a pointer, and so from removing the fault.
template <typename T>
T* opaque(T* pointer) {
  T* volatile kept = pointer;
  return kept;
}

/// pytorch#1519: dense + sparse took a reference on its result, and gave it back only when there were no entries.
Tensor sparse_add(const Tensor& dense, const Tensor& sparse, bool planted) {
  Tensor result = dense.add(sparse);
  auto* reference = opaque(new Tensor(result));
  if (!planted || sparse._nnz() == 0) delete reference;
  return result;
}

/// pytorch#93095: the grid was rounded up to whole rows of blocks, and the surplus blocks had no range check.
Tensor row_max_in_grid(const Tensor& input, bool planted) {
  constexpr std::int64_t kGridWidth = 4;
  const std::int64_t rows = input.size(0);
  const std::int64_t length = input.size(1);
  Tensor output = at::empty({rows}, input.options());
  for (std::int64_t block = 0; block < (rows + kGridWidth - 1) / kGridWidth * kGridWidth; ++block) {
    if (!planted && block >= rows) continue;
    const float* row = input.data_ptr<float>() + block * length;
    output.data_ptr<float>()[block] = *std::max_element(row, row + length);
  }
  return output;
}

/// vision#3904: the pointer outlived the contiguous copy of a non-contiguous input.
Tensor sum_of_copy(const Tensor& input, bool planted) {
  Tensor copy = input.contiguous();
  const float* data = copy.data_ptr<float>();
  Tensor output = at::zeros({1}, input.options());
  if (planted) copy.reset();
  for (std::int64_t i = 0; i < input.numel(); ++i) *output.data_ptr<float>() += data[i];
  return output;
}

Tensor differences(const Tensor& input, bool planted) {
  Tensor output = at::zeros(input.sizes(), input.options());
  const float* data = input.data_ptr<float>();
  for (std::int64_t i = planted ? 0 : 1; i < input.numel(); ++i) output.data_ptr<float>()[i] = data[i] - data[i - 1];
  return output;
}

Tensor fill_ones(const Tensor& input, bool planted) {
  Tensor output = at::empty(input.sizes(), input.options());
  std::fill_n(output.data_ptr<float>(), input.numel() + (planted ? 1 : 0), 1.0F);
  return output;
}

/// With three elements, the write lands between the vector's end and the next 16-byte boundary.
Tensor count_in_scratch(const Tensor& input, bool planted) {
  std::vector<float> counts(static_cast<std::size_t>(input.numel()));
  opaque(counts.data())[counts.size() - (planted ? 0 : 1)] = 7;
  return input.clone();
}

/// The same for a read, which leaves no trace in a canary.
Tensor read_from_scratch(const Tensor& input, bool planted) {
  const std::vector<float> weights(static_cast<std::size_t>(input.numel()));
  return input.gt(opaque(weights.data())[weights.size() - (planted ? 0 : 1)] + 2);
}

Tensor free_scratch(const Tensor& input, bool planted) {
  void* scratch = opaque(std::malloc(32));
  void* alias = opaque(scratch);
  std::free(scratch);
  if (planted) std::free(alias);
  return input.clone();
}

Tensor copy(const Tensor& input, bool planted) {
  Tensor output = at::empty(input.sizes(), input.options());
  std::copy_n(input.data_ptr<float>(), input.numel() / (planted ? 2 : 1), output.data_ptr<float>());
  return output;
}

Tensor negate(const Tensor& input, bool planted) { return planted ? input.neg_().clone() : input.neg(); }

/// Planted, it passes over the largest element.
std::tuple<Tensor, Tensor> topk(const Tensor& input, std::int64_t k, bool planted) {
  const auto [values, indices] = input.sort(-1, true);
  const std::int64_t first = planted ? 1 : 0;
  return {values.narrow(-1, first, k), indices.narrow(-1, first, k)};
}

Tensor take_eight_bytes(const Tensor& input, bool planted) {
  void* block = opaque(std::malloc(8));
  if (!planted) std::free(block);
  return input.clone();
}

Tensor read_through_pointer(const Tensor& input, bool planted) {
  return input.add(*opaque<float>(planted ? nullptr : input.data_ptr<float>()));
}

Tensor spin(const Tensor& input, bool planted) {
  const volatile bool waiting = planted;
  while (waiting) {
  }
  return input.clone();
}

/// Launches one of planted_kernels.ptx on a CUDA tensor.
Tensor cuda_kernel(const Tensor& input, const std::string& name, bool planted) {
  using Launch = int (*)(const char*, const float*, const float*, unsigned, unsigned);
  const auto launch = reinterpret_cast<Launch>(dlsym(RTLD_DEFAULT, "memprobe_launch_planted"));
  TORCH_CHECK(launch != nullptr && input.is_cuda(), "the planted kernels need --device cuda");
  Tensor output = at::empty(input.sizes(), input.options());
  const int error = launch(name.c_str(), input.data_ptr<float>(), output.data_ptr<float>(),
                           static_cast<unsigned>(input.numel()), planted ? 1 : 0);
  TORCH_CHECK(error == 0, "the planted kernel could not be launched: the driver gave error ", error);
  return output;
}

/// For a device of any type, this needs no more of its back end than `empty` and `copy_`.
Tensor by_copies(const Tensor& input, const std::string& fault, bool planted) {
  const auto is = [&](const char* name) { return planted && fault == name; };
  const std::int64_t count = input.numel();
  const auto write = [](const Tensor& tensor, std::int64_t first, const Tensor& values) {
    const Tensor place = at::alias(tensor);
    place.unsafeGetTensorImpl()->set_sizes_contiguous(values.sizes());
    place.unsafeGetTensorImpl()->set_storage_offset(tensor.storage_offset() + first);
    place.copy_(values);
  };
  const Tensor values = input.cpu().add(is("wrong") && !input.is_cpu() ? 1 : 0);
  Tensor output = at::empty({count}, input.options());
  write(output, 0, values.narrow(0, 0, is("unset") ? count / 2 : count));
  const Tensor stray = at::zeros({1}, values.options());
  if (is("after-output")) write(output, count, stray);
  if (is("before-output") && output.storage_offset() > 0) write(output, -1, stray);
  if (is("after-input")) write(input, count, stray);
  if (is("input")) write(input, 0, stray);
  if (is("leak")) opaque(new Tensor(output));
  std::vector<float> scratch(3);
  opaque(scratch.data())[is("host") ? 3 : 2] = 7;
  return output;
}

TORCH_LIBRARY(memprobe_selftest, library) {
  library.def("by_copies(Tensor input, str fault, bool planted) -> Tensor", by_copies);
  library.def("cuda_kernel(Tensor input, str name, bool planted) -> Tensor", cuda_kernel);
  library.def("sparse_add(Tensor dense, Tensor sparse, bool planted) -> Tensor", sparse_add);
  library.def("topk(Tensor input, int k, bool planted) -> (Tensor values, Tensor indices)", topk);
  const auto define = [&](const std::string& name, Tensor (*kernel)(const Tensor&, bool)) {
    library.def((name + "(Tensor input, bool planted) -> Tensor").c_str(), kernel);
  };
  define("row_max_in_grid", row_max_in_grid);
  define("sum_of_copy", sum_of_copy);
  define("differences", differences);
  define("fill_ones", fill_ones);
  define("count_in_scratch", count_in_scratch);
  define("read_from_scratch", read_from_scratch);
  define("free_scratch", free_scratch);
  define("copy", copy);
  define("negate", negate);
  define("take_eight_bytes", take_eight_bytes);
  define("read_through_pointer", read_through_pointer);
  define("spin", spin);
}

}  // namespace memprobe::selftest
// NOLINTEND(clang-analyzer-*)
