#pragma once

#include <functional>

#include "common/base/growth.h"
#include "in_process/worker/context.h"

namespace memprobe {

/// Records a device's memory between calls: what LibTorch has handed out, what it caches, and what else the driver
/// counts.
class DeviceUsage {
 public:
  /// Throws CannotCheck unless LibTorch's statistics show a tensor come and go.
  explicit DeviceUsage(const Context& context);

  /// Takes a new reading when `read` is set, and else repeats the last.
  void add(bool read);
  [[nodiscard]] bool is_level(double tolerance_per_call) const;
  /// Whether the growth has taken so much that the device could run out.
  [[nodiscard]] bool has_grown_by(std::int64_t bytes) const {
    return now_.allocated + now_.cached + now_.driver > bytes;
  }

  /// The driver counts every process. If its figure grew, `call` is run in bursts between pauses, to see whose it is.
  DeviceLeakEvidence evidence(double tolerance_per_call, const std::function<void()>& call);

 private:
  struct Reading {
    std::int64_t allocated = 0;
    std::int64_t cached = 0;
    std::int64_t driver = 0;
  };

  /// Reads from this source from now on, and says whether a tensor comes and goes in it.
  bool shows_a_tensor(adapter::ByteSource source);
  [[nodiscard]] Reading read_now() const;
  [[nodiscard]] bool grows_only_with_calls(double bytes_per_call, const std::function<void()>& call) const;

  const Context& context_;
  adapter::ByteSource source_ = adapter::ByteSource::profiler;
  Reading before_;
  Reading now_;
  SeriesRecorder allocated_;
  SeriesRecorder cached_;
  SeriesRecorder driver_;
};

}  // namespace memprobe
