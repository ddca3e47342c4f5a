#include "supervisor/detectors/compute_sanitizer/sanitizer_log.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/function_names.h"
#include "common/base/numbers.h"
#include "common/base/text.h"
#include "memprobe/request.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

constexpr std::string_view kPrefix = "=========";
constexpr auto kNowhere = std::string_view::npos;

/// A headline and its indented details, without the prefix.
struct Record {
  std::string headline;
  Words details;
};

bool has(std::string_view text, std::string_view part) { return text.find(part) != kNowhere; }

std::string_view after(std::string_view text, std::string_view marker) {
  const auto at = text.find(marker);
  return at == kNowhere ? std::string_view() : text.substr(at + marker.size());
}

/// The number that follows `marker`: decimal with thousands commas, or hexadecimal.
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

/// Takes `FILE:LINE` off the front of the text.
std::string_view take_position(std::string_view text, Frame& frame) {
  const auto colon = text.find(':');
  const auto end = colon == kNowhere ? colon : std::min(text.find_first_not_of("0123456789", colon + 1), text.size());
  if (colon == kNowhere || end == colon + 1) return text;
  frame.file = text.substr(0, colon);
  frame.line = static_cast<int>(read_integer(text.substr(colon + 1, end - colon - 1)).value_or(0));
  return text.substr(std::min(end + 1, text.size()));
}

/// `0xOFF in FILE:LINE:FUNCTION` up to CUDA 12.2; `FUNCTION+0xOFF in FILE:LINE` after. The position may be missing.
Frame device_frame(std::string_view text) {
  Frame frame{.module = "device"};
  text = trim(text);
  if (text.starts_with("0x")) {
    text = take_position(after(text, " in "), frame);
  } else if (const auto offset = std::min(text.rfind("+0x"), text.rfind(":0x")); offset != kNowhere) {
    take_position(after(text.substr(offset), " in "), frame);
    text = text.substr(0, offset);
  } else {
    text = take_position(text.substr(0, text.rfind(" [0x")), frame);
  }
  frame.function = text.empty() ? "an unnamed kernel" : shorten_function(std::string(text), false);
  return frame;
}

/// `FUNCTION [0xOFF] in MODULE`, where an older layout has the module on the next line.
Frame host_frame(std::string_view text, std::string_view next_line) {
  const auto offset = text.rfind("[0x");
  std::string_view module = offset == kNowhere ? "" : after(text.substr(offset), " in ");
  if (module.empty() && next_line.starts_with("in ")) module = next_line.substr(3);
  Frame frame{.module = std::string(module.substr(module.rfind('/') + 1))};
  std::string_view function = trim(text.substr(0, offset));
  if (const auto in = function.rfind(" in "); in != kNowhere) {
    take_position(function.substr(in + 4), frame);
    function = function.substr(0, in);
  }
  frame.function = shorten_function(std::string(function), false);
  return frame;
}

Stack stack_of(const Record& record) {
  Stack stack;
  if (const auto racer = after(record.headline, " access at "); !racer.empty()) stack.push_back(device_frame(racer));
  for (std::size_t i = 0; i < record.details.size(); ++i) {
    const std::string_view line = record.details[i];
    if (line.starts_with("at ")) stack.push_back(device_frame(line.substr(3)));
    if (stack.empty() && has(line, " Thread (")) stack.push_back(device_frame(after(line, ") at ")));
    if (line.starts_with("Device Frame:")) stack.push_back(device_frame(after(line, ":")));
    if (!line.starts_with("Host Frame:")) continue;
    Frame frame = host_frame(after(line, ":"), i + 1 < record.details.size() ? record.details[i + 1] : "");
    if (frame.module.starts_with("adapter-") || frame.module == "memprobe-worker") break;
    if (!frame.function.empty()) stack.push_back(std::move(frame));
  }
  return stack;
}

std::optional<FindingKind> kind_of(const Record& record, std::string_view details) {
  const std::string headline = lowercase(record.headline);
  if (has(headline, "invalid __") || headline.starts_with("out-of-range")) {
    if (has(details, "is misaligned")) return FindingKind::misaligned;
    return has(headline, " read ") ? FindingKind::out_of_bounds_read : FindingKind::out_of_bounds_write;
  }
  if (headline.starts_with("use-after-free")) return FindingKind::use_after_free;
  if (headline.starts_with("malloc/free error")) return FindingKind::invalid_free;
  if (headline.starts_with("uninitialized") || has(details, "Uninitialized access")) return FindingKind::uninitialized;
  if (has(headline, "race reported") || has(headline, "hazard detected") || headline.starts_with("barrier error"))
    return FindingKind::race;
  if (headline.starts_with("leaked")) return FindingKind::leak;
  if (headline.starts_with("program hit") || has(details, "by thread (")) return FindingKind::device_error;
  return std::nullopt;
}

Finding finding_of(const Record& record, FindingKind kind, const std::string& details, const BlockNames& names) {
  Finding finding{.kind = kind,
                  .message = record.headline.substr(0, record.headline.find(" access at ")),
                  .stack = stack_of(record)};
  if (has(record.headline, " access at ")) {
    const std::string other = record.details.empty() ? "" : record.details[0];
    finding.message += fmt::format(" access {} access", other.substr(0, other.find(" access at ")));
  }
  std::optional<std::int64_t> address;
  for (const char* marker : {"Address ", "Access to ", "Access at "})
    address = address ? address : number_after(details, marker);
  const auto start = number_after(details, "allocation at ");
  const auto size = number_after(after(details, "allocation at "), "of size ");
  if (address && start && size) {
    const auto name = names.find(static_cast<std::uint64_t>(*start));
    finding.buffer = named_buffer(name == names.end() ? NamedBlock{.name = "temporary"} : name->second,
                                  static_cast<std::uint64_t>(*size), *address - *start);
    finding.message += ", " + position_in(*finding.buffer);
  } else if (address) {
    finding.message += fmt::format(", at {:#x}", *address);
  }
  if (const auto thread = after(details, "by thread "); !thread.empty()) {
    finding.message += fmt::format(", by thread {}", thread.substr(0, thread.find(" \n")));
  }
  return finding;
}

/// Lines about the run as a whole. Whether the worker ended well is for the worker to say.
bool take_status_line(const std::string& headline, SanitizerLog& log, std::int64_t& errors) {
  if (has(headline, "SUMMARY:")) {
    if (headline.starts_with("LEAK") || has(headline, "not printed")) return true;
    const auto count = number_after(headline, "SUMMARY: ");
    log.has_summary = log.has_summary || (count && (has(headline, " error") || has(headline, " hazard")));
    errors = std::max(errors, count.value_or(0));
    return true;
  }
  const bool unattached = has(headline, "before first instrumented API call") ||
                          has(headline, "No attachable process") || has(headline, "Device not supported");
  log.never_attached = log.never_attached || unattached;
  return unattached || headline == "COMPUTE-SANITIZER" || has(headline, "didn't terminate successfully") ||
         has(headline, "Target application returned an error");
}

}  // namespace

SanitizerLog parse_sanitizer_log(std::string_view text, const BlockNames& buffer_names) {
  SanitizerLog log;
  std::int64_t errors = 0;
  std::int64_t proofs = 0;
  std::map<std::string, std::size_t> position_of;
  std::vector<std::uint64_t> repeats;
  for (const Record& record : records_of(text, log.unexplained)) {
    if (take_status_line(record.headline, log, errors)) continue;
    const std::string details = join(record.details, " \n") + " \n";
    const auto kind = kind_of(record, details);
    if (!kind) {
      log.unexplained += record.headline + "\n" + details;
    } else if (has(record.headline + details, kProofKernelPrefix)) {
      ++proofs;
    } else {
      Finding finding = finding_of(record, *kind, details, buffer_names);
      const Frame top = finding.stack.empty() ? Frame{} : finding.stack[0];
      const auto [entry, is_new] = position_of.try_emplace(
          fmt::format("{} {} {}", static_cast<int>(*kind), top.function, top.line), repeats.size());
      if (is_new) log.findings.push_back(std::move(finding));
      repeats.resize(log.findings.size());
      repeats[entry->second] += is_new ? 0 : 1;
    }
  }
  for (std::size_t i = 0; i < repeats.size(); ++i) {
    if (repeats[i] != 0)
      log.findings[i].message += fmt::format(", and in {} like it", counted(repeats[i], "more report"));
  }
  log.saw_proof = proofs > 0;
  if (log.findings.empty() && errors > proofs)
    log.unexplained += fmt::format("the summary counts {} errors, and the log shows {}\n", errors, proofs);
  return log;
}

}  // namespace memprobe
