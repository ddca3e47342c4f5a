#include "supervisor/report/python_literals.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "common/base/files.h"
#include "common/tensor/dtype.h"
#include "common/tensor/elements.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"

namespace memprobe {
namespace {

/// Larger tensors are written as their bytes, which Python reads far faster than a list.
constexpr std::int64_t kMaxListedElements = 4096;

std::string python_list(const Shape& numbers) { return fmt::format("[{}]", fmt::join(numbers, ", ")); }

std::string python_dtype(Dtype dtype) { return fmt::format("torch.{}", info(dtype).torch_name); }

std::string listed_elements(Dtype dtype, const std::vector<std::byte>& storage) {
  const auto component_bytes = static_cast<std::int64_t>(info(info(dtype).stored_as).bytes);
  const std::size_t components = storage.size() / static_cast<std::size_t>(component_bytes);
  if (holds_integers(dtype)) {
    Shape integers(components);
    load(dtype, storage.data(), component_bytes, integers);
    return python_list(integers);
  }
  std::vector<double> reals(components);
  load(dtype, storage.data(), component_bytes, reals);
  Words items;
  const bool complex = info(dtype).category == Category::complex;
  for (std::size_t i = 0; i < components; i += complex ? 2 : 1) {
    items.push_back(complex ? fmt::format("complex({}, {})", python_real(reals[i]), python_real(reals[i + 1]))
                            : python_real(reals[i]));
  }
  return "[" + join(items, ", ") + "]";
}

std::string hex_of(const std::vector<std::byte>& bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  text.reserve(2 * bytes.size());
  for (const std::byte byte : bytes) {
    text += kDigits[std::to_integer<std::size_t>(byte >> 4)];
    text += kDigits[std::to_integer<std::size_t>(byte) & 15U];
  }
  return text;
}

/// A list of numbers goes through int64, which loses the top half of uint64.
bool survives_a_list(Dtype dtype, const std::vector<std::byte>& storage) {
  if (dtype != Dtype::u64) return true;
  Shape integers(storage.size() / sizeof(std::int64_t));
  load(dtype, storage.data(), sizeof(std::int64_t), integers);
  return std::all_of(integers.begin(), integers.end(), [](std::int64_t integer) { return integer >= 0; });
}

std::string dense_tensor(const TensorSpec& spec, std::uint64_t seed, const std::string& device) {
  const Geometry geometry = geometry_of(spec);
  std::vector<std::byte> storage(storage_bytes(spec));
  const Mapping file = spec.fill == Fill::file ? map_file(spec.file.path) : Mapping();
  fill_dense(spec, seed, file.bytes(), storage.data());
  const bool quantized = info(spec.dtype).category == Category::quantized;
  const std::string dtype = python_dtype(quantized ? info(spec.dtype).stored_as : spec.dtype);
  std::string text =
      geometry.storage_elements <= kMaxListedElements && survives_a_list(spec.dtype, storage)
          ? fmt::format("torch.tensor({}, dtype={})", listed_elements(spec.dtype, storage), dtype)
          : fmt::format("torch.frombuffer(bytearray.fromhex(\"{}\"), dtype={}).clone()", hex_of(storage), dtype);
  if (geometry.shift_bytes != 0)
    text = fmt::format("torch.frombuffer(bytearray({0}) + bytes.fromhex(\"{1}\"), dtype={2}, offset={0})",
                       geometry.shift_bytes, hex_of(storage), dtype);
  if (device != "cpu" && !spec.on_cpu) text += fmt::format(".to(\"{}\")", device);
  if (quantized)
    text = fmt::format("torch._make_per_tensor_quantized_tensor({}, {}, {})", text, python_real(spec.scale),
                       spec.zero_point);
  if (!is_rearranged(spec))
    return spec.shape.size() == 1 ? text : fmt::format("{}.reshape({})", text, python_list(spec.shape));
  return fmt::format("{}.as_strided({}, {}, {})", text, python_list(spec.shape), python_list(geometry.strides),
                     geometry.offset);
}

}  // namespace

std::string python_string(const std::string& text) {
  std::string escaped;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    escaped += byte < ' ' || byte > '~' || c == '"' || c == '\\' ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
  }
  const bool ascii = std::all_of(text.begin(), text.end(), [](unsigned char c) { return c < 0x80; });
  return ascii ? '"' + escaped + '"' : "b\"" + escaped + R"(".decode(errors="surrogateescape"))";
}

std::string python_real(double value) {
  const std::string text = fmt::format("{}", value);
  if (!std::isfinite(value)) return fmt::format("float(\"{}\")", text);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string python_tensor(const TensorSpec& spec, std::uint64_t seed, const std::string& device, Unwritten unwritten) {
  const bool has_gaps = !is_sparse(spec.layout) && stored_count(spec) == element_count(spec.shape) &&
                        geometry_of(spec).storage_elements > stored_count(spec);
  if (info(spec.dtype).category != Category::quantized &&
      (unwritten == Unwritten::all || (unwritten == Unwritten::gaps && has_gaps))) {
    const Geometry geometry = geometry_of(spec);
    const std::string empty =
        fmt::format("torch.empty({}, dtype={}).as_strided({}, {}, {})", geometry.storage_elements,
                    python_dtype(spec.dtype), python_list(spec.shape), python_list(geometry.strides), geometry.offset);
    return unwritten == Unwritten::all ? empty : fmt::format("{}.copy_({})", empty, dense_tensor(spec, seed, device));
  }
  if (!is_sparse(spec.layout)) return dense_tensor(spec, seed, device);
  Words arguments;
  for (const TensorSpec& piece : sparse_pieces(spec, seed))
    arguments.push_back(dense_tensor(piece, seed, spec.on_cpu ? "cpu" : device));
  arguments.push_back(python_list(spec.shape));
  if (spec.layout == Layout::csr) return fmt::format("torch.sparse_csr_tensor({})", join(arguments, ", "));
  return fmt::format("torch.sparse_coo_tensor({})._coalesced_({})", join(arguments, ", "),
                     spec.coalesced ? "True" : "False");
}

std::string python_integer(const Value& value, const std::string& type) {
  const std::int64_t integer = value.number.exact.value_or(0);
  if (type == "Generator") return fmt::format("torch.Generator().manual_seed({})", integer);
  if (type == "int" || value.text.empty()) return std::to_string(integer);
  if (type == "ScalarType" && read_dtype(value.text)) return python_dtype(static_cast<Dtype>(integer));
  return value.text == "mkldnn" ? "torch._mkldnn" : "torch." + value.text;
}

}  // namespace memprobe
