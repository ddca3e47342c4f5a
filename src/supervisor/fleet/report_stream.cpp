#include "supervisor/fleet/report_stream.h"

#include <algorithm>
#include <cctype>

#include "common/base/errors.h"

namespace memprobe {
namespace {

/// srun breaks longer lines, and labels each piece.
constexpr std::size_t kSrunLineBytes = 1000;

constexpr std::string_view kReportStart = "{\"schema\":";

std::string_view unindented(std::string_view text) {
  std::size_t start = 0;
  while (start < text.size() && (text[start] == ' ' || text[start] == '\t' || text[start] == '\r')) ++start;
  return text.substr(start);
}

bool starts_object(std::string_view text) {
  if (!text.starts_with('{')) return false;
  text = unindented(text.substr(1));
  return text.empty() || text[0] == '"';
}

/// Whether a line inside an indented object is part of it, and not a log line that came between.
bool looks_like_json(std::string_view text) {
  if (text.empty() || text[0] == '"' || text[0] == '{') return true;
  if (text[0] == '}' || text[0] == ']') return true;
  const std::string_view value = text.substr(0, text.size() - (text.ends_with(',') ? 1 : 0));
  return value == "true" || value == "false" || value == "null" || value == "[" || value == "[]" ||
         value.find_first_not_of("0123456789+-.eE") == std::string_view::npos;
}

}  // namespace

void ReportStream::limit_size(const std::string& text) {
  if (text.size() > kMaxObjectBytes)
    throw CannotCheck("it holds a report or a line of more than 1 GiB, which is the limit");
}

void ReportStream::feed(std::string_view bytes) {
  for (auto end = bytes.find('\n'); end != std::string_view::npos; end = bytes.find('\n')) {
    take_line(partial_line_.empty() ? bytes.substr(0, end) : std::string_view(partial_line_.append(bytes, 0, end)));
    partial_line_.clear();
    bytes.remove_prefix(end + 1);
  }
  limit_size(partial_line_ += bytes);
}

void ReportStream::finish() {
  feed("\n");
  for (auto& entry : tasks_) {
    while (entry.second.depth > 0) cut(entry.second);
  }
}

void ReportStream::take_line(std::string_view line) {
  ++line_number_;
  if (line.ends_with('\r')) line.remove_suffix(1);
  if (line.starts_with("\xef\xbb\xbf")) line.remove_prefix(3);
  const std::string_view bare = unindented(line);
  const auto in_label = [](unsigned char c) { return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_'; };
  const auto length = static_cast<std::size_t>(std::find_if_not(bare.begin(), bare.end(), in_label) - bare.begin());
  const bool labelled = length > 0 && (bare.substr(length).starts_with(": ") || bare.substr(length) == ":");
  const std::string_view label = labelled ? bare.substr(0, length) : "";
  auto task = tasks_.find(label);
  if (task == tasks_.end()) task = tasks_.emplace(label, Task{.where = {std::string(label)}}).first;
  const std::string_view content = labelled ? bare.substr(std::min(length + 2, bare.size())) : line;
  take_content(task->second, content);
  task->second.continues = labelled && content.size() >= kSrunLineBytes && task->second.depth > 0;
  if (task->second.in_string && !task->second.continues) cut(task->second);
}

void ReportStream::take_content(Task& task, std::string_view content) {
  if (task.depth > 0 && !task.continues) {
    // What is nested is indented, so a brace in the first column starts the next report.
    while (task.depth > 0 && starts_object(content)) cut(task);
    content = unindented(content);
    if (task.depth > 0 && !looks_like_json(content)) return leftovers_.add(content, line_number_);
  }
  while (!content.empty()) {
    if (task.depth == 0) content = seek_object(task, content);
    content = scan(task, content);
  }
}

std::string_view ReportStream::seek_object(Task& task, std::string_view content) {
  const bool indented = content[0] == ' ' || content[0] == '\t';
  content = unindented(content);
  if (task.orphaned && indented) return {};
  task.orphaned = indented && (content.starts_with("\"schema\":") || content.starts_with("\"results\": ["));
  task.where.line = line_number_;
  if (task.orphaned) on_cut_("", task.where);
  if (content == "{{" || (content.starts_with('{') && content.substr(1).starts_with(kReportStart))) {
    on_cut_("", task.where);  // a report that was cut after its first byte
    content.remove_prefix(1);
  }
  // A log line that lacks its line end has the next report glued to it.
  const std::size_t start = starts_object(content) ? 0 : std::min(content.find(kReportStart), content.size());
  if (!task.orphaned) leftovers_.add(content.substr(0, start), line_number_);
  return content.substr(start);
}

std::string_view ReportStream::scan(Task& task, std::string_view content) {
  for (std::size_t i = 0; i < content.size(); ++i) {
    const char c = content[i];
    if (task.in_string) {
      task.in_string = task.escaped || c != '"';
      task.escaped = !task.escaped && c == '\\';
    } else if (c == '"') {
      task.in_string = true;
    } else if (c == '{') {
      ++task.depth;
    } else if (c == '}' && --task.depth == 0) {
      on_object_(task.text.append(content, 0, i + 1), task.where);
      task.text = {};
      return content.substr(i + 1);
    }
  }
  limit_size(task.text += content);
  return {};
}

/// A file that stops in the middle of a line has the next report glued to it, and that one is saved.
void ReportStream::cut(Task& task) {
  const std::string text = std::move(task.text);
  auto next = text.find(kReportStart, 1);
  if (next == std::string::npos) next = task.in_string && text.ends_with('{') ? text.size() - 1 : text.size();
  on_cut_(std::string_view(text).substr(0, next), task.where);
  task = {.where = task.where, .orphaned = true};
  take_content(task, std::string_view(text).substr(next));
}

}  // namespace memprobe
