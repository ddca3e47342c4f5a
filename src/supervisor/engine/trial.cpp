#include "supervisor/engine/trial.h"

#include <fmt/format.h>

#include <bit>

#include "common/base/names.h"
#include "supervisor/verdict/judge.h"

namespace memprobe {
namespace {

constexpr std::uint64_t kUsualTensorAlignment = 64;
constexpr unsigned kTriesAlone = 2;
/// Half of them on aligned tensors. A fault that strikes at random follows the alignment this long once in 30,000
/// times.
constexpr unsigned kAlignmentTurns = 16;

bool has_findings(const Result& result) { return !result.findings.empty() || !result.expected_findings.empty(); }

const Finding& first_finding(const Result& result) {
  return result.findings.empty() ? result.expected_findings.at(0) : result.findings[0];
}

/// The turns come in Thue-Morse order, which no counter keeps step with.
bool is_aligned_turn(unsigned turn) { return std::popcount(turn) % 2 == 1; }

Limits limits_for(const Case& planned, const DetectorTraits& detector, const Settings& settings) {
  const Program* program = program_of(planned.work);
  const std::uint64_t max_memory_bytes = program != nullptr ? program->max_memory_bytes : settings.max_memory_bytes;
  const auto overhead_bytes =
      static_cast<std::uint64_t>(detector.memory_overhead * static_cast<double>(max_memory_bytes));
  const double usual_seconds = timeout_seconds(planned, settings, detector.slowdown);
  const double tight_seconds =
      detector.slow_to_start ? usual_seconds : detector.slowdown * planned.launch.tight_seconds.value_or(usual_seconds);
  return {std::min(usual_seconds, tight_seconds), max_memory_bytes, detector.allowance_bytes + overhead_bytes,
          settings.ignore.empty()};
}

}  // namespace

Trial::Trial(const Case& planned, EvidenceJudge judge, const Detector& detector, const Settings& settings)
    : planned_(planned), judge_(judge), detector_(detector), settings_(settings) {
  if (const auto* why = std::get_if<Trouble>(&planned.work)) {
    finish(not_run(planned, *why, settings));
  } else if (planned.launch.memory_bytes > settings.max_memory_bytes) {
    const std::string reason =
        fmt::format("it needs {}, and --max-memory is {}", describe_size(planned.launch.memory_bytes),
                    describe_size(settings.max_memory_bytes));
    finish(not_run(planned, {Obstacle::over_budget, reason}, settings));
  } else {
    run(Stage::first, planned.work, false);
  }
}

const Attempt* Trial::attempt() const {
  if (stage_ == Stage::done) return nullptr;
  return follow_up_ ? &*follow_up_ : &attempt_;
}

void Trial::run(Stage stage, Work work, bool fresh_process) {
  turn_ = stage == stage_ ? turn_ + 1 : 1;
  stage_ = stage;
  attempt_ = {&planned_, std::move(work), limits_for(planned_, detector_.traits(), settings_), fresh_process};
  follow_ups_done_ = 0;
}

void Trial::finish(Result result) {
  stage_ = Stage::done;
  result_ = std::move(result);
  const std::string& note = detector_.traits().leak_note;
  if (std::holds_alternative<LeakRequest>(planned_.work) && !note.empty()) result_.notes.push_back(note);
}

bool Trial::take(Observation seen) {
  if (follow_up_) {
    detector_.merge(*follow_up_, std::move(seen), seen_);
    ++follow_ups_done_;
  } else {
    seen_ = std::move(seen);
  }
  // The later turns of the alignment test only have to show the same again.
  const bool looks_further =
      std::holds_alternative<OperatorRequest>(planned_.work) && (stage_ != Stage::alignment || turn_ == 1);
  follow_up_ = looks_further ? detector_.follow_up(attempt_, seen_, follow_ups_done_) : std::nullopt;
  if (follow_up_) return false;

  Result result = judge(planned_, seen_, judge_, settings_);
  const auto* evidence = std::get_if<OperatorEvidence>(&seen_.evidence);
  const bool unfit = (program_of(planned_.work) != nullptr && has_findings(result)) || result.device_assert ||
                     std::holds_alternative<Trouble>(seen_.evidence) ||
                     (evidence != nullptr && (evidence->needs_fresh_process || evidence->device_error));
  if (stage_ == Stage::first) {
    after_first(std::move(result));
  } else if (stage_ == Stage::alone) {
    after_alone(std::move(result));
  } else {
    after_alignment(std::move(result));
  }
  return unfit;
}

void Trial::after_first(Result result) {
  if (planned_.launch.tight_seconds && is_hang(result)) {
    finish(not_run(planned_,
                   {Obstacle::over_budget, "it takes far longer than such a case should, and was not waited for"},
                   settings_));
    result_.too_slow = true;
    return;
  }
  if (!result.findings.empty() && planned_.rules.needs_no_proof && planned_.rules.needs_no_proof(result))
    return finish(std::move(result));
  const bool went_wrong = has_findings(result) || (result.status == Status::error && !seen_.detector.unproven);
  if (seen_.process.alone || !went_wrong || program_of(planned_.work) == nullptr)
    return test_alignment_if_suspect(std::move(result));
  result_ = std::move(result);
  run(Stage::alone, planned_.work, true);
}

void Trial::after_alone(Result result) {
  if (has_findings(result) || result_.findings.empty()) return test_alignment_if_suspect(std::move(result));
  if (turn_ < kTriesAlone) return run(Stage::alone, planned_.work, true);
  const Finding& finding = result_.findings[0];
  const std::string reason = fmt::format(
      "after other cases it showed {} ({}), but twice not when run alone: the fault needs an earlier call or a race",
      name_of(finding.kind), finding.message);
  finish(not_run(planned_, {Obstacle::not_repeatable, reason}, settings_));
}

bool Trial::may_be_due_to_alignment(const Result& result) const {
  if (!detector_.misaligns_tensors() || !std::holds_alternative<OperatorRequest>(planned_.work)) return false;
  // An end without a record may have been a fault that could not be reported, which the padding would hide.
  if (has_findings(result))
    return (first_finding(result).kind == FindingKind::crash && !seen_.faults.empty()) ||
           first_finding(result).kind == FindingKind::wrong_result;
  const auto* evidence = std::get_if<OperatorEvidence>(&seen_.evidence);
  return evidence != nullptr && evidence->placement_decides_throw;
}

void Trial::test_alignment_if_suspect(Result result) {
  if (!may_be_due_to_alignment(result)) return finish(std::move(result));
  result_ = std::move(result);
  run_alignment_turn();
}

void Trial::run_alignment_turn() {
  const unsigned turn = stage_ == Stage::alignment ? turn_ + 1 : 1;
  auto request = std::get<OperatorRequest>(planned_.work);
  if (is_aligned_turn(turn)) request.tensor_alignment_bytes = kUsualTensorAlignment;
  request.vary_padding = turn == 1;
  run(Stage::alignment, std::move(request), true);
}

void Trial::after_alignment(Result result) {
  const bool aligned = is_aligned_turn(turn_);
  if (result.obstacle || (has_findings(result) && (aligned || !may_be_due_to_alignment(result))))
    return finish(std::move(result));
  if (!aligned && !may_be_due_to_alignment(result)) {
    result_.notes.emplace_back(
        "this is intermittent: the same call also ran without it, so the command may need several tries");
    return finish(std::move(result_));
  }
  if (turn_ == 1) aligned_ = std::move(result);
  if (turn_ + 1 < kAlignmentTurns) return run_alignment_turn();
  if (aligned_.status == Status::pass) {
    aligned_.notes.emplace_back(
        "it works only on tensors aligned to 64 bytes, as LibTorch's are, so a read of up to 63 bytes past one is "
        "found only if it changes the output");
  }
  finish(std::move(aligned_));
}

}  // namespace memprobe
