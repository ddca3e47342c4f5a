#include "supervisor/program/looks/quick_look.h"

#include "supervisor/heap/image/process_image.h"
#include "supervisor/process/foreground.h"
#include "supervisor/process/forked_child.h"

namespace memprobe {

std::optional<std::string> read_in_process(pid_t pid,
                                           const std::function<std::string(const heap::MemoryImage&)>& read) {
  constexpr double kSecondsForQuickLook = 10;
  const UniqueFd memory = open_memory_of(pid);
  if (!memory) return std::nullopt;
  ForkedChild reader(
      [&](const Channel& to_parent) { std::ignore = to_parent.send(read(heap::ProcessImage(pid, memory))); });
  const Clock::time_point deadline = seconds_from_now(kSecondsForQuickLook);
  for (bool is_open = true; is_open && Clock::now() < deadline;) {
    wait_for({{reader.channel().fd()}, deadline});
    is_open = reader.channel().read_available();
    if (std::optional<std::string> bytes = reader.channel().next()) return bytes;
  }
  return std::nullopt;
}

}  // namespace memprobe
