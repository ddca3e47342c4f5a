#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <vector>

namespace memprobe {

struct NamedSegment {
  dev_t device = 0;
  ino_t inode = 0;
  std::uint64_t bytes = 0;
  std::uint32_t birthplace = 0;  ///< the number of the Python stack that first mapped it, or 0
};

/// Shared memory that has a name takes room until it is unlinked, though no process has it open.
class NamedSegments {
 public:
  /// None for one that no process of the job has mapped.
  using Birthplaces = std::function<std::optional<std::uint32_t>(ino_t)>;

  /// Those that are there already are not the job's.
  explicit NamedSegments(Birthplaces birthplace_of);

  [[nodiscard]] std::vector<NamedSegment> of_job() const;

 private:
  Birthplaces birthplace_of_;
  std::set<ino_t> earlier_;
};

}  // namespace memprobe
