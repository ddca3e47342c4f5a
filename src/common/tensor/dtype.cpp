#include "common/tensor/dtype.h"

#include <algorithm>
#include <array>

#include "common/base/errors.h"

namespace memprobe {
namespace {

using enum Dtype;

constexpr std::array<DtypeInfo, 24> kDtypes{{
    {f16, "f16", "float16", "half", Category::floating, 2, f16, 0, 0},
    {bf16, "bf16", "bfloat16", "", Category::floating, 2, bf16, 0, 0},
    {f32, "f32", "float32", "float", Category::floating, 4, f32, 0, 0},
    {f64, "f64", "float64", "double", Category::floating, 8, f64, 0, 0},
    {f8e4m3fn, "f8e4m3fn", "float8_e4m3fn", "f8e4m3", Category::floating, 1, f8e4m3fn, 0, 0},
    {f8e5m2, "f8e5m2", "float8_e5m2", "", Category::floating, 1, f8e5m2, 0, 0},
    {f8e4m3fnuz, "f8e4m3fnuz", "float8_e4m3fnuz", "", Category::floating, 1, f8e4m3fnuz, 0, 0},
    {f8e5m2fnuz, "f8e5m2fnuz", "float8_e5m2fnuz", "", Category::floating, 1, f8e5m2fnuz, 0, 0},
    {f8e8m0fnu, "f8e8m0fnu", "float8_e8m0fnu", "f8e8m0", Category::floating, 1, f8e8m0fnu, 0, 0},
    {c32, "c32", "complex32", "chalf", Category::complex, 4, f16, 0, 0},
    {c64, "c64", "complex64", "cfloat", Category::complex, 8, f32, 0, 0},
    {c128, "c128", "complex128", "cdouble", Category::complex, 16, f64, 0, 0},
    {i8, "i8", "int8", "char", Category::integer, 1, i8, INT8_MIN, INT8_MAX},
    {u8, "u8", "uint8", "byte", Category::integer, 1, u8, 0, UINT8_MAX},
    {i16, "i16", "int16", "short", Category::integer, 2, i16, INT16_MIN, INT16_MAX},
    {u16, "u16", "uint16", "", Category::integer, 2, u16, 0, UINT16_MAX},
    {i32, "i32", "int32", "int", Category::integer, 4, i32, INT32_MIN, INT32_MAX},
    {u32, "u32", "uint32", "", Category::integer, 4, u32, 0, UINT32_MAX},
    {i64, "i64", "int64", "long", Category::integer, 8, i64, INT64_MIN, INT64_MAX},
    {u64, "u64", "uint64", "", Category::integer, 8, i64, 0, INT64_MAX},
    {boolean, "bool", "bool", "", Category::boolean, 1, u8, 0, 1},
    {qu8, "qu8", "quint8", "", Category::quantized, 1, u8, 0, UINT8_MAX},
    {qi8, "qi8", "qint8", "", Category::quantized, 1, i8, INT8_MIN, INT8_MAX},
    {qi32, "qi32", "qint32", "", Category::quantized, 4, i32, INT32_MIN, INT32_MAX},
}};

}  // namespace

const DtypeInfo& info(Dtype dtype) {
  const auto* found = std::find_if(kDtypes.begin(), kDtypes.end(), [&](const auto& row) { return row.dtype == dtype; });
  if (found == kDtypes.end()) throw CannotCheck("unknown dtype number " + std::to_string(static_cast<int>(dtype)));
  return *found;
}

bool is_known(Dtype dtype) {
  return std::any_of(kDtypes.begin(), kDtypes.end(), [&](const auto& row) { return row.dtype == dtype; });
}

std::string name_of(Dtype dtype) { return std::string(info(dtype).name); }

Words dtype_names() {
  Words names;
  for (const auto& row : kDtypes) names.emplace_back(row.name);
  return names;
}

std::optional<Dtype> read_dtype(std::string_view text) {
  std::string name = lowercase(trim(text));
  if (name.starts_with("torch.")) name.erase(0, 6);
  for (const auto& row : kDtypes) {
    if (!name.empty() && (name == row.name || name == row.torch_name || name == row.alias)) return row.dtype;
  }
  return std::nullopt;
}

Dtype parse_dtype(std::string_view text) {
  if (const auto dtype = read_dtype(text)) return *dtype;
  throw UsageError(quote(text) + " is not a dtype; use one of " + join(dtype_names(), ", ") + ", or PyTorch's name");
}

bool holds_integers(Dtype dtype) {
  const Category category = info(dtype).category;
  return category != Category::floating && category != Category::complex;
}

}  // namespace memprobe
