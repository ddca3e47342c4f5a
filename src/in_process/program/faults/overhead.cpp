#include "in_process/program/faults/overhead.h"

#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// Time that was allowed and not used is kept up to this much, with which all blocks get guard pages.
constexpr std::int64_t kMostCreditNanoseconds = 64'000'000;
/// Each such amount of credit doubles the chances of a busy site.
constexpr std::int64_t kCreditPerDoubling = 2'000'000;
/// The program pays again afterwards, in page faults and misses of its caches.
constexpr std::int64_t kChargePerCost = 3;
constexpr unsigned kBlocksBetweenLooks = 64;
constexpr std::int64_t kNanosecondsBetweenNews = 10'000'000;

/// A kind that takes another's cell only makes that one look new again.
struct alignas(std::uint64_t) KindCount {
  std::uint32_t tag;
  std::uint32_t blocks;
};

/// Threads may race for these, and lose a little.
constinit struct {
  std::array<std::atomic<KindCount>, std::size_t{1} << 19U> kind_counts;
  std::atomic<std::int64_t> guard_nanoseconds;
  std::atomic<std::int64_t> tensor_nanoseconds;
  std::atomic<std::int64_t> guarding_until;
  std::atomic<std::int64_t> credit_nanoseconds;
  std::atomic<std::int64_t> credited_until;
} costs{};
constinit thread_local std::uint64_t own_draws = 0;

void earn_credit(std::int64_t now) {
  const auto passed = static_cast<double>(std::max<std::int64_t>(now - costs.credited_until.exchange(now), 0));
  const auto earned = static_cast<std::int64_t>(passed * settings->options.overhead_percent / 100);
  costs.credit_nanoseconds += std::min(earned, kMostCreditNanoseconds - costs.credit_nanoseconds);
}

/// Says whether the value was raised.
bool raise_to(ProgramState::Count& most, std::int64_t nanoseconds) {
  const bool is_higher = static_cast<std::uint64_t>(nanoseconds) > most + kNanosecondsBetweenNews;
  if (is_higher) most = static_cast<std::uint64_t>(nanoseconds);
  return is_higher;
}

/// The loader has no path for the program itself.
const char* name_of(const LibraryInfo* library) {
  if (library == nullptr) return "LibTorch";
  if (library->presence != Presence::loaded || library->path == nullptr) return "";
  return *library->path != 0 ? library->path : program_invocation_name;
}

}  // namespace

GuardTimer::GuardTimer(LibraryInfo* library) : library_(library), began_(now_nanoseconds()) {}

/// Threads take turns at the heap, so time in which several are there counts once.
GuardTimer::~GuardTimer() {
  const std::int64_t now = now_nanoseconds();
  const std::int64_t cost = std::max<std::int64_t>(now - std::max(began_, costs.guarding_until.exchange(now)), 0);
  costs.credit_nanoseconds -= kChargePerCost * cost;
  raise_to(program->guard_nanoseconds, costs.guard_nanoseconds += cost);
  std::atomic<std::int64_t>& own = library_ != nullptr ? library_->guard_nanoseconds : costs.tensor_nanoseconds;
  if (raise_to(program->slowest_nanoseconds, own += cost)) set_text(program->slowest_library, name_of(library_));
}

bool can_afford_guard_pages(std::uint64_t kind) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  if (own_draws++ % kBlocksBetweenLooks == 0) earn_credit(now_nanoseconds());
  std::atomic<KindCount>& cell = costs.kind_counts[kind % costs.kind_counts.size()];
  const auto tag = static_cast<std::uint32_t>(kind >> 32U);
  const KindCount known = cell.load(kRelaxed);
  const std::uint32_t earlier = known.tag == tag ? known.blocks : 0;
  cell.store({tag, std::min(earlier, UINT32_MAX - 1) + 1}, kRelaxed);
  const std::int64_t credit = costs.credit_nanoseconds.load(kRelaxed);
  if (earlier == 0 || credit <= 0) return earlier == 0;
  const std::uint64_t draw = mix(mix(mix(settings->options.seed, kind), own_draws), 1) % earlier;
  return draw >> static_cast<unsigned>(std::min(credit, kMostCreditNanoseconds) / kCreditPerDoubling) == 0;
}

void forget_guard_time_after_fork() { costs.guard_nanoseconds = 0; }

}  // namespace memprobe::guard
