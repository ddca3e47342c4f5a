#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "in_process/worker/device/accelerator.h"
#include "memprobe/adapter.h"
#include "memprobe/evidence.h"

namespace memprobe {

/// Owns a value inside LibTorch.
using Handle = std::unique_ptr<adapter::Value, void (*)(adapter::Value*)>;

/// A dense piece of a value. `view.dtype` may be one that memprobe has no name for.
struct Piece {
  std::string name;
  bool opaque = false;
  TensorView view;
  std::size_t element_bytes = 0;
  const std::byte* storage = nullptr;
  std::size_t storage_bytes = 0;
  std::shared_ptr<std::vector<std::byte>> copy;  ///< what the pointers point into, for a number or a fetched piece
  std::uint64_t gpu_address = 0;                 ///< of the storage; its bytes can be read only once it is fetched
  bool on_gpu = false;                           ///< even if it is empty, and so has no address
  bool conjugated = false;
  bool negated = false;
  void* device_storage = nullptr;

  [[nodiscard]] DeviceBlock block() const { return {gpu_address, device_storage}; }
};

/// The adapter, with C++ types. Where LibTorch refuses anything but the call itself, CannotCheck is thrown.
class LibTorch {
 public:
  explicit LibTorch(const adapter::Api& api) : api_(api) {}

  [[nodiscard]] const adapter::Api& api() const { return api_; }
  /// Takes over what one of the adapter's functions returned.
  [[nodiscard]] Handle own(adapter::Value* value) const;
  [[nodiscard]] Handle no_value() const { return {nullptr, api_.release}; }

  [[nodiscard]] std::vector<std::string> operator_names() const;
  [[nodiscard]] Description describe(const std::string& name) const;
  /// The dispatch keys that compute the operator for some kind of tensor, and not those that only pass it on.
  [[nodiscard]] std::vector<std::string> backends_of(const std::string& name) const;
  /// A contiguous tensor of bytes, and its address.
  [[nodiscard]] std::pair<Handle, void*> allocate(std::size_t size_bytes, int device = adapter::kHost) const;
  void seed(std::uint64_t seed, int device) const;
  [[nodiscard]] adapter::DeviceBytes device_bytes(int device, adapter::ByteSource source) const;
  /// Returns the list of results, or what the operator threw.
  [[nodiscard]] std::variant<Handle, Thrown> call(const std::string& name, const std::vector<Handle>& arguments,
                                                  void (*running)(bool)) const;
  /// Returns the gradients, in a list like `inputs`.
  [[nodiscard]] std::variant<Handle, Thrown> backward(const Handle& outputs, const Handle& output_gradients,
                                                      const Handle& inputs, void (*running)(bool)) const;
  [[nodiscard]] Handle list_of(const std::vector<adapter::Value*>& items) const;
  [[nodiscard]] Handle item(const Handle& list, std::size_t index) const;
  [[nodiscard]] std::vector<Piece> pieces(const Handle& value, const std::string& name) const;
  [[nodiscard]] Thrown last_failure() const;

 private:
  [[noreturn]] void fail() const;

  const adapter::Api& api_;
};

/// LibTorch turns the errors of the CUDA runtime and of NVIDIA's libraries into ordinary exceptions. It is
/// false for a status with which cuBLAS or cuSPARSE refuses a call, since the device is none the worse for that.
bool is_device_error(const Thrown& thrown);

std::vector<adapter::Value*> raw_values(const std::vector<Handle>& handles);

}  // namespace memprobe
