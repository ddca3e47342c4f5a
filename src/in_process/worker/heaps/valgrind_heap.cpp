#include "in_process/worker/heaps/valgrind_heap.h"

#include <memory>

#include "common/base/errors.h"
#include "in_process/worker/heaps/tool_heap.h"

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>

namespace memprobe {
namespace {

void report_errors(bool on) {
  if (on) {
    VALGRIND_ENABLE_ERROR_REPORTING;
  } else {
    VALGRIND_DISABLE_ERROR_REPORTING;
  }
}

bool valgrind_catches_read(const void* address) {
  [[maybe_unused]] static volatile char sink;  // valgrind drops a load whose value is not used
  const auto before = VALGRIND_COUNT_ERRORS;
  report_errors(true);
  sink = *static_cast<const volatile char*>(address);
  report_errors(false);
  return VALGRIND_COUNT_ERRORS != before;
}

std::string undefined_bits(std::string_view bytes) {
  std::string bits(bytes.size(), 0);
  static_cast<void>(VALGRIND_GET_VBITS(bytes.data(), bits.data(), bytes.size()));
  return bits;
}

}  // namespace

Heap start_valgrind_heap() {
  static const HeapApi api{
      .begin_run = [](const GuardRun& run) { return tool_run.begin(run); },
      .in_run = [] { return tool_run.active.load(); },
      .operator_runs = report_errors,
      .end_run = [] { return tool_run.end(); },
      .allocate_tensor = [](std::size_t size_bytes) { return tool_run.allocate_tensor(size_bytes); },
      .set_argument = [](const char*) {},
      .refused_bytes = [] { return tool_run.refused_bytes.load(); },
      .serial_of = [](const void* block) -> std::uint64_t { return reinterpret_cast<std::uintptr_t>(block); },
  };
  report_errors(false);
  const std::unique_ptr<void, decltype(&std::free)> unset(std::malloc(1), std::free);
  if (undefined_bits({static_cast<const char*>(unset.get()), 1}) != "\xff")
    throw CannotCheck(Obstacle::detector_failed,
                      "the detector is not working: valgrind's memcheck does not track this process's heap");
  return {
      .api = &api, .catches_read = valgrind_catches_read, .undefined_bits = undefined_bits, .only_during_calls = true};
}

}  // namespace memprobe

#else

namespace memprobe {

Heap start_valgrind_heap() {
  throw CannotCheck(Obstacle::detector_failed,
                    "this memprobe was built without valgrind's headers; install valgrind, and build it afresh");
}

}  // namespace memprobe

#endif
