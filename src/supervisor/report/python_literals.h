#pragma once

// Values as Python expressions.

#include <string>

#include "memprobe/call.h"

namespace memprobe {

/// Bytes that are not UTF-8 are kept, as Python keeps them in a path.
std::string python_string(const std::string& text);
std::string python_real(double value);
/// An integer, or the enumerator or generator that it stands for in an argument of that type.
std::string python_integer(const Value& value, const std::string& type);

/// Which bytes of a dense tensor's storage the expression leaves as the allocator gave them.
enum class Unwritten { none, gaps, all };

/// Throws CannotCheck when its file can no longer be read.
std::string python_tensor(const TensorSpec& spec, std::uint64_t seed, const std::string& device, Unwritten unwritten);

}  // namespace memprobe
