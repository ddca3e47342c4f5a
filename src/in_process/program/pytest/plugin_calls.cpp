// What the pytest plugin calls through ctypes, and so without the GIL.

#include "in_process/program/faults/blocks.h"
#include "in_process/program/pytest/running_test.h"
#include "in_process/program/pytest/test_memory.h"
#include "in_process/program/runtime/process.h"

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
  static FixedText<65'536> answer;
  TestRecord record{.question = static_cast<TestQuestion>(question)};
  set_text(record.text, text);
  const bool is_about_memory = record.question == TestQuestion::rise || record.question == TestQuestion::kept;
  if (is_about_memory) find_holders_for_test(record.question);
  const RecursionGuard guard;
  Connection connection;
  is_about_memory ? send_test_memory(record, connection) : connection.send(&record, sizeof record);
  return connection.finish_and_receive(answer) ? answer.data() : nullptr;
}

#pragma GCC visibility pop

}  // namespace memprobe::guard
