#include "in_process/worker/leak/device_usage.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <thread>

#include "common/base/errors.h"

namespace memprobe {
namespace {

/// The driver takes memory from the device in pieces of 2 MiB, so a burst must leak more than that to show.
constexpr double kBurstBytes = 5 << 20;
constexpr double kMaxBurstCalls = 20'000;
constexpr unsigned kTurns = 12;

}  // namespace

DeviceUsage::DeviceUsage(const Context& context) : context_(context) {
  using enum adapter::ByteSource;
  if (shows_a_tensor(profiler) ||
      (context.back_end != nullptr && (shows_a_tensor(statistics) || shows_a_tensor(storages))))
    return;
  throw CannotCheck(
      Obstacle::detector_failed,
      context.back_end != nullptr
          ? "the detector is not working: the bytes of the back end's tensors cannot be counted"
          : "the detector is not working: LibTorch's CUDA allocator does not report its bytes; use its native backend");
}

bool DeviceUsage::shows_a_tensor(adapter::ByteSource source) try {
  constexpr std::int64_t kProofBytes = 4096;
  source_ = source;
  const std::int64_t without = read_now().allocated;
  auto tensor = context_.torch->allocate(kProofBytes, context_.device());
  const std::int64_t with = read_now().allocated;
  tensor.first.reset();
  before_ = read_now();
  // Statistics that only rise are those of an allocator that frees nothing, which is a leak to be found.
  return with - without >= kProofBytes && (before_.allocated == without || source == adapter::ByteSource::statistics);
} catch (const CannotCheck&) {
  if (source != adapter::ByteSource::statistics) throw;
  return false;  // it has no registered allocator, or one that keeps none
}

DeviceUsage::Reading DeviceUsage::read_now() const {
  const auto [allocated, reserved] = context_.torch->device_bytes(context_.device(), source_);
  return {allocated, reserved - allocated, context_.gpu != nullptr ? context_.gpu->used_bytes() - reserved : 0};
}

void DeviceUsage::add(bool read) {
  if (read) {
    const Reading reading = read_now();
    now_ = {reading.allocated - before_.allocated, reading.cached - before_.cached, reading.driver - before_.driver};
  }
  allocated_.add(now_.allocated);
  cached_.add(now_.cached);
  driver_.add(now_.driver);
}

bool DeviceUsage::is_level(double tolerance_per_call) const {
  return growth_of(allocated_.series(), tolerance_per_call).trend == Trend::level &&
         growth_of(driver_.series(), tolerance_per_call).trend == Trend::level;
}

/// Bursts and equally long pauses take turns in Thue-Morse order, which another process's rhythm does not follow.
bool DeviceUsage::grows_only_with_calls(double bytes_per_call, const std::function<void()>& call) const {
  using Clock = std::chrono::steady_clock;
  const auto calls = static_cast<int>(std::clamp(kBurstBytes / bytes_per_call, 1.0, kMaxBurstCalls));
  Clock::duration burst{};
  for (unsigned turn = 0; turn < kTurns; ++turn) {
    const bool busy = std::popcount(turn) % 2 == 0;
    const std::int64_t before = read_now().driver;
    const auto started = Clock::now();
    for (int i = 0; busy && i < calls; ++i) call();
    if (busy) burst = Clock::now() - started;
    while (Clock::now() - started < burst) {
      std::this_thread::sleep_for(std::min<Clock::duration>(burst, std::chrono::milliseconds(10)));
      context_.send(Heartbeat{});
    }
    if ((read_now().driver > before) != busy) return false;
  }
  return true;
}

DeviceLeakEvidence DeviceUsage::evidence(double tolerance_per_call, const std::function<void()>& call) {
  const Growth driver = growth_of(driver_.series(), tolerance_per_call);
  return {allocated_.series(),     cached_.series(),
          driver_.series(),        driver.trend == Trend::growing && grows_only_with_calls(driver.per_call, call),
          context_.gpu != nullptr, source_ == adapter::ByteSource::storages};
}

}  // namespace memprobe
