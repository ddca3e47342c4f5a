#include "supervisor/report/finding_lines.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "common/base/python_files.h"
#include "supervisor/verdict/fingerprint.h"
#include "supervisor/verdict/frames.h"
#include "supervisor/verdict/holders/holders.h"
#include "supervisor/verdict/layers/library_frames.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxSourceLength = 100;

/// The frames that say where: no dispatcher, and of the library frames on top only the one that was called. The user's
/// innermost frame is always among them.
void add_native(std::string verb, const Stack& frames, std::size_t most, Words& lines,
                std::optional<Frame> users = std::nullopt) {
  Stack shown;
  const auto own = std::find_if(frames.begin(), frames.end(), [](const Frame& frame) {
    return !is_library_frame(frame) && !is_dispatcher_frame(frame);
  });
  if (own != frames.begin() && verb == "in" && !is_dispatcher_frame(*std::prev(own))) shown.push_back(*std::prev(own));
  for (auto frame = own; frame != frames.end() && shown.size() < most; ++frame) {
    if (!is_dispatcher_frame(*frame) && !is_library_frame(*frame) && frame->function != "_start" &&
        !frame->function.starts_with("at::TensorIteratorBase::"))
      shown.push_back(*frame);
  }
  if (shown.empty() && !frames.empty()) shown.push_back(frames[0]);
  if (const auto found = std::ranges::find_if(frames, is_users_native_frame); found != frames.end()) users = *found;
  if (users && std::ranges::count(shown, *users) == 0) shown.push_back(*users);
  for (const Frame& frame : shown) {
    const std::string where = frame.file.empty() ? frame.module : fmt::format("{}:{}", frame.file, frame.line);
    lines.push_back(fmt::format("{} {}  ({})", std::exchange(verb, "  from"), frame.function, where));
  }
}

bool is_growth(const Finding& finding) { return is_about_growth(finding) || is_about_peak(finding); }

/// The user's own frames, or where no frame says more the innermost.
void add_python(std::string verb, const Stack& frames, std::size_t most, Words& lines) {
  Stack shown;
  std::copy_if(frames.begin(), frames.end(), std::back_inserter(shown), is_users_python_frame);
  if (shown.empty() && (verb != "at" || library_frames_of(frames).innermost.empty())) shown = frames;
  shown.resize(std::min(shown.size(), most));
  for (const Frame& frame : shown) {
    lines.push_back(
        fmt::format("{} {}  {}", std::exchange(verb, "  from"), line_of(frame, from_here(frame.file)),
                    frame.source.empty() ? "in " + frame.function : abbreviate(frame.source, kMaxSourceLength)));
  }
}

void add_library(const Stack& frames, Words& lines) {
  const LibraryFrames library = library_frames_of(frames);
  for (const Frame& frame : library.innermost)
    lines.push_back((&frame == library.innermost.data() ? "inside " : "  from ") + describe_library_frame(frame));
  if (!library.callers.empty()) lines.push_back("  from " + join(library.callers, ", "));
}

/// Where Python has a line, how LibTorch, NumPy or Python itself came to allocate says nothing.
bool has_telling_native_frames(const Finding& finding) {
  return !is_growth(finding) || !finding.program || finding.program->python_stack.empty() ||
         (finding.holder && finding.holder->kind == HoldingKind::native) ||
         std::ranges::any_of(finding.stack, is_extension_frame);
}

bool says_more(const Stack& native, const Stack& python) {
  return python.empty() || !std::ranges::all_of(native, [](const Frame& one) {
           return is_library_frame(one) || is_dispatcher_frame(one);
         });
}

std::string describe_tensor(const Finding& finding, const ProgramPlace& place) {
  Words parts{place.variable, describe_elements(place.elements)};
  std::erase(parts, "");
  return (finding.buffer && finding.buffer->name == "ndarray" ? "array " : "tensor ") + join(parts, ", ");
}

}  // namespace

std::string describe_elements(const Elements& elements) {
  if (elements.dtype.empty()) return "";
  return elements.shape.empty() ? elements.dtype + " scalar"
                                : fmt::format("{} {}", elements.dtype, fmt::join(elements.shape, "x"));
}

std::string describe_library_frame(const Frame& frame) {
  constexpr std::size_t kMostLibrarySourceLength = 60;
  return std::string(trim(fmt::format("{} in {}  {}", line_of(frame, from_here(frame.file)), frame.function,
                                      abbreviate(frame.source, kMostLibrarySourceLength))));
}

std::string from_here(const std::string& path) {
  if (const std::string_view in_package = path_among_packages(path); path.ends_with(".py") && !in_package.empty())
    return std::string(in_package);
  if (is_of_standard_library(path)) return path.substr(path.rfind("python3."));
  std::error_code ignored;
  const std::string here = std::filesystem::current_path(ignored).string() + "/";
  return path.starts_with(here) ? path.substr(here.size()) : path;
}

std::string repeats_of(const Finding& finding) {
  const char* in_program = is_growth(finding) ? "processes" : "times";
  return finding.count > 1 ? fmt::format(" [{} {}]", finding.count, finding.program ? in_program : "cases") : "";
}

Words finding_lines(const Finding& finding) {
  const ProgramPlace place = finding.program.value_or(ProgramPlace{});
  Words lines;
  if (const std::optional<Holder>& holder = finding.holder; holder && holder->kind != HoldingKind::native) {
    lines.push_back("held by " + describe_holder(*holder) +
                    (holder->entries != 0 ? fmt::format("  ({} entries or more)", holder->entries) : ""));
    if (!holder->other_path.empty()) lines.push_back("  and by " + holder->other_path);
  }
  add_python("at", place.python_stack, 3, lines);
  add_library(place.python_stack, lines);
  if (!place.variable.empty() || !place.elements.dtype.empty()) lines.push_back(describe_tensor(finding, place));
  if (!place.tests.empty()) lines.push_back("test " + first_few(place.tests, 3));
  if (!place.rank.empty()) lines.push_back("rank " + place.rank);
  if (finding.program && !finding.operator_name.empty()) lines.push_back("operator " + finding.operator_name);
  if (has_telling_native_frames(finding))
    add_native(is_growth(finding) ? "allocated in" : "in", finding.stack, finding.program ? 3 : 4, lines, place.caller);
  add_python("allocated at", place.python_allocated_at, 1, lines);
  if (says_more(finding.allocated_at, place.python_allocated_at))
    add_native("allocated in", finding.allocated_at, place.python_allocated_at.empty() ? 2 : 1, lines);
  const std::string freed = finding.buffer && finding.buffer->name == "mapping" ? "unmapped" : "freed";
  add_python(freed + " at", place.python_freed_at, 1, lines);
  if (says_more(finding.freed_at, place.python_freed_at))
    add_native(freed + " in", finding.freed_at, place.python_freed_at.empty() ? 2 : 1, lines);
  if (!place.test_command.empty()) lines.push_back("only that test: " + place.test_command);
  if (!finding.reproduce.empty()) lines.push_back("as one call: " + finding.reproduce);
  return lines;
}

}  // namespace memprobe
