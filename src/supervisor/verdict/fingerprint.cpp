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

/// A cell that is run again gets another number, and keeps its file.
std::string users_file_and_line(const ProgramPlace& place) {
  const auto own = std::ranges::find_if(place.python_stack, is_users_python_frame);
  return own == place.python_stack.end() ? "" : fmt::format("{}:{}", own->file, own->line);
}

std::string guilty_line(const Finding& finding, const ProgramPlace& place) {
  const auto own = std::ranges::find_if(finding.stack, is_extension_frame);
  const std::optional<Frame> frame = own != finding.stack.end() ? *own : place.caller;
  return frame ? fmt::format("{} {} {}", frame->module, frame->function, frame->line) : users_file_and_line(place);
}

std::string users_source(const ProgramPlace& place) {
  const auto own = std::ranges::find_if(place.python_stack, is_users_python_frame);
  const Frame frame = own == place.python_stack.end() ? Frame() : *own;
  // Baselines of 0.2.0 have no source for a cell, whose name is a hash of that anyway.
  return fmt::format("{}\n{}\n{}", std::filesystem::path(frame.file).filename().string(), frame.function,
                     frame.cell != 0 ? "" : frame.source);
}

/// What one of the user's lines keeps is one leak, whichever operators allocate it. An extension's blocks are another.
bool is_leak_of_line(const Finding& finding) {
  const bool of_extension = finding.buffer && finding.buffer->name == "block" && is_from_extension(finding.stack);
  return (finding.kind == FindingKind::leak || finding.kind == FindingKind::copy_on_write) && finding.program &&
         !of_extension && !users_line(finding.program->python_stack).empty();
}

}  // namespace

bool is_about_growth(const Finding& finding) {
  return finding.kind == FindingKind::leak || finding.kind == FindingKind::fragmentation ||
         finding.kind == FindingKind::copy_on_write;
}

bool is_about_peak(const Finding& finding) {
  return finding.kind == FindingKind::over_budget || finding.kind == FindingKind::peak_growth ||
         finding.kind == FindingKind::out_of_memory;
}

std::string fingerprint(const Finding& finding, Across across) {
  std::string text = name_of(finding.kind);
  if (is_about_peak(finding)) return text;  // its site changes as the peak rises
  if (is_leak_of_line(finding)) {
    const ProgramPlace& place = *finding.program;
    const bool on_gpu = finding.buffer && finding.buffer->name == "device-tensors";
    return text + (on_gpu ? " on a GPU\n" : "\n") +
           (across == Across::edits ? users_source(place) : users_file_and_line(place));
  }
  // A hung call is caught at a different spot each time.
  if (finding.kind != FindingKind::hang) {
    const Words kernel = kernel_of(finding.stack);
    const bool by_buffer = kernel.empty() && finding.buffer && finding.kind != FindingKind::wrong_result;
    for (const std::string& name : by_buffer ? Words{finding.buffer->name} : kernel) text += " " + name;
  }
  if (across != Across::edits && !finding.wrong_values.empty()) text += " " + finding.wrong_values;
  if (!finding.program) return text;
  if (across == Across::repeats) return text + "\n" + whole_call(finding, *finding.program);
  return text + "\n" +
         (across == Across::edits ? users_source(*finding.program) : guilty_line(finding, *finding.program));
}

}  // namespace memprobe
