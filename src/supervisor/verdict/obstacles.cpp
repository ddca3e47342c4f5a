#include "supervisor/verdict/obstacles.h"

#include <fmt/format.h>

#include "common/base/numbers.h"
#include "supervisor/verdict/device_refusals.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

Trouble too_much_memory(std::uint64_t refused_bytes, const Limits& limits) {
  const std::string what = refused_bytes == 0
                               ? "it ran out of memory"
                               : fmt::format("an allocation of {} was refused", describe_size(refused_bytes));
  return {Obstacle::over_budget, fmt::format("{}; --max-memory is {}", what, describe_size(limits.max_memory_bytes))};
}

/// Why the process ended early, if the case is not to blame for that.
std::optional<Trouble> obstacle_in_ending(const Observation& seen) {
  if (seen.process.ending == Ending::over_memory)
    return Trouble{Obstacle::over_budget, "it was stopped for using more than --max-memory, " +
                                              describe_size(seen.process.limits.max_memory_bytes)};
  if (seen.process.ending == Ending::starved)
    return Trouble{
        Obstacle::busy_machine,
        fmt::format("the worker was suspended or starved of CPU for most of {:.0f} s, so it could neither finish nor "
                    "be called a hang",
                    seen.process.seconds)};
  if (!seen.faults.empty() && seen.faults[0].record.kind == FaultKind::signal &&
      seen.faults[0].record.refused_bytes != 0) {
    Trouble trouble = too_much_memory(seen.faults[0].record.refused_bytes, seen.process.limits);
    trouble.reason += ", and the process crashed after it";
    return trouble;
  }
  if (auto trouble = seen.process.ending == Ending::died ? ended_from_outside(seen.process.wait_status) : std::nullopt)
    return trouble;
  if (!seen.process.began)
    return Trouble{Obstacle::failed, "the worker " + describe_ending(seen, "before the case began")};
  if (seen.process.ending != Ending::died) return std::nullopt;
  if (!seen.faults.empty() && seen.faults.back().record.from_outside)
    return Trouble{Obstacle::busy_machine,
                   "the worker " + describe_wait_status(seen.process.wait_status) + ", which another process sent"};
  if (!seen.process.machine_limit) return std::nullopt;
  return Trouble{seen.process.machine_limit->obstacle,
                 seen.process.machine_limit->reason + describe_last_output(seen.process.output_tail)};
}

/// Why the operator threw, if that is no refusal of its input.
template <typename CallEvidence>
std::optional<Trouble> obstacle_in_call(const Observation& seen) {
  const auto* evidence = std::get_if<CallEvidence>(&seen.evidence);
  if (evidence == nullptr) return std::nullopt;
  if (seen.process.on_gpu) {
    const std::string said = evidence->device_error.value_or(evidence->thrown.value_or(Thrown{}).message);
    if (auto trouble = obstacle_in_device_message(said)) return trouble;
  }
  if (!evidence->thrown) return std::nullopt;
  const auto& [message, out_of_memory, not_implemented] = *evidence->thrown;
  if (seen.process.on_back_end && !out_of_memory && (not_implemented || says_it_is_missing(message)))
    return Trouble{Obstacle::not_on_device, "the back end has no kernel for it: " + message};
  if (seen.process.on_gpu && out_of_memory)
    return Trouble{Obstacle::over_budget, "the device or the host ran out of memory: " + message};
  if (out_of_memory || evidence->refused_bytes != 0)
    return too_much_memory(evidence->refused_bytes, seen.process.limits);
  if (!message.ends_with(seen.process.on_gpu ? "from the 'CUDA' backend." : "from the 'CPU' backend.") ||
      message.find("'aten::") != std::string::npos)
    return std::nullopt;
  return Trouble{Obstacle::cannot_call,
                 message + " No loaded library has that kernel; one written in Python or Triton is out of reach"};
}

}  // namespace

std::optional<Trouble> obstacle_in(const Observation& seen) {
  if (const auto* trouble = std::get_if<Trouble>(&seen.evidence)) {
    if (!seen.process.on_back_end || trouble->obstacle != Obstacle::cannot_call) return *trouble;
    return Trouble{Obstacle::not_on_device, "the back end cannot hold this input. " + trouble->reason};
  }
  if (seen.process.failed_on_cpu)
    return Trouble{Obstacle::not_applicable,
                   "the same call faults or hangs on the CPU, so there is nothing to compare it with; --device cpu "
                   "shows that"};
  if (auto trouble = obstacle_in_ending(seen)) return trouble;
  if (auto trouble = obstacle_in_call<OperatorEvidence>(seen)) return trouble;
  return obstacle_in_call<LeakEvidence>(seen);
}

Status status_for(Obstacle obstacle, Origin origin, const Settings& settings) {
  const auto skip_if = [](bool excused) { return excused ? Status::skip : Status::error; };
  const auto may_lack = [&](Need need) {
    return need == Need::optional || (need == Need::usual && origin == Origin::extra);
  };
  switch (obstacle) {
    case Obstacle::misuse:
    case Obstacle::not_on_device:
    case Obstacle::not_applicable: return Status::skip;
    case Obstacle::no_torch: return skip_if(may_lack(settings.torch_need));
    case Obstacle::no_gpu: return skip_if(may_lack(settings.gpu_need));
    case Obstacle::unsuited_torch: return skip_if(origin == Origin::extra && settings.torch_need != Need::required);
    case Obstacle::unsupported: return skip_if(origin != Origin::user);
    case Obstacle::cannot_call: return skip_if(origin == Origin::variation);
    case Obstacle::over_budget: return skip_if(origin == Origin::variation || origin == Origin::extra);
    case Obstacle::failed:
    case Obstacle::broken_torch:
    case Obstacle::busy_machine:
    case Obstacle::interrupted:
    case Obstacle::not_watched:
    case Obstacle::too_short:
    case Obstacle::detector_failed:
    case Obstacle::borderline:
    case Obstacle::not_simulated:
    case Obstacle::not_repeatable: break;
  }
  return Status::error;
}

}  // namespace memprobe
