#include "supervisor/program/counts/test_log.h"

#include <fmt/format.h>

#include "common/base/numbers.h"
#include "supervisor/process/process_watch.h"
#include "supervisor/program/program_listener.h"
#include "supervisor/program/program_stacks.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostRankedTests = 5;
constexpr std::int64_t kLeastRankedBytes = 1 << 20;

}  // namespace

std::optional<TestMemory> TestLog::take(const TestPart& part, CountedProcess& process) {
  const TestRecord& record = part.record;
  TestMemory test{printable(text_in(record.text)), process.pid, record.question == TestQuestion::kept, record.bytes,
                  record.limit_bytes};
  Ranking& ranking = test.is_kept ? keeping_most_ : highest_;
  if (test.bytes >= kLeastRankedBytes) ranking.emplace(test.bytes, test.test);
  if (ranking.size() > kMostRankedTests) ranking.erase(std::prev(ranking.end()));
  const HoldingHistory holdings = std::exchange(process.test, {}).holdings;
  if (test.limit_bytes == kNoTestLimit || test.bytes <= test.limit_bytes) return std::nullopt;

  for (const TestSiteRecord& held : part.sites) {
    const SentSite site = process.site(held.site);
    Stack stack = named_fault({.stack = site.record.stack}, *process.map, symbolizer_).stack;
    cut_at_interpreter(stack);
    const SiteHoldings* known = holdings.of(held.site);
    test.sites.push_back({held.bytes, site.record.kind, std::move(stack),
                          python_stacks_.with_source(site.python_stack, process.folder), site.record.block_bytes,
                          known != nullptr ? known->scaled_to(held.bytes) : Holdings()});
  }
  return above_limits_.emplace_back(std::move(test));
}

Words TestLog::summary() const {
  Words lines;
  for (const auto& [ranking, verb] : {std::pair(&highest_, "rose by"), {&keeping_most_, "kept"}}) {
    for (const auto& [bytes, test] : *ranking)
      lines.push_back(fmt::format("{:7} {:>9}  {}", verb, roughly_size(bytes), test));
  }
  return lines;
}

void TestLog::add_to(ProgramReport& report) const {
  report.tests = above_limits_;
  report.summary_of_tests = summary();
}

}  // namespace memprobe
