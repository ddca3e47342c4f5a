#include "supervisor/report/finding_lines.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "supervisor/verdict/fingerprint.h"
#include "supervisor/verdict/frames.h"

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
    if (!is_dispatcher_frame(*frame) && !is_library_frame(*frame) && frame->function != "_start")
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

/// The user's own frames, or without any the innermost.
void add_python(std::string verb, const Stack& frames, std::size_t most, Words& lines) {
  Stack shown;
  std::copy_if(frames.begin(), frames.end(), std::back_inserter(shown), is_users_python_frame);
  if (shown.empty()) shown = frames;
  shown.resize(std::min(shown.size(), most));
  for (const Frame& frame : shown) {
    lines.push_back(
        fmt::format("{} {}  {}", std::exchange(verb, "  from"), line_of(frame, from_here(frame.file)),
                    frame.source.empty() ? "in " + frame.function : abbreviate(frame.source, kMaxSourceLength)));
  }
}

}  // namespace

std::string from_here(const std::string& path) {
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
    lines.push_back((holder->kind == HoldingKind::cycle ? "held by the cycle " : "held by ") + holder->path +
                    (holder->entries != 0 ? fmt::format("  ({} entries or more)", holder->entries) : ""));
    if (!holder->other_path.empty()) lines.push_back("  and by " + holder->other_path);
  }
  add_python("at", place.python_stack, 3, lines);
  if (!place.tests.empty()) lines.push_back("test " + first_few(place.tests, 3));
  if (!place.rank.empty()) lines.push_back("rank " + place.rank);
  if (finding.program && !finding.operator_name.empty()) lines.push_back("operator " + finding.operator_name);
  add_native(is_growth(finding) ? "allocated in" : "in", finding.stack, finding.program ? 3 : 4, lines, place.caller);
  add_python("allocated at", place.python_allocated_at, 1, lines);
  add_native("allocated in", finding.allocated_at, place.python_allocated_at.empty() ? 2 : 1, lines);
  const std::string freed = finding.buffer && finding.buffer->name == "mapping" ? "unmapped" : "freed";
  add_python(freed + " at", place.python_freed_at, 1, lines);
  add_native(freed + " in", finding.freed_at, place.python_freed_at.empty() ? 2 : 1, lines);
  if (!place.test_command.empty()) lines.push_back("only that test: " + place.test_command);
  if (!finding.reproduce.empty()) lines.push_back("as one call: " + finding.reproduce);
  return lines;
}

}  // namespace memprobe
