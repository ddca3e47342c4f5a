#include "supervisor/detectors/compute_sanitizer/sanitizer_task.h"

#include <fmt/format.h>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "supervisor/detectors/compute_sanitizer/sanitizer_log.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxLogBytes = std::size_t{64} << 20U;

bool went_well(const Observation& seen) {
  const auto* evidence = std::get_if<OperatorEvidence>(&seen.evidence);
  return seen.process.ending == Ending::finished && evidence != nullptr && !evidence->device_error;
}

std::string excerpt(const std::string& text) {
  return trim(text).empty() ? "it wrote nothing" : "it wrote:\n" + abbreviate(trim(text), 2000);
}

}  // namespace

SanitizerTask::SanitizerTask(std::vector<Attempt> attempts, WorkerSpec spec, SanitizerTool tool, Symbolizer& symbolizer,
                             std::string& unusable)
    : attempts_(std::move(attempts)),
      spec_(std::move(spec)),
      tool_(tool),
      symbolizer_(symbolizer),
      unusable_(unusable),
      seen_(attempts_.size()),
      batches_{{0, attempts_.size()}} {}

std::optional<std::vector<Observation>> SanitizerTask::advance() {
  for (; !batches_.empty(); batches_.pop_front()) {
    try {
      if (!advance_batch()) return std::nullopt;
    } catch (const CannotCheck& error) {
      refuse_batch(unusable_ =
                       fmt::format("compute-sanitizer could not attach ({}); {}", error.what(), excerpt(read_log())));
    }
    worker_.reset();
  }
  return std::move(seen_);
}

bool SanitizerTask::advance_batch() {
  if (!worker_ && !unusable_.empty()) {
    refuse_batch(unusable_);
    return true;
  }
  if (!worker_) {
    worker_.emplace(spec_, symbolizer_);
    stage_ = Stage::cases;
    current_ = batches_[0].begin;
    start_next_attempt();
  }
  while (auto seen = worker_->advance()) {
    if (stage_ == Stage::closing) {
      judge_log();
      return true;
    }
    take(std::move(*seen));
  }
  return false;
}

void SanitizerTask::start_next_attempt() {
  worker_->start(std::get<OperatorRequest>(attempts_[current_].work), attempts_[current_].limits);
}

void SanitizerTask::take(Observation seen) {
  if (stage_ == Stage::proof) {
    if (!std::holds_alternative<ProofRan>(seen.evidence))
      throw CannotCheck("the kernel that proves it could not be run");
  } else {
    all_went_well_ = went_well(seen);
    seen.detector = {{"compute-sanitizer:" + name_of(tool_), "device-errors", "input-hash"},
                     "compute-sanitizer " + name_of(tool_)};
    seen_[current_++] = std::move(seen);
  }
  if (stage_ == Stage::proof || !all_went_well_) {
    stage_ = Stage::closing;
    worker_->close();
  } else if (current_ == batches_[0].end) {
    stage_ = Stage::proof;
    worker_->start(ProofRequest{tool_}, {});
  } else {
    start_next_attempt();
  }
}

void SanitizerTask::judge_log() {
  const auto [begin, end] = batches_[0];
  Observation& first = seen_[begin];
  const std::string text = read_log();
  const SanitizerLog log = parse_sanitizer_log(text, first.block_names);
  const bool silent = all_went_well_ && log.findings.empty();
  if (silent && (!log.saw_proof || log.never_attached))
    return refuse_batch(unusable_ = "compute-sanitizer did not report the fault that was planted to prove it; " +
                                    excerpt(text));
  if (silent && log.unexplained.empty()) {
    if (!log.has_summary) refuse_batch("compute-sanitizer ended without its summary; " + excerpt(text));
  } else if (end - begin > 1) {
    const std::size_t middle = begin + (end - begin) / 2;
    batches_.insert(batches_.end(), {{begin, middle}, {middle, end}});
  } else if (silent) {
    first.evidence = Trouble{Obstacle::detector_failed,
                             "compute-sanitizer's output was not understood, or says that a launch went unchecked; " +
                                 excerpt(log.unexplained)};
  } else {
    first.detector.device_findings = log.findings;
  }
}

void SanitizerTask::refuse_batch(const std::string& reason) {
  for (std::size_t i = batches_[0].begin; i < batches_[0].end; ++i)
    seen_[i] = {.detector = {.unproven = Trouble{Obstacle::detector_failed, reason}}};
}

std::string SanitizerTask::read_log() const {
  return worker_ ? read_file(worker_->tool_folder() / kLogName, kMaxLogBytes).value_or("") : "";
}

}  // namespace memprobe
