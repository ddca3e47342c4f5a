#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace memprobe {

/// A process's memory without files and shared memory.
struct AnonymousPages {
  pid_t pid = 0;
  std::int64_t resident_bytes = 0;
  std::optional<std::int64_t>
      own_bytes;  ///< with a page that several have split among them; none if the kernel won't tell
  std::int64_t private_bytes = 0;
  bool may_map_shared_memory = true;
};

/// Only the relatives of a fork share such pages, and the kernel must walk a process's page tables to say which. So of
/// a large family only the oldest and a few others are read, and each of the rest is taken to share as its neighbour in
/// size does.
std::vector<AnonymousPages> anonymous_pages_of(const std::vector<pid_t>& processes);

}  // namespace memprobe
