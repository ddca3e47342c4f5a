#pragma once

// What the adapter's files share. They build against every LibTorch from 1.13 on, as C++17.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <exception>
#include <utility>

#include "memprobe/adapter.h"

namespace memprobe::adapter {

struct Value {
  c10::IValue held;
};

Value* wrap(c10::IValue held);
/// The list has no element type until it meets a schema.
Value* wrap_list(std::vector<c10::IValue> items);

/// Remembers the exception in flight for `last_failure`.
void remember_failure() noexcept;

/// Runs `work`, and turns an exception into a null or false result.
template <typename Work>
auto shielded(Work&& work) noexcept -> decltype(work()) {
  try {
    return std::forward<Work>(work)();
  } catch (...) {
    remember_failure();
    return {};
  }
}

c10::DispatchKeySet keys_for_bands();

/// Tells the heap and the guard bands that an operator runs during its scope.
class Running {
 public:
  explicit Running(void (*tell)(bool)) : tell_(tell) { tell_(true); }
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() { tell_(false); }

 private:
  void (*tell_)(bool);
  c10::impl::IncludeDispatchKeyGuard bands_{keys_for_bands()};
};

at::TensorOptions options_for(int device);
bool device_bytes(int device, ByteSource source, DeviceBytes* bytes);

bool use_back_end(const char* device_name);
bool has_back_end();
bool synchronize();
/// Throws what LibTorch throws.
void copy_storage(const Transfer& transfer);
void take_fallbacks(void (*visit)(void*, const char*), void* context);
/// The storage then does not admit to its last bytes, so a `resize_` moves it as it would have without them.
void hide_band(const c10::Storage& storage, std::size_t band_bytes, bool is_output);
std::size_t bytes_with_input_band(const c10::Storage& storage);
void set_bands(const Bands& bands);
bool read_bands(void* device_storage, BandState* state);

void use_allocator(void* (*allocate)(std::size_t));
Value* make_dense(const DenseTensor& tensor, void** storage);
Value* make_coo(const Value* indices, const Value* values, const std::int64_t* sizes, int rank, bool coalesced);
Value* make_csr(const Value* row_starts, const Value* columns, const Value* values, const std::int64_t* sizes);
bool inspect(const Value* value, void (*visit)(void*, const Part&), void* context);

void list_operators(void (*visit)(void*, const char*), void* context);
const Operator* find_operator(const char* name);
const char* kernels_of(const char* name);
const char* describe(const Operator* op, void (*visit)(void*, const Parameter&), void* context);
Value* call(const Operator* op, Value* const* arguments, void (*running)(bool));

bool require_gradients(Value* argument);
Value* differentiable(const Value* results);
Value* backward(const Value* outputs, const Value* output_gradients, const Value* inputs, void (*running)(bool));

}  // namespace memprobe::adapter
