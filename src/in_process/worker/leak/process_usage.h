#pragma once

#include <cstdint>
#include <string>

#include "common/base/files.h"

namespace memprobe {

struct Usage {
  std::int64_t mapped_bytes = 0;
  std::int64_t resident_bytes = 0;
  std::int64_t descriptors = 0;
  std::int64_t threads = 0;
};

/// Reads what this process holds from /proc. Its files stay open, so that it still works when descriptors run out,
/// and it allocates nothing, so that the ledger does not see it.
class UsageMeter {
 public:
  /// Throws CannotCheck without /proc.
  UsageMeter();

  [[nodiscard]] Usage read() const;
  /// What the highest descriptor refers to.
  [[nodiscard]] std::string newest_descriptor() const;

 private:
  UniqueFd statm_;
  UniqueFd descriptors_;
  UniqueFd tasks_;
};

}  // namespace memprobe
