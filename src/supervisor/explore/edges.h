#pragma once

// What all sweeps share: where kernels change their ways, and how a number gets smaller.

#include <cstdint>
#include <vector>

#include "common/base/random.h"
#include "memprobe/tensor.h"

namespace memprobe {

/// A size from `least` to `most` that lies at an edge: 0, 1, a vector width or its neighbour, or next to `usual`.
std::int64_t edge_size(Random& random, std::int64_t usual, std::int64_t least, std::int64_t most);

/// The most elements that a variation of a case with `elements` may have: about as many, or a little room for a tiny
/// one.
std::int64_t element_budget(std::int64_t elements);

/// A dense layout that a tensor of that rank can have.
Layout any_dense_layout(Random& random, std::size_t rank);

/// Values between `least` and `value`, the smallest first.
std::vector<std::int64_t> steps_down(std::int64_t value, std::int64_t least);

/// Collects copies of `params` that differ in one way, as candidates for shrinking.
template <typename Params>
class Edits {
 public:
  explicit Edits(const Params& params) : params_(params) {}

  template <typename Edit>
  void add(Edit edit) {
    Params copy = params_;
    edit(copy);
    if (!(copy == params_)) edited_.push_back(std::move(copy));
  }
  [[nodiscard]] const std::vector<Params>& all() const { return edited_; }

 private:
  const Params& params_;
  std::vector<Params> edited_;
};

}  // namespace memprobe
