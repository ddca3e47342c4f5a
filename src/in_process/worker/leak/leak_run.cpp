#include "in_process/worker/leak/leak_run.h"

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <ctime>

#include "common/base/errors.h"
#include "common/base/growth.h"
#include "in_process/worker/heaps/proofs.h"
#include "in_process/worker/leak/device_usage.h"
#include "in_process/worker/leak/leak_sites.h"
#include "in_process/worker/leak/process_usage.h"
#include "in_process/worker/operator/execution.h"

namespace memprobe {
namespace {

/// Fewer calls than this show no trend.
constexpr std::uint64_t kLeastCalls = 8;
/// Growth that lasts this long is taken for a leak: oneDNN's caches hold 1,024 entries, and level off soon after.
constexpr std::uint64_t kPatientCalls = 4'096;
constexpr double kPatientSeconds = 10;
/// An operator that sleeps uses no CPU either, so the allowance for a busy machine has an end.
constexpr double kMostSlowdown = 10;
/// Cheap calls get longer to level off.
constexpr std::uint64_t kMostCalls = 65'536;
constexpr double kCheapSeconds = 0.3;
constexpr double kTraceSeconds = 2;
constexpr std::int64_t kMostGrowthBytes = std::int64_t{2} << 30U;
constexpr std::int64_t kMostHandles = 512;

class LeakRun {
 public:
  LeakRun(const Context& context, const LeakRequest& request)
      : context_(context), guard_(*context.heap.guard), request_(request) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    most_handles_ = static_cast<std::int64_t>(std::min<rlim_t>(kMostHandles, limit.rlim_cur / 2));
  }

  LeakEvidence run() {
    guard_.begin_ledger(request_.program.max_memory_bytes);
    prove_ledger(context_);
    if (context_.accelerator != nullptr) device_.emplace(context_);
    if (context_.back_end != nullptr) context_.back_end->take_fallbacks();
    heap_before_ = guard_.live_bytes();
    before_ = usage_ = read_usage();
    const auto within_budget = [&] { return request_.budget_seconds == 0 || seconds() < request_.budget_seconds; };
    while (evidence_.calls < kLeastCalls ||
           (evidence_.calls < request_.iterations && within_budget() && !must_stop())) {
      measure_call();
      if (evidence_.device_error) return evidence_;
    }
    const double asked_seconds = working_seconds();
    while (!all_level() && !must_stop() && is_worth_another_call(working_seconds() - asked_seconds)) {
      const std::uint64_t target = evidence_.calls + evidence_.calls / 4;
      while (evidence_.calls < target && !must_stop()) measure_call();
    }
    if (evidence_.device_error) return evidence_;
    evidence_.rss_growth_bytes = meter_.read().resident_bytes - before_.resident_bytes;
    evidence_.retained_input = retained_input(guard_);
    evidence_.newest_descriptor = meter_.newest_descriptor();
    if (heap_growth().trend == Trend::growing) evidence_.sites = trace();
    if (device_) evidence_.device = device_->evidence(tolerance_per_call(), [this] { call(); });
    if (context_.back_end != nullptr) evidence_.cpu_fallbacks = context_.back_end->take_fallbacks();
    evidence_.heap_bytes = heap_.series();
    evidence_.mapped_bytes = mapped_.series();
    evidence_.descriptors = descriptors_.series();
    evidence_.threads = threads_.series();
    evidence_.refused_bytes = guard_.heap.refused_bytes();
    return evidence_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] double seconds() const { return std::chrono::duration<double>(Clock::now() - started_).count(); }

  /// A cache that is cut off while it fills looks like a leak, so a run that gets little of the CPU is given longer.
  [[nodiscard]] double working_seconds() const {
    const double cpu_seconds = static_cast<double>(std::clock() - cpu_started_) / CLOCKS_PER_SEC;
    const double passed = seconds();
    return std::clamp(cpu_seconds, passed / kMostSlowdown, passed);
  }

  [[nodiscard]] Usage read_usage() const {
    Usage usage = meter_.read();
    usage.mapped_bytes -= static_cast<std::int64_t>(guard_.ledger_overhead_bytes());
    return usage;
  }

  /// Says whether the program threw.
  bool call() {
    Execution execution(context_, request_.program, request_.program.seed + calls_made_++);
    std::optional<Thrown> thrown;
    for (std::size_t step = 0; step < request_.program.calls.size() && !thrown && !execution.device_error(); ++step) {
      execution.prepare();
      thrown = execution.invoke();
    }
    if (execution.device_error()) evidence_.device_error = execution.device_error();
    if (thrown && (!evidence_.thrown || thrown->out_of_memory)) evidence_.thrown = thrown;
    if (const double now = seconds(); now - last_heartbeat_ > 0.01) {
      last_heartbeat_ = now;
      context_.send(Heartbeat{});
    }
    return thrown.has_value();
  }

  void measure_call() {
    evidence_.throwing_calls += call() ? 1 : 0;
    ++evidence_.calls;
    if (evidence_.device_error) return;
    if (device_) device_->add(heap_.span_ends_next());
    if (heap_.span_ends_next()) usage_ = read_usage();
    heap_.add(guard_.live_bytes() - heap_before_);
    mapped_.add(usage_.mapped_bytes - before_.mapped_bytes);
    descriptors_.add(usage_.descriptors - before_.descriptors);
    threads_.add(usage_.threads - before_.threads);
    if (evidence_.calls == 2) warm_ = usage_;
  }

  [[nodiscard]] Growth heap_growth() const { return growth_of(heap_.series(), tolerance_per_call()); }
  [[nodiscard]] double tolerance_per_call() const {
    return static_cast<double>(request_.tolerance_bytes) / static_cast<double>(request_.iterations);
  }

  [[nodiscard]] bool all_level() const {
    const auto level = [](const SeriesRecorder& recorder, double tolerance) {
      return growth_of(recorder.series(), tolerance).trend == Trend::level;
    };
    return level(heap_, tolerance_per_call()) && level(mapped_, tolerance_per_call()) && level(descriptors_, 0) &&
           level(threads_, 0) && (!device_ || device_->is_level(tolerance_per_call()));
  }

  [[nodiscard]] bool is_worth_another_call(double extra_seconds) const {
    const bool steady = heap_growth().trend != Trend::unclear;
    if (evidence_.calls < kPatientCalls || (!steady && evidence_.calls < kMostCalls))
      return extra_seconds < kPatientSeconds;
    return evidence_.calls < kMostCalls && extra_seconds < kCheapSeconds;
  }

  /// A leak that ran into a limit would level off there and pass, so the run ends well before.
  [[nodiscard]] bool must_stop() const {
    if (evidence_.device_error) return true;
    const auto most_bytes =
        std::min(kMostGrowthBytes, static_cast<std::int64_t>(request_.program.max_memory_bytes / 2));
    const auto& spans = heap_.series().spans;
    const std::int64_t heap_growth_bytes = spans.back().high - spans[1].high;
    return (request_.limit_seconds != 0 && working_seconds() > request_.limit_seconds) ||
           (evidence_.thrown && evidence_.thrown->out_of_memory) || heap_growth_bytes > most_bytes ||
           (device_ && device_->has_grown_by(kMostGrowthBytes)) ||
           (usage_.mapped_bytes - warm_.mapped_bytes > most_bytes &&
            growth_of(mapped_.series()).trend == Trend::growing) ||
           usage_.descriptors - warm_.descriptors > most_handles_ || usage_.threads - warm_.threads > kMostHandles;
  }

  /// Goes on for a few calls, and for a rare leak until it has struck again.
  std::vector<LeakSite> trace() {
    const LeakTracer tracer(guard_);
    const std::int64_t live_before = guard_.live_bytes();
    const double deadline = seconds() + kTraceSeconds;
    const std::uint64_t least = std::clamp<std::uint64_t>(evidence_.calls / 16, 1, 64);
    try {
      for (std::uint64_t i = 0; i <= evidence_.calls && (i == 0 || seconds() < deadline); ++i) {
        if (i >= least && guard_.live_bytes() > live_before) break;
        call();
      }
    } catch (const CannotCheck&) {
      // The leak has used up the memory for inputs. What was traced so far stands.
    }
    guard_.trace_ledger(false);
    return tracer.sites();
  }

  const Context& context_;
  const GuardApi& guard_;
  const LeakRequest& request_;
  const UsageMeter meter_;
  const Clock::time_point started_ = Clock::now();
  const std::clock_t cpu_started_ = std::clock();
  std::int64_t most_handles_ = 0;
  LeakEvidence evidence_;
  std::optional<DeviceUsage> device_;
  SeriesRecorder heap_;
  SeriesRecorder mapped_;
  SeriesRecorder descriptors_;
  SeriesRecorder threads_;
  std::int64_t heap_before_ = 0;
  Usage before_;
  Usage warm_;
  Usage usage_;
  std::uint64_t calls_made_ = 0;
  double last_heartbeat_ = 0;
};

}  // namespace

LeakEvidence run_leak(const Context& context, const LeakRequest& request) {
  if (context.heap.guard == nullptr) throw CannotCheck("leaks cannot be counted without the guard heap");
  return LeakRun(context, request).run();
}

}  // namespace memprobe
