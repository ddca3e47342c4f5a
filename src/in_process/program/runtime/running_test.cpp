#include "in_process/program/runtime/running_test.h"

#include <unistd.h>

#include <charconv>
#include <csignal>
#include <cstdlib>

#include "in_process/program/runtime/environment.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

TestRunner* runner_with(pid_t pid) {
  const auto found =
      std::ranges::find(program->test_runners, pid, [](const TestRunner& one) { return one.pid.load(); });
  return found == program->test_runners.end() ? nullptr : &*found;
}

/// 0 if it is not known.
pid_t parent_of(pid_t pid) {
  FixedText<32> path{'/', 'p', 'r', 'o', 'c', '/'};
  std::to_chars(&path[std::string_view(path.data()).size()], &path.back(), pid);
  append_text(path, "/stat");
  FixedText<256> stat{};
  if (!read_small_file(path.data(), stat)) return 0;
  std::string_view fields = stat.data();
  fields.remove_prefix(std::min(fields.rfind(')') + std::string_view(") S ").size(), fields.size()));
  pid_t parent = 0;
  std::from_chars(fields.data(), fields.data() + fields.size(), parent);
  return parent;
}

/// A helper that a fixture started long ago, or with no environment, still has its ancestors.
const TestRunner* nearest_runner() {
  if (program->test_runners[0].pid == 0) return nullptr;
  const TestRunner* runner = runner_with(getpid());
  for (pid_t pid = getppid(); pid > 1 && runner == nullptr; pid = parent_of(pid)) runner = runner_with(pid);
  return runner;
}

}  // namespace

bool publish_running_test(const char* test) {
  TestRunner* own = runner_with(own_pid);
  for (TestRunner* other = program->test_runners.begin(); own == nullptr && other != program->test_runners.end();
       ++other) {
    int earlier = other->pid;
    const bool is_free = earlier == 0 || (kill(earlier, 0) != 0 && errno == ESRCH);
    if (is_free && other->pid.compare_exchange_strong(earlier, own_pid)) own = other;
  }
  if (own != nullptr) set_text(own->test, test);
  return own != nullptr;
}

void read_running_test(FixedText<1024>& test) {
  if (const TestRunner* runner = nearest_runner()) {
    test = runner->test;
    test.back() = 0;
    return;
  }
  // pytest writes `ID (PHASE)`.
  read_current_test(test);
  if (const std::size_t phase = std::string_view(test.data()).rfind(" ("); phase != std::string_view::npos)
    test[phase] = 0;
}

}  // namespace memprobe::guard
