#include "common/tensor/npy.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"

namespace memprobe {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

/// One entry of the header, which is a Python dict.
std::string field(std::string_view header, std::string_view key) {
  header = trim(header);
  if (!header.starts_with('{') || !header.ends_with('}')) throw UsageError("its header is damaged");
  for (const std::string& entry : split_outside_brackets(header.substr(1, header.size() - 2))) {
    const auto colon = entry.find(':');
    if (colon != std::string::npos && unquoted(trim(entry.substr(0, colon))) == key) {
      return std::string(unquoted(trim(entry.substr(colon + 1))));
    }
  }
  throw UsageError(fmt::format("its header has no '{}'", key));
}

void read_descr(std::string_view descr, TensorSpec& spec) {
  const auto code = descr.substr(std::min(descr.find_first_not_of("<>|="), descr.size()));
  const std::int64_t bytes = code.find_first_of("fciu") == 0 ? read_integer(code.substr(1)).value_or(0) : 0;
  std::optional<Dtype> dtype;
  if (code == "b1" || code == "?") dtype = Dtype::boolean;
  if (bytes > 0 && bytes <= 16) dtype = read_dtype(fmt::format("{}{}", code[0], bytes * 8));
  if (!dtype) throw UsageError(fmt::format("its dtype {} is not a number type that PyTorch has", quote(descr)));
  spec.dtype = *dtype;
  spec.file.swapped = descr.starts_with(std::endian::native == std::endian::little ? '>' : '<');
}

}  // namespace

bool is_npy(std::string_view content) { return content.starts_with(kMagic); }

SavedTensors parse_npy(std::string_view content) {
  if (content.size() < 12) throw UsageError("it is cut short inside its header");
  const int version = static_cast<unsigned char>(content[kMagic.size()]);
  if (version < 1 || version > 3) throw UsageError(fmt::format("its format version {} is unknown", version));
  const std::size_t header_start = version == 1 ? 10 : 12;
  const std::uint64_t header_bytes = little_endian_number(content.substr(8, header_start - 8));
  if (header_bytes > content.size() - header_start) throw UsageError("it is cut short inside its header");
  const std::string_view header = content.substr(header_start, header_bytes);

  TensorSpec spec{.fill = Fill::file, .file = {.offset_bytes = header_start + header_bytes}};
  read_descr(field(header, "descr"), spec);
  const std::string order = field(header, "fortran_order");
  if (order != "True" && order != "False") throw UsageError("its header is damaged");
  std::string shape = field(header, "shape");
  std::erase(shape, 'L');  // Python 2 wrote (2L, 3L)
  spec.shape = parse_shape(shape);
  const auto flipped = [&](Shape numbers) {
    if (order == "True") std::reverse(numbers.begin(), numbers.end());
    return numbers;
  };
  spec.file.strides = flipped(geometry_of(flipped(spec.shape), Layout::contiguous).strides);
  return {{"", {spec}}};
}

}  // namespace memprobe
