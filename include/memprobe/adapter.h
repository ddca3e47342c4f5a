#pragma once

// The interface between the worker and the adapter. The two may be built with different C++ ABIs and standard
// libraries, so only C types cross it, and no exception. The adapter compiles as C++17.

#include <cstddef>
#include <cstdint>

namespace memprobe::adapter {

struct Value;     ///< an argument or a result; give it back with `release`
struct Operator;  ///< lives as long as the process

enum class Status : int { ok, threw, out_of_memory, not_implemented };

struct Parameter {
  const char* name;
  const char* type;
  int fixed_length;
  bool has_default;
  bool written;
  bool keyword_only;
  bool is_return;
};

/// Where a tensor lives, when it is not on the device of that index.
inline constexpr int kHost = -1;
inline constexpr int kPinnedHost = -2;

struct DeviceBytes {
  std::int64_t allocated;
  std::int64_t reserved;
};

/// Who says how many bytes a device's tensors have.
enum class ByteSource : int {
  profiler,    ///< the allocator tells one its totals
  statistics,  ///< as for `torch.accelerator.memory_allocated`
  storages,    ///< nobody does, so those that operators return are added up
};

/// Between the host and the start of a storage on a device, as a contiguous tensor of this form.
struct Transfer {
  void* device_storage;
  void* host;
  bool to_device;
  int dtype;
  int rank;
  const std::int64_t* sizes;
};

/// What lies around each tensor that an operator makes on the device, and what that holds at first.
struct Bands {
  std::size_t before_bytes;
  std::size_t after_bytes;  ///< 0 for no bands at all
  unsigned char band_fill;
  unsigned char fill;
};

struct BandState {
  bool has_bands;
  bool is_written;
  std::int64_t offset_bytes;  ///< of the written byte, from the tensor's start
  std::size_t size_bytes;
};

struct DenseTensor {
  int dtype;
  int rank;
  const std::int64_t* sizes;
  const std::int64_t* strides;
  std::int64_t offset;
  std::size_t storage_bytes;
  double scale;
  std::int64_t zero_point;
  int device;
  std::size_t shift_bytes;   ///< of the storage, from the start of its block
  std::size_t hidden_bytes;  ///< at the end of a back end's storage, which `resize_` is not to take for room
};

/// A dense piece of a value: a tensor, the indices or values of a sparse one, or a number.
struct Part {
  const char* suffix;  ///< tells the pieces of one value apart: `[1].values`
  bool opaque;         ///< a tensor whose bytes cannot be reached; the other fields are unset
  int dtype;
  std::size_t element_bytes;
  int rank;
  const std::int64_t* sizes;
  const std::int64_t* strides;
  const void* data;     ///< valid as long as the value is
  const void* storage;  ///< null for a number
  std::size_t storage_bytes;
  bool on_gpu;
  bool conjugated;  ///< these two say what is still to be done to the stored elements
  bool negated;
  void* device_storage;  ///< LibTorch's object for it
};

/// Functions that return a pointer return null on failure; `last_failure` then says why.
struct Api {
  Status (*last_failure)(const char** message);

  void (*set_threads)(int threads);
  bool (*seed)(std::uint64_t seed, int device);
  /// Takes all CPU tensor storage from `allocate` from now on, and gives it back with free().
  void (*use_allocator)(void* (*allocate)(std::size_t));

  void (*list_operators)(void (*visit)(void* context, const char* name), void* context);
  const Operator* (*find_operator)(const char* name);
  /// The dispatcher's account of the operator, with a line `KEY: ...` for each kernel. It is valid until the next call.
  const char* (*kernels_of)(const char* name);
  /// Returns the schema as text.
  const char* (*describe)(const Operator*, void (*visit)(void* context, const Parameter&), void* context);

  Value* (*make_none)();
  Value* (*make_bool)(bool);
  Value* (*make_int)(std::int64_t);
  Value* (*make_double)(double);
  Value* (*make_complex)(double real, double imag);
  Value* (*make_string)(const char*);
  Value* (*make_list)(Value* const* items, std::size_t count);
  /// The storage comes from LibTorch's allocator for the device and is left for the caller to fill.
  Value* (*make_dense)(const DenseTensor&, void** storage);
  Value* (*make_coo)(const Value* indices, const Value* values, const std::int64_t* sizes, int rank, bool coalesced);
  Value* (*make_csr)(const Value* row_starts, const Value* columns, const Value* values, const std::int64_t* sizes);
  Value* (*item)(const Value* list, std::size_t index);
  void (*release)(Value*);

  /// Takes one value for each argument, null for its default, and returns the list of results. `running` is told
  /// when the operator starts and when it has returned or thrown.
  Value* (*call)(const Operator*, Value* const* arguments, void (*running)(bool));
  /// Marks the dense floating tensors of an argument.
  bool (*require_gradients)(Value* argument);
  /// The list of the dense tensors among the results that a gradient can flow from.
  Value* (*differentiable)(const Value* results);
  /// Returns a value of the same form as `inputs`, with a gradient for each marked tensor that has one.
  Value* (*backward)(const Value* outputs, const Value* output_gradients, const Value* inputs, void (*running)(bool));
  bool (*inspect)(const Value*, void (*visit)(void* context, const Part&), void* context);

  /// Zeros when that source has nothing to say.
  bool (*device_bytes)(int device, ByteSource, DeviceBytes*);

  /// Until this is called, a device is one of CUDA's. The rest go through PyTorch's interfaces for any back end.
  bool (*use_back_end)(const char* device_name);
  bool (*synchronize)();
  bool (*transfer)(const Transfer&);
  void (*set_bands)(const Bands&);
  bool (*read_bands)(void* device_storage, BandState*);
  /// The operators that the back end has passed to LibTorch's CPU fallback since the last time.
  void (*take_fallbacks)(void (*visit)(void* context, const char* name), void* context);
};

inline constexpr const char* kSymbol = "memprobe_adapter_api";

}  // namespace memprobe::adapter
