#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/base/text.h"
#include "memprobe/tensor.h"

namespace memprobe {

enum class Category { floating, complex, integer, boolean, quantized };

struct DtypeInfo {
  Dtype dtype;
  std::string_view name;
  std::string_view torch_name;
  std::string_view alias;
  Category category;
  std::size_t bytes;
  Dtype stored_as;     ///< the type of one component: f32 for c64, u8 for qu8
  std::int64_t least;  ///< of the stored integer
  std::int64_t most;
};

/// LibTorch has some that memprobe has no name for.
bool is_known(Dtype dtype);
const DtypeInfo& info(Dtype dtype);
std::string name_of(Dtype dtype);
Words dtype_names();

/// Answers to PyTorch's names too: `float32`, `torch.float`, `half`, `long`.
std::optional<Dtype> read_dtype(std::string_view text);
/// Throws a UsageError that lists the dtypes.
Dtype parse_dtype(std::string_view text);

/// Whether the stored bits are an integer: true of bool and the quantized types too.
bool holds_integers(Dtype dtype);

}  // namespace memprobe
