#include "supervisor/program/counts/holder_search.h"

#include <fmt/format.h>

namespace memprobe {
namespace {

/// Less than this share of what is looked at can give no saving and no finding of its own.
constexpr double kLeastUnexplainedShare = 0.05;
/// The sites of a leak may explain as little of it as this.
constexpr double kLeastShareOfSites = 0.25;
constexpr double kLeastShareOfIdleVariable = 0.02;
constexpr std::int64_t kLeastUnexplainedBytesOfTest = 64 << 10;

LookRequest request_for_sites(SiteBytes sites) {
  return {.is_wanted = [sites = std::move(sites)](const LiveBlock& block) { return sites.contains(block.site); }};
}

LookRequest request_for_peak(SiteBytes sites, std::int64_t live_bytes) {
  LookRequest request = request_for_sites(std::move(sites));
  request.least_unexplained_bytes = scaled(live_bytes, kLeastUnexplainedShare);
  request.is_of_a_moment = request.wants_models = true;
  return request;
}

void keep_if_most_garbage(HoldingsBySite sites, HoldingsBySite& most) {
  std::int64_t lead = 0;
  for (auto& [site, found] : sites) {
    std::erase_if(found.holdings, [](const Holding& one) { return one.kind != HoldingKind::cycle; });
    found.bytes = 0;
    for (const Holding& holding : found.holdings) found.bytes += holding.bytes;
    lead += found.bytes;
  }
  std::erase_if(sites, [](const auto& entry) { return entry.second.bytes == 0; });
  for (const auto& [site, found] : most) lead -= found.bytes;
  if (lead > 0) most = std::move(sites);
}

/// It is gone at the next collection, so each look measures it anew.
void note_garbage(const HoldingsBySite& sites, CountedProcess& process) {
  keep_if_most_garbage(sites, process.most_garbage);
  for (const auto& [site, found] : process.most_garbage) process.growth.unexplained.erase(site);
}

}  // namespace

struct HolderSearch::Answer {
  Reply reply;
  PauseAnswer record;
  std::vector<RoleRecord> roles;

  explicit Answer(Reply to) : reply(std::move(to)) {}
  Answer(const Answer&) = delete;
  Answer& operator=(const Answer&) = delete;

  ~Answer() {
    std::string bytes(reinterpret_cast<const char*>(&record), sizeof record);
    reply.send(bytes.append(reinterpret_cast<const char*>(roles.data()), roles.size() * sizeof(RoleRecord)));
  }
};

void HolderSearch::note_trouble(pid_t pid, const LookResult& result) {
  if (result.trouble == LookTrouble::not_permitted)
    trouble_ = {fmt::format("memprobe may not read the memory of process {}", pid), result.detail};
  if (result.trouble == LookTrouble::unknown_layout)
    trouble_ = {"memprobe does not know the layout of " + result.detail};
  if (result.trouble == LookTrouble::no_memory)
    trouble_ = {"the machine or the job's cgroup had too little memory left to read the job's objects"};
  if (result.trouble == LookTrouble::failed && !trouble_)
    trouble_ = {fmt::format("reading the objects of process {} was cut short", pid)};
}

void HolderSearch::order(const ProcessPointer& process, LookFindings& findings, std::uint32_t pause, Plan plan,
                         SharedAnswer answer, std::function<void(const LookRelease&)> released) {
  const bool is_of_now = answer == nullptr;
  looks_of_now_ += is_of_now ? 1 : 0;
  Readers::Order order{.pid = process->pid};
  order.plan = [this, process, &findings, is_of_now, plan = std::move(plan)] {
    std::optional<LookRequest> request = process->latest.python.modules != 0 ? plan() : std::nullopt;
    if (!request) return request;
    request->python = process->latest.python;
    request->own_packages = own_packages_;
    request->block_tables = process->latest.block_tables;
    if (!is_of_now) request->unexplained_before = findings.unexplained;
    return request;
  };
  if (answer) {
    order.release = [answer = std::move(answer), released = std::move(released)](const LookRelease& release) {
      std::ranges::copy(release.roles, std::back_inserter(answer->roles));
      if (released) released(release);
    };
  }
  order.finish = [this, process, &findings, pause, is_of_now](LookResult result) {
    for (auto& [site, found] : result.sites) {
      for (Holding& holding : found.holdings)
        holding.variable =
            holding.variable == 0 ? 0 : variables_.number_of(result.variables.at(holding.variable - 1), process->pid);
    }
    process->models.update(std::move(result.models));
    if (result.heap) process->heap_at_end = std::move(result.heap);
    findings.holdings.add(pause, result.sites);
    for (const auto& [site, bytes] : result.unexplained) findings.unexplained[site] = bytes;
    if (&findings == &process->growth) note_garbage(result.sites, *process);
    note_trouble(process->pid, result);
    looks_of_now_ -= is_of_now ? 1 : 0;
  };
  readers_.add(std::move(order));
}

void HolderSearch::look_at_peak(const ProcessPointer& process, const Pause& pause, const SharedAnswer& answer) {
  CountedProcess::AtPeak& own = process->peaks[pause.record.space];
  const LookCause cause = should_look(own.looks, pause, optional_objects_, options_.simulates());
  if (cause != LookCause::none) note_look(own.looks, pause, cause);
  answer->record = answer_to(own.looks, pause, cause);
  if (cause == LookCause::none) return;
  SiteBytes sites;
  for (const SiteLevel& level : pause.large_sites) sites[level.site] = level.bytes();
  LookRequest request = request_for_peak(std::move(sites), pause.record.live_bytes);
  request.new_block = pause.record.new_block;
  request.wants_roles = true;
  request.least_variable_bytes = scaled(pause.record.live_bytes, kLeastShareOfIdleVariable);
  order(
      process, own, pause.record.number, [request] { return request; }, answer,
      [this, &own, cause](const LookRelease& release) {
        own.looks.objects = release.objects;
        optional_objects_ += is_optional(cause) ? release.objects + kObjectsPerLook : 0;
      });
}

void HolderSearch::look_at_rest_of_peak(const ProcessPointer& process, Space space, std::int64_t live_bytes,
                                        const SharedAnswer& answer) {
  constexpr double kLeastShareOfPeak = 0.99;
  constexpr double kLeastOpenShare = 0.005;
  PeakLog& log = peaks_.at(space);
  CountedProcess::AtPeak& own = process->peaks[space];
  const std::int64_t peak_bytes = log.peak_bytes_if_highest(*process);
  if (peak_bytes == 0) return;
  const bool is_at_peak = live_bytes >= scaled(peak_bytes, kLeastShareOfPeak);
  const bool takes_all = is_at_peak && answer == nullptr;
  const bool may_have_new_state = answer != nullptr && log.saw_gradients(*process) &&
                                  own.looks.highest_bytes < scaled(peak_bytes, kLeastShareOfPeak);
  if (takes_all) log.count_next_look_for_peak(*process);
  const Plan plan = [=, &log, &own]() -> std::optional<LookRequest> {
    SiteBytes sites = log.sites_at_peak(*process);
    std::erase_if(sites, [&](const auto& entry) { return !takes_all && own.holdings.has_settled(entry.first); });
    if (total_of(sites) < scaled(peak_bytes, kLeastOpenShare) && !may_have_new_state) return std::nullopt;
    LookRequest request = request_for_peak(std::move(sites), peak_bytes);
    request.wants_roles = answer != nullptr;
    return request;
  };
  order(process, own, process->pauses + 1, plan, answer);
}

/// It goes beyond the program's own variables only if those leave much of what was counted unexplained.
void HolderSearch::look_at_end(const ProcessPointer& process, const SharedAnswer& answer) {
  constexpr std::int64_t kLeastUnseenBytes = 16 << 20;
  const auto is_highest = [&](const PeakLog& log) { return log.peak_bytes_if_highest(*process) != 0; };
  if (std::ranges::none_of(peaks_, is_highest)) return;
  const Plan plan = [this, process] {
    // Their files may be gone when the job has ended.
    for (const auto& [space, own] : process->peaks) variables_.judge(own.holdings.variables());
    return LookRequest{.least_unexplained_bytes = kLeastUnseenBytes, .whole = WholeLook()};
  };
  order(process, process->growth, process->pauses + 1, plan, answer);
}

/// Only a finding is worth a walk over all objects. Each of a job's many workers grows a little.
LookRequest HolderSearch::request_for_growth(const CountedProcess& process, const SiteBytes& growing,
                                             bool may_be_finding) const {
  LookRequest request = request_for_sites(growing);
  request.is_of_growth = true;
  request.young_after = growth_.progress_of_last_third(process);
  request.made_by = growth_.progress_of_old_blocks(process);
  if (may_be_finding) request.least_variable_bytes = scaled(total_of(growing), kLeastUnexplainedShare);
  request.least_unexplained_bytes = may_be_finding ? scaled(total_of(growing), kLeastUnexplainedShare) : INT64_MAX;
  return request;
}

void HolderSearch::look_at_checkpoint(const ProcessPointer& process, const Pause& pause, const SharedAnswer& answer) {
  if (!process->has_python()) return;
  const SiteBytes growing = growth_.sites_growing_so_far(*process);
  if (!should_look(process->looked_at_growth, growing, options_.tolerance_bytes)) return;
  for (const auto& [site, bytes] : growing) process->looked_at_growth[site] = bytes;
  LookRequest request = request_for_growth(*process, growing, total_of(growing) > options_.tolerance_bytes);
  request.new_block = pause.record.new_block;
  // A healthy job's first steps fill caches. What no variable leads to is still there for a later look.
  request.least_unexplained_bytes = std::max(request.least_unexplained_bytes, 2 * options_.tolerance_bytes);
  order(
      process, process->growth, pause.record.number, [request] { return request; }, answer);
}

/// At the exit, only what has no holder yet: what a function held is gone by then, or held otherwise.
void HolderSearch::look_at_growth_so_far(const ProcessPointer& process, const SharedAnswer& answer) {
  const Plan plan = [this, process, is_exit = answer != nullptr]() -> std::optional<LookRequest> {
    SiteBytes sites = growth_.sites_to_be_named(*process);
    const std::int64_t all_bytes = total_of(sites);
    std::erase_if(sites,
                  [&](const auto& entry) { return is_exit && process->growth.holdings.has_settled(entry.first); });
    if (total_of(sites) <= scaled(all_bytes, kLeastUnexplainedShare)) return std::nullopt;
    return request_for_growth(*process, sites, all_bytes > scaled(options_.tolerance_bytes, kLeastShareOfSites));
  };
  order(process, process->growth, process->pauses + 1, plan, answer);
}

void HolderSearch::look_at_test(const ProcessPointer& process, const Pause& pause, const SharedAnswer& answer) {
  const PauseRecord record = pause.record;
  const auto is_wanted = [record](const LiveBlock& block) {
    const TestTag& tag = block.tag;
    return tag.test == record.test &&
           (record.reason == PauseReason::test_rise ? tag.phase == TestPhase::call : tag.share == TestShare::own);
  };
  LookRequest request{.is_wanted = is_wanted,
                      .new_block = record.new_block,
                      .least_unexplained_bytes = kLeastUnexplainedBytesOfTest,
                      .is_of_a_moment = record.reason == PauseReason::test_rise};
  order(
      process, process->test, record.number, [request] { return request; }, answer);
  // The question that follows needs the result.
  order(
      process, process->test, record.number, [] { return std::nullopt; }, answer);
}

void HolderSearch::take(const ProcessPointer& process, const Pause& pause, Reply reply) {
  const auto answer = std::make_shared<Answer>(std::move(reply));
  const PauseRecord& record = pause.record;
  process->pauses = record.number;
  if (options_.simulates() && record.space == kHostSpace) return;  // the question is about the card
  if (record.reason <= PauseReason::refusal) return look_at_peak(process, pause, answer);
  if (record.reason == PauseReason::checkpoint) return look_at_checkpoint(process, pause, answer);
  if (record.reason != PauseReason::exit) return look_at_test(process, pause, answer);
  if (options_.peak) look_at_rest_of_peak(process, record.space, record.live_bytes, answer);
  if (options_.peak && record.space == kHostSpace) look_at_end(process, answer);
  if (options_.leaks && record.space == kHostSpace) look_at_growth_so_far(process, answer);
  // It stays until every look at it has ended.
  order(
      process, process->growth, record.number, [] { return std::nullopt; }, answer);
}

void HolderSearch::look_now(const ProcessPointer& process) {
  for (Space space = 0; space < kSpaces && options_.peak; ++space)
    look_at_rest_of_peak(process, space, peaks_[space].latest_bytes(*process), nullptr);
  if (options_.leaks) look_at_growth_so_far(process, nullptr);
}

}  // namespace memprobe
