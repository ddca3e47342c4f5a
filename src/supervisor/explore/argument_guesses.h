#pragma once

// What an argument is likely to be, going by its type and name.

#include <optional>
#include <string>

#include "common/base/random.h"
#include "common/base/text.h"
#include "memprobe/call.h"

namespace memprobe {

/// What the arguments of one guess share. With one size for every dimension, most rules about shapes hold by
/// themselves.
struct Theme {
  std::size_t rank = 2;
  std::int64_t size = 2;
  Dtype dtype = Dtype::f32;
  Layout layout = Layout::contiguous;
  bool fills_in = false;  ///< it gives values to arguments that could do without
};

Theme any_theme(Random& random);

/// Whether a literal can be written for the parameter, or it can be left out.
bool can_be_guessed(const Parameter& parameter);

Value guessed_argument(const Parameter& parameter, const Theme& theme, Random& random);

/// The strings that LibTorch's operators accept, by argument name.
const Words* known_strings(const std::string& argument);

}  // namespace memprobe
