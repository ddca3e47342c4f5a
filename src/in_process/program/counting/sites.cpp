#include "in_process/program/counting/sites.h"

#include "common/base/phases.h"
#include "in_process/program/counting/peak/peak.h"
#include "in_process/program/counting/peak/roles.h"
#include "in_process/program/counting/test_memory.h"
#include "in_process/program/python/stacks.h"
#include "in_process/program/runtime/sites.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kMaxCompilerSites = 2048;
constexpr std::size_t kBlockKinds = 7;
constexpr RawStack kNoStack{};

std::uint64_t hash_of(const SiteKey& key) {
  return mix(mix(address_of(key.stack), key.python_stack), static_cast<std::uint64_t>(key.kind) * kSpaces + key.space) |
         1U;
}

Phase phase_of(std::uint32_t python_stack) {
  PhaseFinder finder;
  for (; python_stack != 0; python_stack = caller_of(python_stack))
    finder.add(innermost_frame(python_stack).file, innermost_frame(python_stack).function);
  return finder.phase();
}

}  // namespace

SiteKey current_site_key(BlockKind kind, SiteStacks stacks, Space space) {
  if (stacks == SiteStacks::none || (stacks == SiteStacks::both_if_room && levels.compiler_sites >= kMaxCompilerSites))
    return {&kNoStack, 0, kind, space};
  return {&current_site(nullptr).stack, stacks != SiteStacks::native ? current_python_stack() : 0, kind, space};
}

/// The last few places are kept for the sites without stacks.
std::uint32_t number_of_site(Counts& counts, SiteKey key) {
  if (const std::uint32_t* known = counts.sites_by_hash.find(hash_of(key))) return *known;
  const auto number = static_cast<std::uint32_t>(counts.sites_by_hash.size());
  if (number >= kMaxCountedSites - kBlockKinds - kSpaces && (key.stack != &kNoStack || key.python_stack != 0)) {
    program->had_full_site_table = true;
    return number_of_site(counts, {&kNoStack, 0, key.kind, key.space});
  }
  levels.compiler_sites += this_thread.activity == Activity::compiling ? 1 : 0;
  counts.all_sites[number] = {key};
  counts.all_sites[number].role = role_at(key.python_stack);
  counts.all_sites[number].phase = finds_peak() ? phase_of(key.python_stack) : Phase::other;
  return counts.sites_by_hash.insert(hash_of(key), number) ? number : kNoSite;
}

std::uint32_t site_of_line(Counts& counts, std::uint32_t python_stack) {
  return number_of_site(counts, {&kNoStack, python_stack, BlockKind::block});
}

void describe_site(Counts& counts, std::uint32_t site) {
  CountedSite& own = counts.all_sites[site];
  if (std::exchange(own.is_described, true)) return;
  counts.own.outbox.add(CountsPart::site, SiteRecord{site, own.kind, *own.stack, own.block_bytes});
  send_python_stack(own.python_stack, counts.own.outbox);
}

void count_at_site(Counts& counts, const LiveBlock& block, std::int64_t bytes, std::int64_t blocks,
                   std::int64_t untouched) {
  if (block.site == kNoSite) return;
  count_in_role(counts, block, block.role, bytes, blocks);
  bytes += untouched;
  CountedSite& site = counts.all_sites[block.site];
  History& history = counts.history;
  (site.space != kHostSpace ? history.allocated_device_bytes : history.allocated_bytes) +=
      std::max<std::int64_t>(bytes, 0);
  site.bytes += bytes;
  site.least_bytes = std::min(site.least_bytes, site.bytes);
  count_for_test(counts, block.tag, bytes);
}

void add_bytes_beside(Counts& counts, std::uint32_t site, BlockKind kind, std::int64_t bytes) {
  if (bytes == 0) return;
  const SiteKey own = site != kNoSite ? counts.all_sites[site] : SiteKey{&kNoStack};
  if (const std::uint32_t beside = number_of_site(counts, {own.stack, own.python_stack, kind}); beside != kNoSite)
    counts.all_sites[beside].least_bytes = counts.all_sites[beside].bytes += bytes;
}

void clear_bytes_of(Counts& counts, BlockKind kind) {
  for (CountedSite& site : counts.sites()) {
    if (site.kind == kind) site.least_bytes = site.bytes = 0;
  }
}

}  // namespace memprobe::guard
