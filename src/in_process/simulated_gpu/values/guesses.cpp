// Values for what was not computed. They keep a program on its usual path: a loss is finite, no token is always the
// last, and experts get like shares. A second run with high guesses shows whether a size depends on them.

#include <ATen/ops/empty.h>

#include <algorithm>
#include <atomic>

#include "values.h"

namespace memprobe::values {
namespace {

/// The same in every run, and apart from the program's own generator.
std::uint32_t next_random() {
  static std::atomic<std::uint64_t> count = guesses_high() ? 1U << 31U : 1;
  const std::uint64_t mixed = count++ * 0x9e3779b97f4a7c15;
  return static_cast<std::uint32_t>((mixed ^ mixed >> 29U) * 0xbf58476d1ce4e5b9 >> 32U);
}

template <typename Element, typename Make>
void fill_with(const at::Tensor& tensor, Make make) {
  const at::Tensor made = at::empty(tensor.sizes(), at::TensorOptions().dtype<Element>());
  auto* const elements = made.mutable_data_ptr<Element>();
  for (std::int64_t i = 0; i < made.numel(); ++i) elements[i] = make(i);
  on_host(tensor).copy_(made);
}

}  // namespace

bool guesses_high() { return memprobe_simulation_options()->guesses_high; }

bool counts_elements(const std::string& operator_name) {
  return operator_name == "sum" || operator_name == "count_nonzero";
}

void guess(const at::Tensor& tensor, const Occasion& occasion) {
  constexpr float kHighScale = 64;
  constexpr std::uint32_t kSteps = 1000;
  if (tensor.numel() == 0) return;
  const std::int64_t summed_elements = occasion.input_elements / tensor.numel();
  if (tensor.is_floating_point() && guesses_high() && counts_elements(occasion.operator_name)) {
    // A mask may be one of floats. The guess stays finite in half precision.
    constexpr std::int64_t kMostHalf = 60'000;
    const bool is_half = tensor.scalar_type() == at::kHalf;
    return void(on_host(tensor).fill_(is_half ? std::min(summed_elements, kMostHalf) : summed_elements));
  }
  if (tensor.is_floating_point()) {
    const float scale = (guesses_high() ? kHighScale : 1) / kSteps;
    return fill_with<float>(tensor,
                            [&](std::int64_t) { return scale * static_cast<float>(next_random() % kSteps + 1); });
  }
  if (occasion.choices > 0 && tensor.scalar_type() == at::kLong) {
    // Within a row the positions differ, as those of `topk` and `sort` do.
    const std::int64_t row = tensor.dim() == 0 ? 1 : tensor.size(-1);
    std::int64_t position = 0;
    return fill_with<std::int64_t>(tensor, [&](std::int64_t i) {
      return (position = i % row == 0 ? next_random() : position + 1) % occasion.choices;
    });
  }
  std::int64_t value = occasion.operator_name == "all" || occasion.operator_name == "_is_all_true" ? 1 : 0;
  if (guesses_high() && occasion.operator_name != "any" && occasion.operator_name != "nonzero")
    value = counts_elements(occasion.operator_name) ? summed_elements : 1;
  on_host(tensor).fill_(value);
}

}  // namespace memprobe::values
