#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "in_process/worker/device/accelerator.h"
#include "memprobe/evidence.h"
#include "memprobe/request.h"

namespace memprobe {

/// A block from one of the driver's allocators, or why there is none.
struct GpuBlock {
  std::uint64_t address = 0;
  std::uint64_t pitch_bytes = 0;  ///< from one row of a pitched block to the next
  std::string refusal;
  bool unsupported = false;
};

/// One GPU through the CUDA driver, with its primary context current, which is the one that LibTorch uses too.
class Gpu : public Accelerator {
 public:
  virtual GpuBlock allocate(Allocator allocator, std::size_t size_bytes) = 0;
  virtual void release(Allocator allocator, std::uint64_t address) = 0;
  /// Returns the error, if any.
  virtual std::optional<std::string> register_host(std::span<std::byte> memory) = 0;
  virtual void unregister_host(std::byte* memory) = 0;
  virtual bool is_page_locked(const void* address) = 0;

  /// By every process on the device.
  virtual std::int64_t used_bytes() = 0;

  /// Runs a kernel with a fault of the kind that the tool looks for. The context may not survive it.
  virtual void run_proof_kernel(const ProofRequest& request) = 0;
};

/// Both load libcuda.so.1 on first use. They throw a CannotCheck that tells a missing driver, a stub and a missing
/// device apart. A process that has called either must not fork.
GpuList list_gpus();
std::unique_ptr<Gpu> open_gpu(int index);

}  // namespace memprobe
