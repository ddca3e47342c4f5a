#include "supervisor/verdict/growth/bounded_caches.h"

#include <gtest/gtest.h>

#include <functional>

#include "supervisor/verdict/growth/memory_trend.h"

namespace memprobe {
namespace {

constexpr std::int64_t kEntryBytes = 8000;
constexpr std::int64_t kKernelBytes = 256 << 10;

using CountAtSpan = std::function<std::int64_t(std::int64_t span)>;

struct WithoutCaches {
  std::vector<BoundedCache> caches;
  bool leaks;
};

/// The stacks are those of torch 2.13.
WithoutCaches without_caches(const CountAtSpan& entries, const CountAtSpan& kernels, const Words& environment = {}) {
  const Frame filler{"dnnl::impl::primitive_t::create_primitive_common<...>::{lambda}"};
  const std::map<std::uint32_t, Stack> stacks{
      {1, {{"dnnl::impl::malloc"}, {"dnnl::impl::cpu::x64::jit_uni_eltwise_fwd_t<...>::pd_t::clone"}, filler}},
      {2, {{"Xbyak::MmapAllocator::alloc"}, {"dnnl::impl::cpu::x64::jit_generator_t::jit_generator_t"}, filler}}};
  MemoryHistory history;
  history.sites[1].block_bytes = kEntryBytes;
  history.sites[2].kind = BlockKind::mapping;
  for (std::int64_t span = 0; span < 100; ++span) {
    history.sites[1].latest_bytes = entries(span) * kEntryBytes;
    history.sites[2].latest_bytes = kernels(span) * kKernelBytes;
    history.add({.seconds = static_cast<double>(span),
                 .least_live_bytes = entries(span) * kEntryBytes + kernels(span) * kKernelBytes,
                 .allocated_bytes = 1 << 30,
                 .untouched_bytes = kernels(span) * (kKernelBytes - kEntryBytes)});
  }
  std::vector<BoundedCache> caches = take_out_bounded_caches(history, stacks, environment);
  return {std::move(caches), trend_of(history, 2 << 20).live.has_value()};
}

CountAtSpan filling(std::int64_t each_span, std::int64_t most = INT64_MAX) {
  return [=](std::int64_t span) { return std::min(span * each_span, most); };
}

TEST(BoundedCaches, OneThatIsStillFillingIsNoLeakAndHasItsTouchedSize) {
  const auto [caches, leaks] = without_caches(filling(5), filling(5));
  ASSERT_EQ(caches.size(), 1);
  EXPECT_FALSE(leaks);
  EXPECT_EQ(caches[0].touched_bytes / caches[0].entries, 2 * kEntryBytes);
}

TEST(BoundedCaches, KernelsThatOutliveTheirEntriesAreALeak) {
  EXPECT_FALSE(without_caches(filling(40, 1024), filling(40, 1024)).leaks);
  EXPECT_TRUE(without_caches(filling(40, 1024), filling(40)).leaks);
  EXPECT_TRUE(without_caches(filling(0), filling(5)).leaks);
}

TEST(BoundedCaches, MoreEntriesThanItsSettingAllowsAreALeak) {
  EXPECT_TRUE(without_caches(filling(40), filling(40)).leaks);
  EXPECT_FALSE(without_caches(filling(40), filling(40), {"ONEDNN_PRIMITIVE_CACHE_CAPACITY=8192"}).leaks);
  EXPECT_TRUE(without_caches(filling(5), filling(5), {"ONEDNN_PRIMITIVE_CACHE_CAPACITY=0"}).leaks);
}

}  // namespace
}  // namespace memprobe
