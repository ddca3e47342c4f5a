#include "supervisor/program/counts/counts_log.h"

#include <csignal>

namespace memprobe {

CountsLog::CountsLog(const ProgramOptions& options, Symbolizer& symbolizer, JobSources& sources, TestAnswerer answerer)
    : python_stacks_(sources),
      growth(options.tolerance_bytes, symbolizer, python_stacks_, variables_),
      tests(symbolizer, python_stacks_),
      search(options, growth, peaks, variables_, sources.own_packages()),
      answerer_(std::move(answerer)) {
  peaks.reserve(kSpaces);
  for (Space space = 0; space < kSpaces; ++space) peaks.emplace_back(symbolizer, space, python_stacks_, variables_);
}

/// A forked process begins with its parent's blocks, so what was found of their holders stands for it too.
ProcessPointer CountsLog::begin_process(const BatchRecord& batch, pid_t pid) {
  auto process = std::make_shared<CountedProcess>(CountedProcess{.pid = pid, .folder = working_folder_of(pid)});
  if (const auto parent = processes_.find(batch.parent); parent != processes_.end()) {
    process->latest = parent->second->latest;
    process->map = parent->second->map;
    process->peaks = parent->second->peaks;
    process->models = parent->second->models;
    process->models.shares.erase(process->models.shares.lower_bound(batch.inherited_sites),
                                 process->models.shares.end());
    for (auto& [space, own] : process->peaks) {
      own.holdings.keep_sites_below(batch.inherited_sites);
      own.unexplained.erase(own.unexplained.lower_bound(batch.inherited_sites), own.unexplained.end());
      own.looks.seen_sites.erase(own.looks.seen_sites.lower_bound(batch.inherited_sites), own.looks.seen_sites.end());
    }
  }
  std::erase_if(processes_, [](const auto& entry) { return kill(entry.first, 0) != 0 && errno == ESRCH; });
  return processes_[pid] = process;
}

/// A process that has changed its user, or has ended, keeps the last map that could be read.
ProcessPointer CountsLog::process_for(const BatchRecord& batch, pid_t pid) {
  ProcessPointer process = batch.first || !processes_.contains(pid) ? begin_process(batch, pid) : processes_.at(pid);
  if (!process->map || batch.library_changes != process->latest.library_changes) {
    auto map = std::make_shared<const MemoryMap>(pid);
    if (!process->map || !map->regions().empty()) process->map = std::move(map);
  }
  process->latest = batch;
  return process;
}

bool CountsLog::take(std::string_view message, pid_t pid, Reply reply) {
  std::optional<CountsBatch> batch = read_counts(message);
  if (!batch) return false;
  ++batches_;
  const ProcessPointer process = process_for(batch->record, pid);
  const auto learn_from = [&](const Stack& stack) {
    python_stacks_.sources.learn_from(stack, pid, batch->record.python, process->folder);
  };
  bool has_peak = false;
  for (auto& part : batch->parts) {
    if (auto* site = std::get_if<SitePart>(&part)) {
      learn_from(site->python_stack);
      process->sites[site->record.site] = {site->record, python_stacks_.number_of(site->python_stack)};
    } else if (const auto* span = std::get_if<SpanPart>(&part)) {
      growth.take(*span, process);
    } else if (const auto* gains = std::get_if<GainsPart>(&part)) {
      growth.take(*gains, process);
    } else if (auto* peak = std::get_if<PeakPart>(&part)) {
      learn_from(peak->python_stack);
      peaks.at(peak->record.space).take(std::move(*peak), process);
      has_peak = true;
    } else if (const auto* pause = std::get_if<Pause>(&part)) {
      search.take(process, *pause, std::exchange(reply, {}));
    } else {
      std::exchange(reply, {}).send(answerer_(std::get<TestPart>(part), *process) + '\0');
    }
  }
  return has_peak;
}

std::uint32_t CountsLog::python_stack_at(pid_t pid, std::uint32_t site) const {
  return processes_.contains(pid) ? processes_.at(pid)->site(site).python_stack : 0;
}

void CountsLog::look_now() {
  for (const auto& [pid, process] : processes_) {
    if (kill(pid, 0) == 0 || errno == EPERM) search.look_now(process);
  }
}

}  // namespace memprobe
