#pragma once

// A look at one thing in a process, for which the supervisor waits.

#include <functional>
#include <optional>

#include "common/protocol/packing.h"
#include "supervisor/heap/image/memory_image.h"

namespace memprobe {

/// Runs `read` in a child, and gives it a few seconds. None if that fails, or the process may not be read.
std::optional<std::string> read_in_process(pid_t pid, const std::function<std::string(const heap::MemoryImage&)>& read);

/// The same for any value that can be sent. It is an empty one after a failure.
template <typename Read>
auto quick_look(pid_t pid, Read read) {
  using Found = std::invoke_result_t<Read, const heap::MemoryImage&>;
  const auto bytes = read_in_process(pid, [&](const heap::MemoryImage& image) { return to_bytes(read(image)); });
  return bytes ? from_bytes<Found>(*bytes) : Found();
}

}  // namespace memprobe
