#pragma once

#include <map>
#include <string_view>

#include "memprobe/test_record.h"
#include "supervisor/process/symbols.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Keeps what the processes of a pytest run have said of each test's memory.
class TestLog {
 public:
  explicit TestLog(Symbolizer& symbolizer) : symbolizer_(symbolizer) {}

  /// Takes a record about a rise or about what is kept, and its sites. Returns the test if it is above its limit.
  std::optional<TestMemory> take(const TestRecord& record, std::string_view sites, pid_t pid);
  void take(const Walk& walk, pid_t pid) { holdings_[pid].add(walk); }

  /// The tests that rose highest, and those that kept most.
  [[nodiscard]] Words summary() const;

  void add_to(ProgramReport& report) const;

 private:
  using Ranking = std::multimap<std::int64_t, std::string, std::greater<>>;

  Symbolizer& symbolizer_;
  std::map<pid_t, HoldingHistory> holdings_;  ///< since that process's last record
  std::vector<TestMemory> above_limits_;
  Ranking highest_;
  Ranking keeping_most_;
};

}  // namespace memprobe
