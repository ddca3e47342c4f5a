#include "common/tensor/npy.h"

#include <fmt/format.h>

#include <bit>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"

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
  spec.file_swapped = descr.starts_with(std::endian::native == std::endian::little ? '>' : '<');
}

TensorSpec parse_content(std::string_view content) {
  if (content.starts_with("PK")) throw UsageError("it is a zip archive (.npz or .pt); save one array with numpy.save");
  if (!content.starts_with(kMagic) || content.size() < 12)
    throw UsageError("it is not a .npy file; write one with numpy.save");
  const int version = static_cast<unsigned char>(content[kMagic.size()]);
  if (version < 1 || version > 3) throw UsageError(fmt::format("its format version {} is unknown", version));
  const std::size_t header_start = version == 1 ? 10 : 12;
  std::size_t header_bytes = 0;
  for (std::size_t i = header_start; i-- > 8;)
    header_bytes = header_bytes << 8U | static_cast<unsigned char>(content[i]);
  if (header_bytes > content.size() - header_start) throw UsageError("it is cut short inside its header");
  const std::string_view header = content.substr(header_start, header_bytes);

  TensorSpec spec{.fill = Fill::file, .file_offset_bytes = header_start + header_bytes};
  read_descr(field(header, "descr"), spec);
  const std::string order = field(header, "fortran_order");
  if (order != "True" && order != "False") throw UsageError("its header is damaged");
  spec.file_column_major = order == "True";
  std::string shape = field(header, "shape");
  std::erase(shape, 'L');  // Python 2 wrote (2L, 3L)
  spec.shape = parse_shape(shape);
  const std::uint64_t present = content.size() - spec.file_offset_bytes;
  if (present < storage_bytes(spec)) {
    throw UsageError(fmt::format("it is cut short: {} of {} data bytes", present, storage_bytes(spec)));
  }
  return spec;
}

}  // namespace

TensorSpec parse_npy(const std::string& path, std::string_view content) {
  try {
    TensorSpec spec = parse_content(content);
    spec.path = path;
    return spec;
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("cannot use {}: {}", quote(path), error.what()));
  }
}

}  // namespace memprobe
