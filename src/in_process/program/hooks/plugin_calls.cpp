// What the pytest plugin calls through ctypes, and so without the GIL.

#include "in_process/program/counting/outbox.h"
#include "in_process/program/counting/test_memory.h"
#include "in_process/program/faults/blocks.h"
#include "in_process/program/runtime/running_test.h"

namespace memprobe::guard {

#pragma GCC visibility push(default)

/// "faults", "memory", or null if the plugin can do neither in this process.
extern "C" const char* memprobe_watches() {
  if (!under_test || !publish_running_test("")) return nullptr;
  return counts_tests() ? "memory" : (counts_bytes() ? nullptr : "faults");
}

extern "C" void memprobe_begin_test(const char* test, std::int64_t budget_bytes, std::int64_t retained_bytes) {
  publish_running_test(test);
  if (counts_tests()) begin_test(budget_bytes, retained_bytes);
}

extern "C" void memprobe_end_test() { publish_running_test(""); }

extern "C" int memprobe_enter_phase(int phase) {
  return static_cast<int>(enter_test_phase(static_cast<TestPhase>(phase)));
}

extern "C" std::int64_t memprobe_kept_bytes() { return bytes_kept_by_test(); }

/// Otherwise a write that only a canary shows would fail whichever test frees the block.
extern "C" void memprobe_check_canaries() { check_live_blocks(); }

/// It goes up with each fault of any process.
extern "C" std::uint64_t memprobe_faults_so_far() { return program->delivered_faults; }

/// Null if the supervisor cannot be reached.
extern "C" const char* memprobe_ask(int question, const char* text) {
  static constinit Message message;
  const OwnWork own_work;
  TestRecord record{.question = static_cast<TestQuestion>(question)};
  set_text(record.text, text);
  message.clear();
  const bool is_about_memory = record.question == TestQuestion::rise || record.question == TestQuestion::kept;
  is_about_memory ? write_test_memory(record, message) : message.add(CountsPart::test, record);
  return ask_supervisor(message) && message.bytes().back() == 0 ? message.bytes().data() : nullptr;
}

#pragma GCC visibility pop

}  // namespace memprobe::guard
