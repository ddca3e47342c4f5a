#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "memprobe/tensor.h"

namespace memprobe {

/// Writes the elements of a dense tensor into `storage` in row-major order, whatever its own layout. A `nudge` other
/// than 0 is the seed for moving each real number by a few of its last places.
void fill_plain(const TensorSpec& spec, std::uint64_t seed, std::span<const std::byte> file, std::uint64_t nudge,
                std::byte* storage);

}  // namespace memprobe
