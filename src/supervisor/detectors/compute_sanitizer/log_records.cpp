#include "supervisor/detectors/compute_sanitizer/log_records.h"

#include <algorithm>

#include "common/base/function_names.h"
#include "common/base/numbers.h"

namespace memprobe::sanitizer {
namespace {

constexpr auto kNowhere = std::string_view::npos;

/// Takes `FILE:LINE` off the front of the text.
std::string_view take_position(std::string_view text, Frame& frame) {
  const auto colon = text.find(':');
  const auto end = colon == kNowhere ? colon : std::min(text.find_first_not_of("0123456789", colon + 1), text.size());
  if (colon == kNowhere || end == colon + 1) return text;
  frame.file = text.substr(0, colon);
  frame.line = static_cast<int>(read_integer(text.substr(colon + 1, end - colon - 1)).value_or(0));
  return text.substr(std::min(end + 1, text.size()));
}

/// Takes ` in FILE:LINE` off the end of the text.
std::string_view take_last_position(std::string_view text, Frame& frame) {
  const auto in = text.find(" in ");
  const auto colon = text.rfind(':');
  const auto line =
      in == kNowhere || colon == kNowhere || colon < in ? std::nullopt : read_integer(text.substr(colon + 1));
  if (!line) return text;
  frame.file = text.substr(in + 4, colon - in - 4);
  frame.line = static_cast<int>(*line);
  return text.substr(0, in);
}

/// `0xOFF in FILE:LINE:FUNCTION` up to CUDA 12.2; `FUNCTION+0xOFF in FILE:LINE` after. The offset or the position may
/// be missing.
Frame device_frame(std::string_view text) {
  Frame frame{.module = "device"};
  text = trim(text);
  if (text.starts_with("0x")) {
    text = take_position(after(text, " in "), frame);
  } else {
    text = take_last_position(text.substr(0, text.ends_with(']') ? text.rfind(" [") : kNowhere), frame);
    text = text.substr(0, std::min(text.rfind("+0x"), text.rfind(":0x")));
    if (frame.file.empty()) text = take_position(text, frame);
  }
  frame.function = text.empty() ? "an unnamed kernel" : shorten_function(std::string(text), false);
  return frame;
}

/// `FUNCTION [0xOFF] in MODULE`, where an older layout has the module on the next line. Python's have no offset.
Frame host_frame(std::string_view text, std::string_view next_line) {
  const auto offset = text.rfind("[0x");
  std::string_view module = offset == kNowhere ? "" : after(text.substr(offset), " in ");
  if (module.empty() && next_line.starts_with("in ")) module = next_line.substr(3);
  Frame frame{.module = std::string(module.substr(module.rfind('/') + 1))};
  frame.function = take_last_position(trim(text.substr(0, offset)), frame);
  if (offset != kNowhere) frame.function = shorten_function(frame.function, false);
  return frame;
}

}  // namespace

std::string_view after(std::string_view text, std::string_view marker) {
  const auto at = text.find(marker);
  return at == kNowhere ? std::string_view() : text.substr(at + marker.size());
}

std::optional<std::int64_t> number_after(std::string_view text, std::string_view marker) {
  std::string word(after(text, marker).substr(0, after(text, marker).find(' ')));
  std::erase(word, ',');
  return read_integer(word);
}

std::vector<Record> records_of(std::string_view text, std::string& unexplained) {
  std::vector<Record> records;
  bool open = false;
  for (const std::string& line : split(text, '\n')) {
    if (!line.starts_with(kPrefix)) {
      if (!line.empty()) unexplained += line + "\n";
      continue;
    }
    const std::string_view content = std::string_view(line).substr(kPrefix.size());
    if (open && content.starts_with("   ")) {
      records.back().details.emplace_back(trim(content));
      continue;
    }
    open = !content.empty();
    if (open) records.push_back({std::string(trim(content)), {}});
  }
  return records;
}

RecordStacks stacks_of(const Record& record) {
  RecordStacks stacks;
  Stack& native = stacks.native;
  if (const auto racer = after(record.headline, " access at "); !racer.empty()) native.push_back(device_frame(racer));
  int backtraces = 0;  // a second one tells of an allocation
  for (std::size_t i = 0; i < record.details.size() && backtraces < 2; ++i) {
    const std::string_view line = record.details[i];
    backtraces += line.starts_with("Saved host backtrace") ? 1 : 0;
    if (line.starts_with("at ")) native.push_back(device_frame(line.substr(3)));
    if (native.empty() && has(line, " Thread (")) native.push_back(device_frame(after(line, ") at ")));
    if (line.starts_with("Device Frame:")) native.push_back(device_frame(after(line, ":")));
    if (!line.starts_with("Host Frame:")) continue;
    Frame frame = host_frame(after(line, ":"), i + 1 < record.details.size() ? record.details[i + 1] : "");
    if (frame.module.starts_with("adapter-") || frame.module == "memprobe-worker") break;
    const bool is_python = !has(line, "[0x") && frame.line != 0;
    if (!frame.function.empty()) (is_python ? stacks.python : native).push_back(std::move(frame));
  }
  return stacks;
}

}  // namespace memprobe::sanitizer
