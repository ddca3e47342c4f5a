#pragma once

// Tells apart the ways in which a call on a GPU can end without a fault of its own.

#include <optional>
#include <string>

#include "memprobe/report.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// What the device-side assert said that ended the call, if one did. That is how PyTorch refuses a bad index on a GPU.
std::optional<std::string> device_assert_in(const Observation& seen);

/// The obstacle, if this message of the CUDA runtime or of one of NVIDIA's libraries tells of the installation or of a
/// lack of memory, and not of the input.
std::optional<Trouble> obstacle_in_device_message(const std::string& message);

/// Puts into the result which operators a back end has passed to the CPU.
void name_fallbacks(const Words& operators, Result& result);

/// For a back end that throws an ordinary error where it has no kernel.
bool says_it_is_missing(const std::string& message);

}  // namespace memprobe
