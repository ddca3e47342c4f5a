#include "supervisor/verdict/growth/bounded_caches.h"

#include <algorithm>
#include <array>
#include <optional>

#include "common/base/numbers.h"

namespace memprobe {
namespace {

struct CacheCode {
  const char* name;
  const char* setting;
  std::int64_t usual_capacity;
  const char* filler;              ///< all that is allocated below this function goes into the cache
  const char* entry_maker;         ///< this one allocates one block for each entry
  std::int64_t least_entry_bytes;  ///< its smaller blocks are only parts of one
  bool one_for_each_caller;
};

constexpr std::array kCacheCodes{
    CacheCode{"oneDNN's cache of kernels for each shape", "ONEDNN_PRIMITIVE_CACHE_CAPACITY", 1024,
              "*::create_primitive_common* Xbyak::*", "dnnl::*::clone", 1024, false},
    CacheCode{"PyTorch's cache of oneDNN's plans for each shape", "LRU_CACHE_CAPACITY", 1024,
              "ideep::*::fetch_or_create* ideep::*::to_bytes* ideep::*lru_cache*", "dnnl::*primitive_desc_t::create*",
              1024, true},
    CacheCode{"torch.distributed's record of the latest collectives", "TORCH_FR_BUFFER_SIZE", 2000,
              "c10d::FlightRecorder*::record*", "torch::CapturedTraceback::gather", 1, false}};

Stack::const_iterator filler_in(const CacheCode& code, const Stack& stack) {
  return std::ranges::find_if(stack, [&](const Frame& frame) { return matches_any(code.filler, frame.function); });
}

std::int64_t capacity_of(const CacheCode& code, const Words& environment) {
  const std::string start = std::string(code.setting) + "=";
  const auto entry = std::ranges::find_if(environment, [&](const std::string& one) { return one.starts_with(start); });
  const auto given = entry == environment.end() ? std::nullopt : read_integer(entry->substr(start.size()));
  return given ? static_cast<std::int64_t>(*given) : code.usual_capacity;
}

bool makes_entries(const CacheCode& code, const Stack& stack) {
  const auto maker = std::ranges::find_if(stack, [](const Frame& frame) {
    return !matches_any("*::malloc *::make_unique* *operator?new*", frame.function);
  });
  return maker != stack.end() && matches_any(code.entry_maker, maker->function);
}

/// The last span or two may hold the freeing of everything.
std::size_t last_span_of_work(std::size_t spans) { return spans - std::min<std::size_t>(spans, 3); }

struct CacheSites {
  std::vector<SiteHistory*> sites;
  Levels entries;  ///< of the fullest, where there are several
};

CacheSites sites_of(const CacheCode& code, MemoryHistory& history, const std::map<std::uint32_t, Stack>& stacks) {
  CacheSites cache{{}, Levels(history.spans.size())};
  std::map<std::string, Levels> entries_by_caller;
  for (const auto& [id, stack] : stacks) {
    const auto filler = filler_in(code, stack);
    if (filler == stack.end()) continue;
    SiteHistory& site = *cache.sites.emplace_back(&history.sites.at(id));
    if (!makes_entries(code, stack) || site.block_bytes < code.least_entry_bytes) continue;
    const std::string caller = code.one_for_each_caller && filler + 1 != stack.end() ? filler[1].function : "";
    Levels& entries = entries_by_caller.try_emplace(caller, history.spans.size()).first->second;
    for (std::size_t i = 0; i < entries.size(); ++i)
      cache.entries[i] = std::max(cache.entries[i], entries[i] += site.least_bytes[i] / site.block_bytes);
  }
  return cache;
}

/// The span by which it was surely full. The count is rough, so it gets half as long again as it took to come near.
std::optional<std::size_t> span_when_full(const Levels& entries, std::int64_t capacity) {
  const auto near = std::ranges::find_if(entries, [&](std::int64_t count) { return 20 * count >= 17 * capacity; });
  if (near == entries.end()) return std::nullopt;
  const auto begun = std::find_if(entries.begin(), near, [&](std::int64_t count) { return 10 * count >= capacity; });
  return static_cast<std::size_t>(near - entries.begin() + (near - begun) / 2 + 2);
}

/// Returns what the sites of that kind held in the span `full`. After that they go up and down with the sizes of the
/// entries, which is left in only if they end over a quarter higher.
std::int64_t take_out(std::vector<SiteHistory*> sites, BlockKind kind, std::size_t full,
                      std::vector<MemorySpan>& spans) {
  std::erase_if(sites, [&](const SiteHistory* site) { return site->kind != kind; });
  std::int64_t full_bytes = 0;
  std::int64_t late_bytes = 0;
  for (const SiteHistory* site : sites) {
    full_bytes += site->least_bytes[full];
    late_bytes += site->least_bytes[last_span_of_work(spans.size())];
  }
  const std::size_t last = 4 * late_bytes > 5 * full_bytes ? full : spans.size();
  for (SiteHistory* site : sites) {
    const Levels levels = site->least_bytes;
    for (std::size_t i = 0; i < spans.size(); ++i) {
      site->least_bytes[i] -= levels[std::min(i, last)];
      spans[i].least_live_bytes -= levels[std::min(i, last)];
    }
  }
  return full_bytes;
}

}  // namespace

bool is_cache_setting(const std::string& variable) {
  return std::ranges::any_of(kCacheCodes, [&](const CacheCode& code) { return variable.starts_with(code.setting); });
}

bool fills_bounded_cache(const Stack& stack) {
  return std::ranges::any_of(kCacheCodes, [&](const CacheCode& code) { return filler_in(code, stack) != stack.end(); });
}

std::vector<BoundedCache> take_out_bounded_caches(MemoryHistory& history, const std::map<std::uint32_t, Stack>& stacks,
                                                  const Words& environment) {
  std::vector<BoundedCache> caches;
  std::vector<MemorySpan>& spans = history.spans;
  for (const CacheCode& code : kCacheCodes) {
    const auto [sites, entries] = sites_of(code, history, stacks);
    BoundedCache cache{code.name, code.setting, capacity_of(code, environment)};
    const std::optional<std::size_t> full = span_when_full(entries, cache.capacity);
    const std::size_t last = std::min(full.value_or(spans.size()), last_span_of_work(spans.size()));
    if (sites.empty() || (!full && entries[last] <= entries[last / 2])) continue;
    const std::int64_t mapped_bytes = take_out(sites, BlockKind::mapping, last, spans);
    cache.live_bytes = mapped_bytes + take_out(sites, BlockKind::block, last, spans);
    cache.entries = std::min(entries[last], cache.capacity);
    cache.touched_bytes = cache.live_bytes - std::min(mapped_bytes, spans[last].untouched_bytes);
    if (cache.entries > 0) caches.push_back(std::move(cache));
  }
  return caches;
}

}  // namespace memprobe
