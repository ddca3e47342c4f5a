#include "supervisor/program/looks/whole_look.h"

#include <fmt/format.h>

#include "supervisor/heap/python/finder.h"
#include "supervisor/process/machine.h"
#include "supervisor/program/looks/live_blocks.h"
#include "supervisor/verdict/holders/heap_rows.h"

namespace memprobe {
namespace {

/// Those that a line of the program has made, and not an import.
std::int64_t counted_bytes_in(const heap::MemoryImage& image, const LookRequest& request) {
  std::int64_t bytes = 0;
  for (const LiveBlock& block : read_live_blocks(image, request.block_tables))
    bytes += block.python_stack != 0 ? block.bytes : 0;
  return bytes;
}

}  // namespace

LookResult look_at_whole_heap(const heap::MemoryImage& image, const LookRequest& request,
                              const heap::Pace& keep_going) {
  const std::optional<PythonPlace> python = request.python.modules != 0 ? request.python : heap::find_python(image);
  if (!python) return {.trouble = LookTrouble::no_python};
  const auto no_interpreter = [&] {
    return LookResult{.trouble = LookTrouble::no_interpreter,
                      .detail = fmt::format("Python 3.{}", python->minor_version)};
  };
  if (python->modules == 0) return no_interpreter();
  // A walk goes back and forth among all that imports have made, so it is much faster with room for that.
  constexpr std::uint64_t kMostCacheBytes = 256 << 20;
  constexpr std::uint64_t kFreeBytesPerCacheByte = 16;
  heap::SurveyRequest asked{*python, request.whole->may_change,
                            std::clamp<std::uint64_t>(free_memory_bytes() / kFreeBytesPerCacheByte,
                                                      heap::CachedMemory::kUsualBytes, kMostCacheBytes)};
  asked.own_packages = request.own_packages;
  if (request.block_tables != 0)
    asked.enough_bytes = counted_bytes_in(image, request) - request.least_unexplained_bytes;
  std::optional<heap::Survey> found = heap::survey(image, asked, keep_going);
  if (!found) return {.trouble = LookTrouble::no_memory};
  // A Python that has begun to shut down meanwhile was read in pieces. One search alone may meet a change.
  const auto is_gone = [&] { return heap::find_python(image).value_or(PythonPlace()).modules == 0; };
  if (request.python.modules == 0 && is_gone() && is_gone()) return no_interpreter();
  return {.heap = heap_of(*std::move(found), request.whole->kernel)};
}

}  // namespace memprobe
