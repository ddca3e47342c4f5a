#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace memprobe {

/// The values are those of `c10::ScalarType`, which PyTorch's file formats have fixed for good.
enum class Dtype {
  u8 = 0,
  i8 = 1,
  i16 = 2,
  i32 = 3,
  i64 = 4,
  f16 = 5,
  f32 = 6,
  f64 = 7,
  c32 = 8,
  c64 = 9,
  c128 = 10,
  boolean = 11,
  qi8 = 12,
  qu8 = 13,
  qi32 = 14,
  bf16 = 15,
  f8e5m2 = 23,
  f8e4m3fn = 24,
  f8e5m2fnuz = 25,
  f8e4m3fnuz = 26,
  u16 = 27,
  u32 = 28,
  u64 = 29,
  f8e8m0fnu = 44,
};

enum class Layout { contiguous, transposed, strided, offset, expanded, channels_last, sparse, csr };

using Shape = std::vector<std::int64_t>;

/// A number as the user wrote it. `exact` keeps the integers that a double would round.
struct Number {
  double real = 0;
  double imag = 0;
  std::optional<std::int64_t> exact;

  static Number of_integer(std::int64_t value) { return {static_cast<double>(value), 0, value}; }
  static Number of_real(double value) { return {value, 0, std::nullopt}; }
};

enum class Fill {
  random,
  range,   ///< random between `values[0]` and `values[1]`, both included
  values,  ///< `values` in row-major order; a single one is repeated
  ascending,
  descending,
  some_nan,
  some_inf,
  file,
};

/// Where the elements of a tensor lie in a file.
struct TensorFile {
  std::string path;
  std::string key;
  std::uint64_t offset_bytes = 0;
  Shape strides;
  bool swapped = false;
  bool keeps_strides = false;  ///< the tensor has them too, unless a modifier gives it others
};

/// A recipe for a tensor. With a seed, it gives the same values on every machine and LibTorch.
struct TensorSpec {
  Dtype dtype = Dtype::f32;
  Shape shape;
  Layout layout = Layout::contiguous;
  Fill fill = Fill::random;
  std::vector<Number> values;

  double scale = 0.1;
  std::int64_t zero_point = 0;

  std::int64_t nnz = 0;
  bool coalesced = true;

  TensorFile file;

  Shape strides;                  ///< in place of the layout's, unless it is empty
  std::int64_t offset_bytes = 0;  ///< what is no whole element of it misaligns the storage
  bool on_cpu = false;            ///< even when the call is for a GPU
};

/// Where the elements of a dense tensor lie in its storage. Everything counts elements.
struct Geometry {
  Shape sizes;
  Shape strides;
  std::int64_t offset = 0;
  std::int64_t storage_elements = 0;
  std::size_t shift_bytes = 0;  ///< of the storage, from an address that suits its elements
};

/// A dense tensor that somebody else owns. `data` points at its first element.
struct TensorView {
  Dtype dtype = Dtype::f32;
  const std::byte* data = nullptr;
  Shape sizes;
  Shape strides;
};

}  // namespace memprobe
