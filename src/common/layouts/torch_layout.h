#pragma once

// Where LibTorch keeps the fields of its tensors and graphs, in bytes, from 1.13 on. Its version cannot be read from
// its objects, so each object is asked which form it has. tests/e2e/test_layouts.py checks these against the headers.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

namespace memprobe::torch_layout {

/// A TensorImpl and a StorageImpl start with their vtable and two counts, of 4 bytes each or, in older versions, 8.
inline constexpr int kUseCount = 8;
inline constexpr int kAfterNarrowCounts = 16;
inline constexpr int kAfterWideCounts = 24;
/// From 2.10 on, this bit of the counts says that a Python object exists. LibTorch holds that while it has other users.
inline constexpr std::uint64_t kHasPythonObject = std::uint64_t{1} << 63U;

struct Tensor {
  int storage;
  int autograd_meta;
  int python_object;
  int numel;
  int data_type;
};

inline constexpr std::array<Tensor, 3> kTensors{{
    {.storage = 24, .autograd_meta = 32, .python_object = 64, .numel = 168, .data_type = 176},
    {.storage = 16, .autograd_meta = 24, .python_object = 56, .numel = 160, .data_type = 168},
    {.storage = 16, .autograd_meta = 24, .python_object = 48, .numel = 152, .data_type = 160},
}};

/// The tensors that a sparse one consists of lie within this many bytes after its data type.
inline constexpr int kSparsePartsAfterTypeTo = 64;

/// A StorageImpl has its data's address, and then what frees that, its device and its size.
inline constexpr int kContextAfterData = 16;
inline constexpr int kDeviceAfterData = 24;
inline constexpr int kSizeAfterData = 32;

/// An InefficientStdFunctionContext. Its std::function starts with what that has captured.
struct Context {
  int data;
  int function;
};

inline constexpr std::array<Context, 2> kFunctionContexts{{{.data = 0, .function = 8}, {.data = 32, .function = 0}}};

/// By c10::DeviceType. All later numbers have been those of a back end from another package.
inline constexpr std::array kDeviceTypes{"cpu",  "cuda", "mkldnn", "opengl", "opencl", "ideep", "hip",
                                         "fpga", "maia", "xla",    "vulkan", "metal",  "xpu",   "mps",
                                         "meta", "hpu",  "ve",     "lazy",   "ipu"};
inline constexpr unsigned kCudaDevice = 1;
/// AMD's allocator may give this type for tensors that have the one above.
inline constexpr unsigned kHipDevice = 6;
inline constexpr unsigned kMetaDevice = 14;
inline constexpr unsigned kMostDeviceType = 20;

/// The counter of a tensor's changes in place. It has its number where a TensorImpl has its storage.
inline constexpr int kVersionAfterMeta = 16;
/// A tensor's rank follows its Python object. Up to this many sizes follow that.
inline constexpr std::uint64_t kMostInlineSizes = 5;

/// A StorageImpl's Python object lies in this range.
inline constexpr int kStoragePythonObjectFrom = 56;
inline constexpr int kStoragePythonObjectTo = 104;

/// An AutogradMeta starts with a name, whose size depends on the C++ ABI. `grad_fn_` and `grad_accumulator_` follow
/// `grad_`, and in a view's meta its base comes later.
inline constexpr int kMetaName = 8;
inline constexpr int kShortStringData = 16;
inline constexpr int kGradAfterOldString = 16;
inline constexpr int kGradAfterNewString = 40;
inline constexpr int kGradFnAfterGrad = 8;
inline constexpr int kAccumulatorAfterGradTo = 32;
inline constexpr int kViewBaseAfterGradTo = 256;

/// `next_edges_` is a Node's first vector, and lies in this range. Its Python object follows that.
inline constexpr int kNodeEdgesFrom = 32;
inline constexpr int kNodeEdgesTo = 128;
inline constexpr int kVectorBytes = 24;
/// Before 2.13 a node was held by a shared_ptr, and started with a weak one to itself.
inline constexpr int kSharedEdgeBytes = 24;
inline constexpr int kIntrusiveEdgeBytes = 16;
/// `sizeof(Node)` is at least this. The fields of each kind of node come after it.
inline constexpr int kLeastNodeBytes = 384;
/// A SavedVariable starts with its tensor, and then a shared_ptr that is empty outside forward-mode autograd.
inline constexpr int kSavedForwardGrad = 8;
/// Under `saved_tensors_hooks` it has a PySavedVariableHooks instead, with the hook and what that returned.
inline constexpr int kPackHookInHooks = 8;
inline constexpr int kPackedInHooks = 24;

/// The place of a TensorImpl's storage, or of a StorageImpl's data. A wide weak count is small, and never 0.
template <typename Memory>
std::uint64_t first_field_of(Memory& memory, std::uint64_t object) {
  const auto word = memory.template read<std::uint64_t>(object + kAfterNarrowCounts);
  return object + (word != 0 && word < UINT16_MAX ? kAfterWideCounts : kAfterNarrowCounts);
}

/// The storage of a TensorImpl, or the data of a StorageImpl; 0 if it has none.
template <typename Memory>
std::uint64_t content_of(Memory& memory, std::uint64_t object) {
  return object == 0 ? 0 : memory.template read<std::uint64_t>(first_field_of(memory, object));
}

template <typename Memory>
std::uint64_t size_of_storage(Memory& memory, std::uint64_t storage) {
  return storage == 0 ? 0 : memory.template read<std::uint64_t>(first_field_of(memory, storage) + kSizeAfterData);
}

/// By c10::ScalarType.
constexpr std::uint64_t bytes_of_element(std::uint16_t scalar_type) {
  constexpr std::array<std::uint8_t, 30> kBytes{1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4,
                                                2, 1, 1, 1, 1, 1, 1, 2, 1, 1, 1,  1, 2, 4, 8};
  return scalar_type < kBytes.size() ? kBytes[scalar_type] : 1;
}

/// A complex number needs that of its parts.
constexpr std::uint64_t alignment_of_element(std::uint16_t scalar_type) {
  constexpr std::uint16_t kFirstComplex = 8;
  constexpr std::uint16_t kLastComplex = 10;
  const bool is_complex = scalar_type >= kFirstComplex && scalar_type <= kLastComplex;
  return std::max<std::uint64_t>(bytes_of_element(scalar_type) / (is_complex ? 2 : 1), 1);
}

/// As far as the numbers have been the same in every version; else empty.
constexpr const char* name_of_element(std::uint16_t scalar_type) {
  constexpr std::array kNames{"u8",  "i8",  "i16",  "i32",  "i64", "f16", "f32",  "f64",
                              "c32", "c64", "c128", "bool", "qi8", "qu8", "qi32", "bf16"};
  return scalar_type < kNames.size() ? kNames.at(scalar_type) : "";
}

/// Of a TensorImpl whose layout is not known yet: it is the one in which the sizes multiply to the number of elements.
template <typename Memory>
[[gnu::noinline]] std::optional<std::uint64_t> bytes_of_elements(Memory& memory, std::uint64_t tensor) {
  const auto word = [&](std::uint64_t offset) { return memory.template read<std::uint64_t>(tensor + offset); };
  for (const Tensor& one : kTensors) {
    const auto rank_at = static_cast<std::uint64_t>(one.python_object) + 8;
    const std::uint64_t rank = word(rank_at);
    if (tensor + static_cast<unsigned>(one.storage) != first_field_of(memory, tensor) || rank > kMostInlineSizes)
      continue;
    std::uint64_t elements = 1;
    for (std::uint64_t i = 1; i <= rank; ++i) elements *= word(rank_at + 8 * i);
    if (elements == word(static_cast<unsigned>(one.numel)))
      return elements * bytes_of_element(static_cast<std::uint16_t>(word(static_cast<unsigned>(one.data_type))));
  }
  return std::nullopt;
}

}  // namespace memprobe::torch_layout
