#include "supervisor/detectors/compute_sanitizer/sanitizer_task.h"

#include <fmt/format.h>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "supervisor/verdict/device_refusals.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

/// How long the report of a planted fault may take to reach the log. After that the tool is made to finish it.
constexpr double kReportSeconds = 2;
constexpr double kLogPollSeconds = 0.002;

bool went_well(const Observation& seen) {
  const auto* evidence = std::get_if<OperatorEvidence>(&seen.evidence);
  return seen.process.ending == Ending::finished && evidence != nullptr && !evidence->device_error;
}

std::string why_it_ended(const Observation& seen, std::string_view when) {
  const auto* trouble = std::get_if<Trouble>(&seen.evidence);
  return trouble != nullptr ? trouble->reason : "the worker " + describe_ending(seen, when);
}

}  // namespace

SanitizerTask::SanitizerTask(std::vector<Attempt> attempts, WorkerSpec spec, SanitizerTool tool, Symbolizer& symbolizer,
                             ToolStanding& standing, std::optional<SanitizedWorker>* kept)
    : attempts_(std::move(attempts)),
      spec_(std::move(spec)),
      tool_(tool),
      symbolizer_(symbolizer),
      standing_(standing),
      seen_(attempts_.size()),
      batches_{{0, attempts_.size()}},
      worker_(kept != nullptr ? *kept : own_worker_),
      keeps_worker_(kept != nullptr) {}

Wakeup SanitizerTask::wakeup() const {
  return stage_ == Stage::reading ? Wakeup{{}, seconds_from_now(kLogPollSeconds)} : worker_->handle.wakeup();
}

std::optional<std::vector<Observation>> SanitizerTask::advance() {
  for (; !batches_.empty(); batches_.pop_front()) {
    try {
      if (!advance_batch()) return std::nullopt;
    } catch (const CannotCheck& error) {
      note_failure(fmt::format("compute-sanitizer could not attach ({}); {}", error.what(),
                               describe_sanitizer_text(worker_ ? worker_->rest_of_log() : "")));
    }
    if (std::exchange(stage_, Stage::starting) != Stage::reading) worker_.reset();
  }
  return std::move(seen_);
}

bool SanitizerTask::advance_batch() {
  if (stage_ == Stage::starting && !standing_.unusable().empty()) {
    refuse_batch(standing_.unusable());
    return true;
  }
  if (stage_ == Stage::starting) start_batch();
  for (;;) {
    if (stage_ == Stage::reading && read_up_to_proof()) return true;
    auto seen = stage_ == Stage::reading ? std::nullopt : worker_->handle.advance();
    if (!seen) return false;
    if (stage_ == Stage::closing) break;
    take(std::move(*seen));
  }
  judge_whole_log();
  return true;
}

void SanitizerTask::start_batch() {
  current_ = batches_[0].begin;
  if (!worker_ || worker_->spec != spec_ || attempts_[current_].fresh_process ||
      worker_->judged_reports > kMostSanitizerReports / 2)
    worker_.emplace(spec_, symbolizer_);
  stage_ = Stage::cases;
  start_next_attempt();
}

void SanitizerTask::start_next_attempt() {
  worker_->handle.start(std::get<OperatorRequest>(attempts_[current_].work), attempts_[current_].limits);
}

void SanitizerTask::take(Observation seen) {
  if (stage_ == Stage::proof) {
    if (!std::holds_alternative<ProofRan>(seen.evidence)) throw CannotCheck(why_it_ended(seen, "while it proved it"));
    stage_ = Stage::reading;
    reading_ends_ = seconds_from_now(kReportSeconds);
    if (!keeps_worker_) close();
    return;
  }
  all_went_well_ = went_well(seen);
  seen.detector = {{"compute-sanitizer:" + name_of(tool_), "device-errors", "input-hash"},
                   "compute-sanitizer " + name_of(tool_)};
  seen.detector.flaws = flaws_of_sanitizer(spec_.tool.at(0), tool_);
  seen_[current_++] = std::move(seen);
  if (!all_went_well_) return close();
  if (current_ != batches_[0].end) return start_next_attempt();
  stage_ = Stage::proof;
  // A fault may take several reports, so two proofs in a row have different names.
  const ProofRequest proof{tool_, worker_->proofs++ % 2};
  proof_name_ = proof_kernel_name(proof.tool, proof.serial).data();
  worker_->handle.start(proof, {});
}

void SanitizerTask::close() {
  stage_ = Stage::closing;
  worker_->handle.close();
}

bool SanitizerTask::read_up_to_proof() {
  std::string text = worker_->rest_of_log();
  text.resize(end_of_record_with(text, proof_name_));
  const SanitizerLog log = parse_sanitizer_log(text, seen_[0].block_names);
  if (!log.proofs.contains(proof_name_) || log.saw_assert) {
    if (!text.empty() || Clock::now() > reading_ends_) close();
    return false;
  }
  worker_->judged_bytes += text.size();
  worker_->judged_reports += log.reports;
  judge(log);
  return true;
}

void SanitizerTask::judge_whole_log() {
  const Observation& first = seen_[batches_[0].begin];
  const std::string text = worker_->rest_of_log();
  const SanitizerLog log = parse_sanitizer_log(text, first.block_names, worker_->judged_reports);
  const std::string wrote = "; " + describe_sanitizer_text(text);
  // A tool that refuses the device makes the worker's first allocation fail.
  if (log.refused_device || (!first.process.began && first.process.alone))
    return note_failure("compute-sanitizer cannot check this device" +
                        (first.process.began ? "" : " (" + why_it_ended(first, "as it started") + ")") + wrote);
  const bool silent = all_went_well_ && log.findings.empty() && !log.saw_assert;
  if (silent && !log.proofs.contains(proof_name_))
    return note_failure("compute-sanitizer did not report the fault that was planted to prove it" + wrote);
  if (silent && log.unexplained.empty() && !log.has_summary)
    return refuse_batch("compute-sanitizer ended without its summary" + wrote);
  judge(log);
}

void SanitizerTask::judge(const SanitizerLog& log) {
  const auto [begin, end] = batches_[0];
  if (!log.proofs.empty()) standing_.note_proof();
  const bool silent = all_went_well_ && log.findings.empty() && !log.saw_assert;
  if (silent && log.unexplained.empty()) return;
  if (end - begin > 1) return split_batch(log);
  Observation& only = seen_[begin];
  only.detector.device_findings = log.findings;
  only.detector.saw_device_assert = log.saw_assert;
  if (silent)
    only.evidence = Trouble{Obstacle::detector_failed,
                            "compute-sanitizer's output was not understood, or says that a launch went unchecked; " +
                                describe_sanitizer_text(log.unexplained)};
}

/// The attempt that ended the process is most likely the one to blame. Those before it still lack their proof.
void SanitizerTask::split_batch(const SanitizerLog& log) {
  const auto [begin, end] = batches_[0];
  const auto add = [&](std::size_t from, std::size_t to) {
    if (from != to) batches_.push_back({from, to});
  };
  const std::size_t middle = all_went_well_ ? begin + (end - begin) / 2 : current_ - 1;
  add(begin, middle);
  if (all_went_well_) return add(middle, end);
  if (!log.findings.empty() || !device_assert_in(seen_[middle])) add(middle, middle + 1);
  add(middle + 1, end);
}

void SanitizerTask::note_failure(const std::string& reason) {
  standing_.note_failure(reason);
  const auto [begin, end] = batches_[0];
  if (!standing_.unusable().empty() || end - begin == 1) return refuse_batch(reason);
  const std::size_t middle = begin + (end - begin) / 2;
  batches_.insert(batches_.end(), {{begin, middle}, {middle, end}});
}

void SanitizerTask::refuse_batch(const std::string& reason) {
  for (std::size_t i = batches_[0].begin; i < batches_[0].end; ++i)
    seen_[i] = {.detector = {.unproven = Trouble{Obstacle::detector_failed, reason}}};
}

}  // namespace memprobe
