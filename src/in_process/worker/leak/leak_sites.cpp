#include "in_process/worker/leak/leak_sites.h"

#include <algorithm>
#include <string>

namespace memprobe {
namespace {

constexpr std::size_t kMaxSites = 8;

template <typename Visit>
void for_each_block(const GuardApi& guard, Visit visit) {
  guard.visit_ledger([](void* context, const LedgerBlock& block) { (*static_cast<Visit*>(context))(block); }, &visit);
}

}  // namespace

std::string retained_input(const GuardApi& guard) {
  const char* name = "";
  for_each_block(guard, [&](const LedgerBlock& block) {
    name = block.tensor && block.argument != nullptr ? block.argument : name;
  });
  return name;
}

LeakTracer::LeakTracer(const GuardApi& guard) : guard_(guard), before_(take_census()) { guard_.trace_ledger(true); }

LeakTracer::Census LeakTracer::take_census() const {
  Census census;
  for_each_block(guard_, [&](const LedgerBlock& block) { ++census[{block.caller, block.size_bytes}]; });
  return census;
}

std::vector<LeakSite> LeakTracer::sites() const {
  // A full cache replaces its entries, so its new blocks survive too. Only a kind of block that grew in number counts.
  Census surplus = take_census();
  for (auto& [kind, count] : surplus) {
    if (const auto old = before_.find(kind); old != before_.end()) count -= std::min(count, old->second);
  }
  std::map<std::pair<const void*, const void*>, LeakSite> by_origin;
  for_each_block(guard_, [&](const LedgerBlock& block) {
    std::uint64_t& left = surplus[{block.caller, block.size_bytes}];
    if (block.stack == nullptr || left == 0) return;
    --left;
    LeakSite& site = by_origin[{block.argument, block.argument == nullptr ? block.stack : nullptr}];
    if (site.blocks++ == 0 || (block.tensor && !site.tensor)) {
      site.stack.assign(block.stack->frames.begin(), block.stack->frames.begin() + block.stack->depth);
      site.argument = block.argument == nullptr ? "" : block.argument;
      site.tensor = block.tensor;
    }
    site.bytes += block.size_bytes;
  });
  std::vector<LeakSite> found;
  found.reserve(by_origin.size());
  for (auto& entry : by_origin) found.push_back(std::move(entry.second));
  std::sort(found.begin(), found.end(), [](const LeakSite& a, const LeakSite& b) {
    return std::pair(!a.argument.empty(), a.bytes) > std::pair(!b.argument.empty(), b.bytes);
  });
  found.resize(std::min(found.size(), kMaxSites));
  return found;
}

}  // namespace memprobe
