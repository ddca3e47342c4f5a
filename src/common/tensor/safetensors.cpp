#include "common/tensor/safetensors.h"

#include <nlohmann/json.hpp>

#include <bit>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"

namespace memprobe {
namespace {

/// The file starts with the length of its header, in this many bytes.
constexpr std::size_t kLengthBytes = 8;

/// The format spells a dtype as memprobe does, but for the 8-bit floats.
std::optional<Dtype> safetensors_dtype(const std::string& name) {
  if (name == "F8_E4M3") return Dtype::f8e4m3fn;
  return name == "F8_E8M0" ? Dtype::f8e8m0fnu : read_dtype(replaced(name, "_", ""));
}

SavedTensor safetensors_entry(const nlohmann::json& entry, std::uint64_t data_start) {
  const std::string name = entry.at("dtype");
  const auto dtype = safetensors_dtype(name);
  if (!dtype) return {.flaw = "memprobe cannot make a tensor of its dtype " + quote(name)};
  TensorSpec spec{.dtype = *dtype, .shape = entry.at("shape").get<Shape>(), .fill = Fill::file};
  validate_shape(spec.shape);
  const auto [start, end] = entry.at("data_offsets").get<std::pair<std::uint64_t, std::uint64_t>>();
  if (end < start || end - start != storage_bytes(spec)) return {.flaw = "its shape does not fit the size of its data"};
  spec.file = {.offset_bytes = saturating_add(data_start, start),
               .strides = geometry_of(spec).strides,
               .swapped = std::endian::native != std::endian::little};
  return {spec};
}

}  // namespace

bool is_safetensors(std::string_view content) { return content.size() > kLengthBytes && content[kLengthBytes] == '{'; }

SavedTensors parse_safetensors(std::string_view content) {
  const std::uint64_t header_bytes = little_endian_number(content.substr(0, kLengthBytes));
  if (!is_safetensors(content) || header_bytes > content.size() - kLengthBytes)
    throw UsageError("it is cut short inside its header");
  try {
    const nlohmann::json header = nlohmann::json::parse(content.substr(kLengthBytes, header_bytes));
    SavedTensors tensors;
    for (const auto& [key, entry] : header.items()) {
      if (key != "__metadata__") tensors[key] = safetensors_entry(entry, kLengthBytes + header_bytes);
    }
    return tensors;
  } catch (const nlohmann::json::exception&) {
    throw UsageError("its header is damaged");
  }
}

}  // namespace memprobe
