#include "supervisor/verdict/fingerprint.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "common/base/names.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

std::string whole_call(const Finding& finding, const ProgramPlace& place) {
  std::string text = join(place.tests, "\n");
  for (const Stack* stack : {&finding.stack, &place.python_stack}) {
    for (const Frame& frame : *stack)
      text += fmt::format("\n{} {} {}:{}", frame.module, frame.function, frame.file, frame.line);
  }
  return text;
}

std::string guilty_line(const Finding& finding, const ProgramPlace& place) {
  const auto own = std::ranges::find_if(finding.stack, is_extension_frame);
  const std::optional<Frame> frame = own != finding.stack.end() ? *own : place.caller;
  return frame ? fmt::format("{} {} {}", frame->module, frame->function, frame->line) : users_line(place.python_stack);
}

std::string users_source(const ProgramPlace& place) {
  const auto own = std::ranges::find_if(place.python_stack, is_users_python_frame);
  const Frame frame = own == place.python_stack.end() ? Frame() : *own;
  return fmt::format("{}\n{}\n{}", std::filesystem::path(frame.file).filename().string(), frame.function, frame.source);
}

}  // namespace

std::string fingerprint(const Finding& finding, Across across) {
  std::string text = name_of(finding.kind);
  // A hung call is caught at a different spot each time.
  if (finding.kind != FindingKind::hang) {
    const Words kernel = kernel_of(finding.stack);
    const bool by_buffer = kernel.empty() && finding.buffer && finding.kind != FindingKind::wrong_result;
    for (const std::string& name : by_buffer ? Words{finding.buffer->name} : kernel) text += " " + name;
  }
  if (!finding.program) return text;
  if (across == Across::repeats) return text + "\n" + whole_call(finding, *finding.program);
  return text + "\n" +
         (across == Across::edits ? users_source(*finding.program) : guilty_line(finding, *finding.program));
}

}  // namespace memprobe
