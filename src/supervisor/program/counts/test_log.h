#pragma once

#include <map>
#include <string_view>

#include "memprobe/test_record.h"
#include "supervisor/process/symbols.h"
#include "supervisor/program/counts/counted_process.h"
#include "supervisor/program/counts/counts_message.h"
#include "supervisor/program/program_stacks.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Keeps what the processes of a pytest run have said of each test's memory.
class TestLog {
 public:
  TestLog(Symbolizer& symbolizer, const PythonStacks& python_stacks)
      : symbolizer_(symbolizer), python_stacks_(python_stacks) {}

  /// Takes a record about a rise or about what is kept. Returns the test if it is above its limit.
  std::optional<TestMemory> take(const TestPart& part, CountedProcess& process);

  /// The tests that rose highest, and those that kept most.
  [[nodiscard]] Words summary() const;

  void add_to(ProgramReport& report) const;

 private:
  using Ranking = std::multimap<std::int64_t, std::string, std::greater<>>;

  Symbolizer& symbolizer_;
  const PythonStacks& python_stacks_;
  std::vector<TestMemory> above_limits_;
  Ranking highest_;
  Ranking keeping_most_;
};

}  // namespace memprobe
