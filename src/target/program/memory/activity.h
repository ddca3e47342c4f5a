#pragma once

#include <cstdint>
#include <string_view>

namespace memprobe::guard {

enum class Activity : std::uint8_t {
  working,
  loading,    ///< building a model or a data set, or reading weights: no progress, though it may leak
  compiling,  ///< the same, with thousands of different stacks
  once,       ///< importing an installed package, or exiting
};

/// What a thread is doing, by its Python stack as faulthandler writes it.
Activity activity_in(std::string_view python_stack);

}  // namespace memprobe::guard
