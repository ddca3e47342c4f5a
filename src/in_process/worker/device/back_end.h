#pragma once

#include "in_process/worker/device/accelerator.h"
#include "in_process/worker/libtorch.h"
#include "memprobe/guard.h"

namespace memprobe {

/// A device of any type, through PyTorch's own interfaces.
class BackEnd final : public Accelerator {
 public:
  /// Its package must have been imported.
  BackEnd(const LibTorch& torch, const std::string& name, int index);

  [[nodiscard]] int index() const override { return index_; }
  void copy_to_device(DeviceBlock to, std::span<const std::byte> from) override;
  void copy_to_host(std::span<std::byte> to, DeviceBlock from) override;
  std::optional<std::string> synchronize() override;

  /// Copies a result to the same places in `storage`. A back end may keep a whole tensor in a format of its own, so
  /// that is read as `cpu()` would read it.
  void read_elements(std::span<std::byte> storage, const Piece& piece);

  /// Every verdict on an operator rests on the copies, so this throws unless a plain one keeps its bytes.
  void prove_copies();

  /// Holds for the tensors that operators make from now on.
  void set_bands(const adapter::Bands& bands);
  [[nodiscard]] const adapter::Bands& bands() const { return bands_; }
  [[nodiscard]] adapter::BandState bands_of(const Piece& piece) const;

  /// The operators that have fallen back to the CPU since the last call.
  std::vector<std::string> take_fallbacks();

 private:
  void transfer(const adapter::Transfer& what) const;

  const LibTorch& torch_;
  int index_;
  adapter::Bands bands_{};
};

/// A driver may compile a kernel in the middle of a call, with millions of blocks. So from here on, the malloc blocks
/// of LibTorch and of the libraries that link it are guarded, and no others.
void guard_only_users_of_libtorch(const GuardApi& guard);

}  // namespace memprobe
