#include "supervisor/probes/run/test_findings.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/numbers.h"
#include "common/base/python_files.h"
#include "supervisor/probes/run/growth_sites.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

/// Whether installed code made it and holds it in its globals. For a tensor or an array, that must be one package, and
/// not PyTorch, which makes every tensor.
bool is_cache_of_library(const SiteShare& site, const HolderPath& path) {
  if (path.empty() || !path[0].is_library_owned) return false;
  if (site.kind == BlockKind::mapping) return true;  // an arena's line is whichever filled the last one
  const auto is_its_function = [&](const Frame& frame) { return ("." + path[0].text).ends_with("." + frame.function); };
  if (path[0].kind == StepKind::cache && std::ranges::none_of(site.python_stack, is_its_function)) return false;
  if (site.python_stack.empty() || is_users_python_frame(site.python_stack[0])) return false;
  if (site.kind != BlockKind::tensor && std::ranges::none_of(site.stack, is_numpy_frame)) return true;
  if (path[0].kind == StepKind::cache) return true;
  const std::string package = path[0].text.substr(0, path[0].text.find('.'));
  return package != "torch" &&
         std::ranges::any_of(site.python_stack, [&](const Frame& frame) { return package_of(frame.file) == package; });
}

/// Whether a block has the size of a dict's table, with its indexes of four bytes and entries for two thirds of those.
bool has_size_of_dict_table(std::int64_t bytes) {
  constexpr std::int64_t kMostRoundingBytes = 8192;
  for (std::int64_t indexes = 1 << 16; indexes < bytes; indexes *= 2) {
    for (const std::int64_t entry_bytes : {16, 24}) {
      if (std::abs(bytes - 4 * indexes - 2 * indexes / 3 * entry_bytes) < kMostRoundingBytes) return true;
    }
  }
  return false;
}

/// The empty part of an arena, or the table of interned strings, which grows in whichever test fills it.
bool is_interpreters_own(const SiteShare& site, const Holding& holding) {
  const Frame* frame = allocating_frame(site.stack);
  return holding.kind == HoldingKind::native && frame != nullptr && is_interpreter_frame(*frame) &&
         (site.kind == BlockKind::mapping || has_size_of_dict_table(site.block_bytes));
}

TestMemory without_what_libraries_keep(TestMemory test) {
  for (SiteShare& site : test.sites) {
    for (Holding& holding : site.holdings) {
      const std::int64_t paths = std::ssize(holding.paths);
      std::erase_if(holding.paths, [&](const HolderPath& path) { return is_cache_of_library(site, path); });
      std::int64_t bytes = paths == 0 ? 0 : holding.bytes * (paths - std::ssize(holding.paths)) / paths;
      if (test.is_kept && is_interpreters_own(site, holding)) bytes = holding.bytes;
      for (std::int64_t* sum : {&holding.bytes, &site.bytes, &test.bytes}) *sum -= bytes;
    }
  }
  std::erase_if(test.sites, [](const SiteShare& site) { return site.bytes <= 0; });
  return test;
}

Finding test_finding(const TestMemory& test, const GrowthSite& group, bool is_first) {
  Finding finding{
      .kind = test.is_kept ? FindingKind::leak : FindingKind::over_budget,
      .buffer = Buffer{buffer_name(group), static_cast<std::uint64_t>(group.share * static_cast<double>(test.bytes))},
      .stack = group.site.stack,
      .program = ProgramPlace{.python_stack = group.site.python_stack, .pid = test.pid, .tests = {test.test}},
      .holder = group.holder};
  // A block that is being made has no holder yet.
  if (!test.is_kept && group.holder && group.holder->kind == HoldingKind::native) finding.holder.reset();
  const std::string bytes = roughly_size(test.bytes);
  const std::string limit = describe_size(static_cast<std::uint64_t>(test.limit_bytes));
  if (is_first)
    finding.message = test.is_kept ? fmt::format("the test kept {}, and may retain {}. ", bytes, limit)
                                   : fmt::format("the test's call rose by {}, and its budget is {}. ", bytes, limit);
  finding.message += fmt::format("{}{:.0f}% of that is {}", is_first ? "" : "another ", 100 * group.share,
                                 describe_growth_site(group));
  if (test.is_kept && finding.holder && !advice_for(group).empty()) finding.message += "; " + advice_for(group);
  return finding;
}

}  // namespace

void add_test_findings(const ProgramReport& seen, Result& result) {
  for (const TestMemory& told : seen.tests) {
    const TestMemory test = without_what_libraries_keep(told);
    if (test.bytes <= test.limit_bytes) continue;
    std::vector<GrowthSite> groups = growth_sites_among(test.sites);
    if (groups.empty()) groups.push_back({.share = 1});
    for (const GrowthSite& group : groups)
      result.findings.push_back(test_finding(test, group, &group == groups.data()));
  }
  for (const std::string& line : seen.summary_of_tests) result.notes.push_back("a test " + line);
}

}  // namespace memprobe
