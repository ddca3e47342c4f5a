#include "supervisor/verdict/device_refusals.h"

#include <algorithm>

#include "common/base/text.h"

namespace memprobe {
namespace {

bool says_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

std::string device_error_in(const Observation& seen) {
  if (const auto* call = std::get_if<OperatorEvidence>(&seen.evidence)) return call->device_error.value_or("");
  if (const auto* loop = std::get_if<LeakEvidence>(&seen.evidence)) return loop->device_error.value_or("");
  // Without its cache, LibTorch aborts at the next tensor that it frees.
  return seen.process.ending == Ending::died ? seen.process.output_tail : "";
}

/// Each thread prints "FILE:LINE: KERNEL: block: [0,0,0], thread: [3,0,0] Assertion `CONDITION` failed."
std::string assertion_in(const std::string& output) {
  const auto start = output.rfind("] Assertion `");
  if (start == std::string::npos) return "";
  const auto line_start = output.rfind('\n', start) + 1;
  const std::string place = output.substr(line_start, std::min(output.find(": ", line_start), start) - line_start);
  const std::string text = output.substr(start + 2, output.find('\n', start) - start - 2);
  return ": " + abbreviate(text, 500) + " (" + place.substr(place.rfind('/') + 1) + ")";
}

}  // namespace

std::optional<std::string> device_assert_in(const Observation& seen) {
  if (!seen.process.on_gpu) return std::nullopt;
  if (!seen.detector.saw_device_assert && !says_any(device_error_in(seen), {"CUDA_ERROR_ASSERT", "device-side assert"}))
    return std::nullopt;
  return "a device-side assert failed" + assertion_in(seen.process.output_tail);
}

void name_fallbacks(const Words& operators, Result& result) {
  result.cpu_fallbacks = operators;
  if (!operators.empty())
    result.notes.push_back(
        first_few(operators, 5) +
        " fell back to the CPU, so the back end's copies were checked there, and no kernel of its own");
}

bool says_it_is_missing(const std::string& message) {
  return says_any(lowercase(message), {"not implemented for", "not currently implemented", "missing kernel"});
}

std::optional<Trouble> obstacle_in_device_message(const std::string& message) {
  if (says_any(message,
               {"no kernel image", "kernel image is invalid", "_STATUS_ARCH_MISMATCH", "architecture mismatch when"}))
    return Trouble{Obstacle::failed, "this LibTorch or library was not built for the GPU: " + message};
  if (says_any(message, {"unsupported toolchain", "UNSUPPORTED_PTX_VERSION", "driver version is insufficient"}))
    return Trouble{Obstacle::failed, "this LibTorch or library needs a newer driver: " + message};
  if (says_any(message, {"nvrtc: error", "Error in dlopen", "_STATUS_NOT_INITIALIZED", "initialization error when"}))
    return Trouble{Obstacle::failed, "one of NVIDIA's libraries does not work here: " + abbreviate(message, 600)};
  if (says_any(message, {"_STATUS_ALLOC_FAILED"}))
    return Trouble{Obstacle::over_budget, "the GPU ran out of memory: " + message};
  return std::nullopt;
}

}  // namespace memprobe
