#pragma once

// The simulated GPU's kernels do nothing, but programs decide by small tensors: masks, lengths, counters and tokens. So
// a kernel in front of each operator computes those on the CPU as well. What follows from a large tensor is guessed.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string>

#include "memprobe/simulation.h"

namespace memprobe::values {

// storages.cpp

enum class Content : std::uint8_t {
  unwritten,  ///< or written by a kernel that no operator launched, such as Triton's
  computed,
  guessed,
  blank,    ///< a guessed mask over floats that were too many to compare, such as that of `isfinite`
  skipped,  ///< on the host: weights that were left without their first values
};

Content content_of(const at::Tensor& tensor);
inline bool is_guess(Content content) { return content == Content::guessed || content == Content::blank; }
/// A write to a part of a storage does not make the rest of it true.
void note_content(const at::Tensor& tensor, Content content);
/// Whether its values are worth computing.
bool is_small(const at::Tensor& tensor);
/// The same bytes, as a tensor of the CPU.
at::Tensor on_host(const at::Tensor& tensor);

// guesses.cpp

/// What a guess for an output goes by.
struct Occasion {
  std::string operator_name;        ///< without its namespace
  std::int64_t input_elements = 0;  ///< of its first tensor
  std::int64_t choices = 0;         ///< if its whole numbers are positions along a dimension, the length of that
};

bool guesses_high();
/// Writes plausible values into a small tensor.
void guess(const at::Tensor& tensor, const Occasion& occasion);
/// Whether the operator counts elements, so that the high guess is all of them.
bool counts_elements(const std::string& operator_name);

template <typename Visit>
void visit_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& entry : value.toListRef()) visit_tensors(entry, visit);
}

}  // namespace memprobe::values
