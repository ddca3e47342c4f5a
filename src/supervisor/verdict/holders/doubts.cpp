#include "supervisor/verdict/holders/doubts.h"

#include <algorithm>
#include <cctype>

#include "common/base/python_files.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

/// More blocks or entries than these, though all are young, are a queue that backs up.
constexpr std::int64_t kMostReplacedBlocks = 64;
constexpr std::uint32_t kMostReplacedEntries = 16;
/// MKL keeps a buffer for each larger shape that it meets. Those of threads that have ended can add up to far more.
constexpr std::int64_t kMostBytesOfBuffers = 16 << 20;
/// Small sites get no holder, and go with the rest.
constexpr double kMostShareOfSmallSites = 0.1;

enum class Doubt : std::uint8_t { none, one_call, replaced, afresh };

/// A library that the user's code has called made it, and keeps it in a variable of that call.
bool is_of_one_call(const SiteShare& site, const Holder& holder) {
  const auto maker =
      std::ranges::find_if(site.python_stack, [](const Frame& one) { return package_of(one.file) != "torch"; });
  return holder.is_of_library_call && maker != site.python_stack.end() && !is_users_python_frame(*maker) &&
         std::ranges::any_of(site.python_stack, is_users_python_frame);
}

bool is_replaced_each_step(const SiteShare& site, const Holder& holder) {
  std::int64_t blocks = 0;
  for (const Holding& holding : site.holdings) blocks += holding.blocks;
  const bool is_array = site.kind == BlockKind::tensor || site.kind == BlockKind::device_tensor ||
                        std::ranges::any_of(site.stack, is_numpy_frame);
  return is_array && blocks <= kMostReplacedBlocks && holder.entries < kMostReplacedEntries &&
         std::ranges::all_of(site.holdings, &Holding::is_young);
}

Words names_in(std::string text) {
  for (char& one : text) one = std::isalnum(static_cast<unsigned char>(one)) != 0 || one == '_' ? one : ' ';
  Words names = split(text, ' ');
  std::erase_if(names, [](const std::string& one) { return one.empty() || std::isdigit(one[0]) != 0; });
  return names;
}

/// As in `self.keys = cat([self.keys, key])`. The start of a statement of several lines is all that is known of it.
bool reads_its_holder(const SiteShare& site, const Holder& holder) {
  const Words path = names_in(holder.path);
  return !path.empty() && std::ranges::any_of(site.python_stack, [&](const Frame& frame) {
    const std::size_t assignment = frame.source.find(" = ");
    const std::string value = assignment == std::string::npos ? frame.source : frame.source.substr(assignment);
    return is_users_python_frame(frame) && assignment != std::string::npos &&
           std::ranges::count(names_in(value), path.back()) != 0;
  });
}

Doubt doubt_about(const SiteShare& site, const ProcessMemory& process, const IsCarried& is_carried) {
  if (site.bytes <= kMostBytesOfBuffers && std::ranges::any_of(site.stack, is_mkl_frame)) return Doubt::afresh;
  const std::optional<Holder> holder = holder_of(site.holdings);
  if (!holder || holder->kind == HoldingKind::native || holder->kind == HoldingKind::cycle) return Doubt::none;
  if (!process.trains && is_of_one_call(site, *holder)) return Doubt::one_call;
  if (!is_replaced_each_step(site, *holder)) return Doubt::none;
  const Holding& largest = *std::ranges::max_element(site.holdings, {}, &Holding::bytes);
  const std::optional<bool> carried = is_carried(largest.variable);
  if (carried == false && !largest.has_other_variables) return Doubt::afresh;
  return carried == true || reads_its_holder(site, *holder) ? Doubt::none : Doubt::replaced;
}

}  // namespace

void weigh_doubts(ProcessMemory& process, std::int64_t tolerance_bytes, const IsCarried& is_carried) {
  MemoryTrend& trend = process.trend;
  if (!trend.live || trend.live->bytes <= tolerance_bytes || process.growing.empty()) return;
  std::map<Doubt, std::vector<SiteShare>> sites;
  std::map<Doubt, double> shares;
  const auto all_bytes = static_cast<double>(total_of(trend.growing));
  for (const SiteShare& site : process.growing) {
    const Doubt doubt = doubt_about(site, process, is_carried);
    sites[doubt].push_back(site);
    shares[doubt] += static_cast<double>(site.bytes) / all_bytes;
  }
  if (sites[Doubt::none].size() == process.growing.size()) return;
  const Rise whole = *trend.live;
  trend.live->bytes = scaled(whole.bytes, shares[Doubt::none]);
  process.growing = std::move(sites[Doubt::none]);
  if (trend.live->bytes > tolerance_bytes && shares[Doubt::none] > kMostShareOfSmallSites) return;
  const bool may_hide_leak = trend.live->bytes > tolerance_bytes;
  trend.live.reset();
  process.growing.clear();
  const Doubt open = shares[Doubt::one_call] >= shares[Doubt::replaced] ? Doubt::one_call : Doubt::replaced;
  if (!may_hide_leak && scaled(whole.bytes, shares[open]) <= tolerance_bytes) {
    process.made_afresh = std::move(sites[Doubt::afresh]);
    return;
  }
  trend.unclear = whole.basis;
  trend.unclear->rule =
      shares[Doubt::one_call] > shares[Doubt::replaced] ? GrowthRule::one_call : GrowthRule::replaced_blocks;
  process.climbing = std::move(sites[shares[open] > 0 ? open : Doubt::afresh]);
}

}  // namespace memprobe
