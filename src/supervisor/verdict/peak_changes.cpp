#include "supervisor/verdict/peak_changes.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>

#include "common/base/python_files.h"
#include "memprobe/memory_span.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

/// How much of two sites must be the same. Each is tried on what the one before left unmatched.
enum class Likeness { both_lines, users_line, functions };

std::string function_of(const Frame& frame) {
  return std::filesystem::path(frame.file).filename().string() + " " + frame.function + "\n";
}

/// A baseline may be from before a package counted as the user's, so the keys go by the folders alone.
std::string key_of(const PeakSite& site, Likeness likeness) {
  const Stack& stack = site.python_stack;
  std::string key = std::to_string(static_cast<int>(site.role));
  if (stack.empty()) return key + join(kernel_of(site.stack), " ");
  const auto own =
      std::ranges::find_if(stack, [](const Frame& one) { return !one.is_compiled && is_users_python_file(one.file); });
  if (own != stack.end()) key += function_of(*own) + (likeness == Likeness::functions ? "" : own->source + "\n");
  return key + function_of(stack[0]) + (likeness == Likeness::both_lines ? stack[0].source : "");
}

/// Small blocks are sampled, and the size of a site of them differs by about the root of its samples.
std::int64_t without_noise(std::int64_t change, const PeakSite& site, std::int64_t bytes) {
  constexpr double kLeastChangeBytes = 1 << 20;
  const bool is_sampled = site.blocks == 0 || site.bytes / site.blocks < static_cast<std::int64_t>(kSampleBytes) ||
                          site.role == Role::other;
  const double noise = is_sampled ? kLeastChangeBytes + 6 * std::sqrt(static_cast<double>(bytes) * kSampleBytes) : 0;
  return static_cast<double>(std::abs(change)) < std::max(noise, kLeastChangeBytes) ? 0 : change;
}

struct Sides {
  std::vector<const PeakSite*> before;
  std::vector<PeakSite*> now;  ///< the largest first
};

/// Many layers and callers share a library's line. This is the site that has gone furthest in that direction.
PeakSite& most_changed(const Sides& sides, int direction) {
  const auto place_of = [](const PeakSite& site) {
    const auto own = std::ranges::find_if(site.python_stack, is_users_python_frame);
    return site.module + site.operator_name + (own != site.python_stack.end() ? own->source : "");
  };
  std::map<std::string, std::int64_t> changes;
  for (const PeakSite* site : sides.before) changes[place_of(*site)] -= site->bytes;
  for (const PeakSite* site : sides.now) changes[place_of(*site)] += site->bytes;
  return **std::ranges::max_element(sides.now, {}, [&](const PeakSite* site) {
    return std::pair(direction * changes[place_of(*site)], site->bytes);
  });
}

}  // namespace

void add_changes(const Peak& baseline, Peak& peak) {
  peak.baseline_bytes = baseline.live_bytes;
  Sides unmatched;
  for (const PeakSite& site : baseline.sites) unmatched.before.push_back(&site);
  for (PeakSite& site : peak.sites) unmatched.now.push_back(&site);
  for (const Likeness likeness : {Likeness::both_lines, Likeness::users_line, Likeness::functions}) {
    std::map<std::string, Sides> by_key;
    for (const PeakSite* site : std::exchange(unmatched.before, {}))
      by_key[key_of(*site, likeness)].before.push_back(site);
    for (PeakSite* site : std::exchange(unmatched.now, {})) by_key[key_of(*site, likeness)].now.push_back(site);
    for (const auto& [key, sides] : by_key) {
      if (sides.before.empty() || sides.now.empty()) {
        unmatched.before.insert(unmatched.before.end(), sides.before.begin(), sides.before.end());
        unmatched.now.insert(unmatched.now.end(), sides.now.begin(), sides.now.end());
        continue;
      }
      std::int64_t before = 0;
      std::int64_t now = 0;
      for (const PeakSite* site : sides.before) before += site->bytes;
      for (PeakSite* site : sides.now) now += (site->change_bytes = 0, site->bytes);
      PeakSite& changed = most_changed(sides, now >= before ? 1 : -1);
      changed.change_bytes = without_noise(now - before, changed, std::max(now, before));
    }
  }
  for (PeakSite* site : unmatched.now) site->change_bytes = without_noise(site->bytes, *site, site->bytes);
  for (const PeakSite* site : unmatched.before) {
    if (const std::int64_t change = without_noise(-site->bytes, *site, site->bytes)) {
      PeakSite& gone = peak.sites.emplace_back(*site);
      gone.bytes = gone.blocks = 0;
      gone.change_bytes = change;
    }
  }
  std::ranges::stable_sort(peak.sites, std::greater(),
                           [](const PeakSite& site) { return std::abs(site.change_bytes.value_or(0)); });
}

}  // namespace memprobe
