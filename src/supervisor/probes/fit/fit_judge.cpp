#include <fmt/format.h>

#include "common/base/numbers.h"
#include "supervisor/probes/fit/fit.h"
#include "supervisor/probes/run/run.h"
#include "supervisor/verdict/diagnose.h"
#include "supervisor/verdict/fit/fit_policy.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

std::string at_users_line(const SimulatedEvent& event) {
  const std::string line = users_line(event.python_stack);
  return line.empty() ? "" : " at " + line;
}

void leave_undecided(Obstacle obstacle, std::string reason, Result& result) {
  result.findings.clear();
  result.status = Status::error;
  result.obstacle = obstacle;
  result.reason = std::move(reason);
}

/// What is resident says nothing: weights were left untouched, and the card's small values lie in the host's memory.
void keep_what_is_true_of_host(Result& result) {
  for (const char* name : {"peak_resident_bytes", "peak_job_bytes", "in_flight_bytes", "exit_code"})
    result.metrics.erase(name);
  result.curves = {};
  if (!result.peak) return;
  result.peak->account = {};
  result.peak->savings.clear();
  result.peak->resident_peak.reset();
  for (ProcessPeak& process : result.peak->processes) process.resident_bytes = 0;
  std::erase_if(result.peak->tradeoffs, [](const Tradeoff& one) { return !one.figure.empty(); });
}

void note_what_was_not_reached(const ProgramRequest& asked, const SimulatedRun& run, Words& notes) {
  const SimulationReport& seen = run.seen.simulation;
  if (seen.ended_job) {
    const bool has_settled = asked.options.simulation.steps == 0;
    notes.push_back(fmt::format(
        "the job was ended{} after {}{}. It never reached what comes later{}; --steps N or --steps all goes further",
        at_users_line(*seen.ended_job), counted(static_cast<std::uint64_t>(seen.steps), "step"),
        has_settled ? ", as its peak had settled" : "",
        seen.has(kHasEvaluated) ? ", such as saving" : ", such as an evaluation or saving"));
  }
  if (seen.has(kIsRising) && seen.ended_job && asked.options.simulation.steps != 0)
    notes.emplace_back("its peak was still rising in the last step, so a later one may need more");
  if (seen.has(kStepsDiffer) && seen.ended_job)
    notes.emplace_back("its steps differ in size, so a later batch may be larger than any so far");
  if (seen.has(kHasCommunicated))
    notes.emplace_back(
        "this is the first rank, and the others are taken to be like it. The total has an allowance for NCCL's "
        "buffers");
}

void note_expandable_segments(const SimulatedRun& run, Words& notes) {
  notes.push_back(
      has_completed(run)
          ? fmt::format(
                "fragmentation decides here. With PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True it fits, in {}",
                roughly_size(run.seen.simulation.peak_bytes))
          : "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True was tried, and does not make it fit");
}

void describe_search(const FitVerdict& verdict, Result& result) {
  if (verdict.fit != Fit::fits)
    return void(result.notes.emplace_back("no value of {} is sure to fit; this is the run with " +
                                          std::to_string(verdict.shown->trial.value)));
  const std::int64_t value = verdict.shown->trial.value;
  if (value == kMostSearchedValue) {
    result.summary = "no value of {} is too large, as the peak stops following it at " + result.summary;
    return;
  }
  result.metrics["largest_value"] = value;
  result.summary = fmt::format("the largest value that fits is {}, with {}", value, result.summary);
  const SimulatedRun* next = verdict.too_large;
  if (next == nullptr || next->trial.value != value + 1) {
    result.notes.emplace_back("no larger value was tried, as it would not fit in this host's memory");
  } else if (has_run_out(*next)) {
    result.notes.push_back(
        fmt::format("{} needs more than {}% of the card. The rest is the margin for the simulation's error", value + 1,
                    next->trial.room_percent));
  } else if (has_completed(*next)) {
    result.notes.push_back(fmt::format(
        "with {}, the job did less of its work, as it does when the batch is larger than the data set. So a larger "
        "value may fit too",
        value + 1));
  } else {
    result.notes.push_back(fmt::format("with {}, the program {} for another reason than the card's memory{}", value + 1,
                                       describe_wait_status(next->seen.wait_status),
                                       describe_last_output(next->output_tail)));
  }
}

void say_that_it_ran_out(const SimulatedRun& run, Result& result) {
  if (result.findings.empty())
    result.findings.push_back({.kind = FindingKind::out_of_memory, .message = "the card ran out of memory"});
  if (run.seen.wait_status == 0) result.findings.back().message += ". The program caught that error";
}

/// Returns whether the run lacked something that any verdict needs.
bool explain_lack(const SimulatedRun& run, Result& result) {
  const SimulationReport& seen = run.seen.simulation;
  if (seen.has(kLacksCuda)) {
    leave_undecided(Obstacle::no_gpu,
                    "this PyTorch was built without CUDA. fit needs no GPU, but it needs a CUDA build, which `pip "
                    "install torch` gives on Linux. Install that in an environment of its own, and run the job with it",
                    result);
  } else if (seen.unknown_call) {
    leave_undecided(
        Obstacle::not_simulated,
        fmt::format(
            "the job needs {}{}, and the simulated GPU lacks that. The figures cover only what it had run until then",
            seen.unknown_call->call, at_users_line(*seen.unknown_call)),
        result);
  } else if (run.seen.timed_out && !has_completed(run) && !has_run_out(run)) {
    leave_undecided(
        Obstacle::too_short,
        fmt::format("--timeout ended the job {}. The figures cover only what it had run until then",
                    seen.steps > 1 ? "while its peak was still rising" : "before two steps of an optimizer"),
        result);
  } else if (!seen.has(kHasValues) && run.seen.watched_processes != 0 && run.seen.signal_from_outside == 0) {
    leave_undecided(
        Obstacle::not_simulated,
        "fit works through Python's torch package, and could not start there" + describe_last_output(run.output_tail),
        result);
  } else if (run.seen.killed_for_memory != 0 ||
             (run.seen.refusal && !run.seen.refusal->was_overcome && run.seen.wait_status != 0)) {
    leave_undecided(Obstacle::over_budget, "this host ran out of memory, so the job could not be run to its end",
                    result);
  } else if (has_completed(run) && seen.has(kHasOptimizer) && seen.has(kHasRunBackward) && !seen.has(kHasUpdated)) {
    leave_undecided(Obstacle::not_simulated,
                    "the job ran a backward pass, but its optimizer never made an update, so the figures lack the "
                    "optimizer's state. A value that was not computed may have made it skip its updates",
                    result);
  } else if (seen.guessed_size && result.status == Status::rejected && !has_run_out(run)) {
    leave_undecided(Obstacle::not_simulated,
                    fmt::format("the program failed, perhaps by a value that was not computed: {}{}",
                                seen.guessed_size->call, at_users_line(*seen.guessed_size)),
                    result);
  } else {
    return false;
  }
  return true;
}

std::string describe_dependence(const FitVerdict& verdict) {
  const SimulatedEvent& guess = verdict.shown->seen.simulation.guessed_size.value();
  const auto outcome = [](const SimulatedRun& run) {
    return has_completed(run) ? "takes " + roughly_size(allocated_bytes(run))
                              : (has_run_out(run) ? "does not fit" : "fails" + describe_last_output(run.output_tail));
  };
  return fmt::format(
      "a size follows from values that were not computed, first through {}{}. With low guesses for those the job {}, "
      "and with high ones it {}",
      guess.call, at_users_line(guess), outcome(*verdict.shown), outcome(*verdict.with_high_guesses));
}

void state_verdict(const FitVerdict& verdict, const SimulatedCard& card, Result& result) {
  const SimulationReport& seen = verdict.shown->seen.simulation;
  const FitMargins margins = margins_for(seen);
  const std::string share = fmt::format("{} of {}", roughly_size(seen.peak_bytes), roughly_size(card.memory_bytes));
  if (verdict.fit == Fit::depends_on_guesses)
    return leave_undecided(Obstacle::not_simulated, describe_dependence(verdict), result);
  if (verdict.fit == Fit::does_not_fit) {
    result.summary = "does not fit in " + roughly_size(card.memory_bytes);
    if (!seen.has(kCardWasFull)) {
      result.summary = "does not fit in its own limit";
      result.notes.emplace_back(
          "the card had room. The job has set itself a lower limit, as set_per_process_memory_fraction does");
    }
    return say_that_it_ran_out(*verdict.shown, result);
  }
  if (result.status != Status::pass) return;
  if (verdict.fit == Fit::undecided)
    return leave_undecided(Obstacle::interrupted, "memprobe was interrupted before it had a verdict", result);
  result.summary = verdict.fit == Fit::fits && !verdict.has_searched ? "fits, with " + share : share;
  if (seen.ended_job || verdict.shown->seen.timed_out)
    result.summary += " in its first " + counted(static_cast<std::uint64_t>(seen.steps), "step");
  if (verdict.fit != Fit::borderline) return;
  const bool is_over = verdict.shown->trial.room_percent > 100;
  leave_undecided(Obstacle::borderline,
                  fmt::format("too close to call: the job runs on {}% of this card's memory, and not on {}%. The "
                              "simulation can be off by that much, so only a real card can tell",
                              is_over ? 100 + margins.above : 100, is_over ? 100 : 100 - margins.below),
                  result);
}

}  // namespace

void judge_fit(const Work& work, const Observation& observation, Result& result) {
  if (observation.simulated_runs.empty()) return;
  const auto& asked = std::get<ProgramRequest>(work);
  const SimulatedCard& card = asked.options.simulation.card;
  const auto verdict = std::get<FitVerdict>(decide_fit(asked.fit.value(), card, observation.simulated_runs));
  const SimulatedRun& run = *verdict.shown;
  Observation shown{.process = {.output_tail = run.output_tail}, .program = run.seen};
  shown.program->misalignment.reset();  // a copy to the card mends that
  judge_run(work, shown, result);
  keep_what_is_true_of_host(result);
  result.summary.clear();
  result.detectors.emplace_back("simulated-gpu");
  result.detector_summary = "on a simulated GPU";
  result.metrics.update({{"runs", observation.simulated_runs.size()}, {"steps", run.seen.simulation.steps}});
  if (run.seen.simulation.peak_bytes != 0) result.metrics["device_total_bytes"] = run.seen.simulation.peak_bytes;
  if (explain_lack(run, result)) return;
  state_verdict(verdict, card, result);
  if (verdict.has_searched && verdict.fit != Fit::depends_on_guesses) describe_search(verdict, result);
  if (verdict.with_expandable_segments != nullptr)
    note_expandable_segments(*verdict.with_expandable_segments, result.notes);
  note_what_was_not_reached(asked, run, result.notes);
}

}  // namespace memprobe
