// Stands in front of `write`, to hear a program complain of a tensor's alignment.

#include <algorithm>

#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// Shapes, boxes and sequences are called aligned too, so the line must also speak of memory.
bool complains_of_alignment(std::string_view text) {
  while (!text.empty()) {
    const std::string_view line = take_until(text, "\n");
    if (has_any(line, {"data_ptr() %"}) ||
        (has_any(line, {"ligned", "lignment"}) && has_any(line, {"byte", "ointer", "ptr", "ddress", "emory", "uffer"})))
      return true;
  }
  return false;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] ssize_t write(int descriptor, const void* bytes, std::size_t size) {
  const auto* text = static_cast<const char*>(bytes);
  const ssize_t written = next().write(descriptor, bytes, size);
  constexpr ssize_t kMostBytesToRead = 65'536;
  if (descriptor == STDERR_FILENO && written > 0 && under_test &&
      complains_of_alignment({text, static_cast<std::size_t>(std::min(written, kMostBytesToRead))}))
    program->complained_of_alignment = true;
  return written;
}

}  // namespace memprobe::guard
