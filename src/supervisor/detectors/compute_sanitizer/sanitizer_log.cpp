#include "supervisor/detectors/compute_sanitizer/sanitizer_log.h"

#include <fmt/format.h>

#include <algorithm>

#include "memprobe/sanitizer_tool.h"
#include "supervisor/detectors/compute_sanitizer/log_records.h"
#include "supervisor/verdict/diagnose.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace sanitizer {
namespace {

/// The tool names the nearest allocation however far away it is. Beyond this, and its own size, it is not to blame.
constexpr std::int64_t kNearBytes = 64 << 10;

std::optional<FindingKind> kind_of(const Record& record, std::string_view details) {
  const std::string headline = lowercase(record.headline);
  const auto starts = [&](const char* words) { return headline.starts_with(words); };
  if (has(headline, "potential invalid __shared__") || has(headline, "race reported") ||
      has(headline, "hazard detected") || starts("barrier error") || starts("use-before-alloc"))
    return FindingKind::race;
  if (has(headline, "invalid __") || starts("out-of-range")) {
    if (has(details, "is misaligned")) return FindingKind::misaligned;
    const bool wrote = has(headline, " write ") || has(headline, " atomic ") || has(headline, " store ");
    return wrote ? FindingKind::out_of_bounds_write : FindingKind::out_of_bounds_read;
  }
  if (starts("use-after-free")) return FindingKind::use_after_free;
  if (starts("malloc/free error") || starts("free-before-alloc")) return FindingKind::invalid_free;
  if (starts("uninitialized") || has(details, "Uninitialized access")) return FindingKind::uninitialized;
  if (starts("leaked")) return FindingKind::leak;
  if (starts("program hit") || has(details, "by thread (")) return FindingKind::device_error;
  return std::nullopt;
}

std::string wording_of(const Record& record, std::string_view details) {
  if (has(details, "Uninitialized access")) return "A copy read memory that was never written";
  if (!has(record.headline, " access at ")) return replaced(record.headline, " ? of size", " access of size");
  const std::string other = record.details.empty() ? "" : record.details[0];
  return fmt::format("{} access {} access", record.headline.substr(0, record.headline.find(" access at ")),
                     other.substr(0, other.find(" access at ")));
}

/// The allocation that the record gives, or else the named one that holds the address.
std::optional<Buffer> buffer_at(std::int64_t address, std::string_view details, const BlockNames& names) {
  const auto start = number_after(details, "allocation at ");
  const auto size = number_after(after(details, "allocation at "), "of size ");
  if (!start || !size) {
    for (const auto& [first, block] : names) {
      const std::uint64_t offset = static_cast<std::uint64_t>(address) - first;
      if (offset < block.size_bytes) return named_buffer(block, block.size_bytes, static_cast<std::int64_t>(offset));
    }
    return std::nullopt;
  }
  if (*start < 0 || *size < 0 || address < 0) return std::nullopt;
  const std::int64_t offset = address - *start;
  if ((offset < 0 ? -offset : offset - *size) > std::max(*size, kNearBytes)) return std::nullopt;
  const auto name = names.find(static_cast<std::uint64_t>(*start));
  return named_buffer(name == names.end() ? NamedBlock{.name = "temporary"} : name->second,
                      static_cast<std::uint64_t>(*size), offset);
}

Finding finding_of(const Record& record, FindingKind kind, const std::string& details, const BlockNames& names) {
  RecordStacks stacks = stacks_of(record);
  Finding finding{.kind = kind, .message = wording_of(record, details), .stack = std::move(stacks.native)};
  if (!stacks.python.empty()) finding.program = ProgramPlace{.python_stack = std::move(stacks.python)};
  std::optional<std::int64_t> address;
  for (const char* marker : {"Address ", "ccess to ", "ccess at "})
    address = address ? address : number_after(details, marker);
  finding.buffer = address ? buffer_at(*address, details, names) : std::nullopt;
  if (auto& buffer = finding.buffer) {
    // A wide access that starts inside the buffer is at fault from the buffer's end on.
    const auto size = static_cast<std::int64_t>(buffer->size_bytes.value_or(0));
    const std::int64_t room = size - std::max<std::int64_t>(buffer->offset_bytes.value_or(0), 0);
    if (has(details, "out of bounds") && has(details, "is inside") && number_after(record.headline, "of size ") > room)
      buffer->offset_bytes = size;
    finding.message += ", " + position_in(*buffer);
  } else if (address) {
    finding.message +=
        fmt::format(", at {:#x}{}", *address, has(details, "nearest") ? ", far from any allocation" : "");
  }
  if (const auto thread = after(details, "by thread "); !thread.empty())
    finding.message += fmt::format(", by thread {}", thread.substr(0, thread.find(" \n")));
  return finding;
}

/// A fault in one of PyTorch's own kernels belongs to the line that called it.
std::string cause_on_device(const Finding& finding) {
  const Frame top = finding.stack.empty() ? Frame{} : finding.stack[0];
  const bool is_shared = finding.program && (top.module != "device" || top.function.starts_with("at::"));
  return fmt::format("{} {} {} {}", static_cast<int>(finding.kind), top.function, top.line,
                     is_shared ? users_line(finding.program->python_stack) : "");
}

class LogReader {
 public:
  explicit LogReader(const BlockNames& names) : names_(names) {}

  SanitizerLog read(std::string_view text, std::int64_t earlier_reports) {
    for (const Record& record : records_of(text, log_.unexplained)) {
      if (!take_status_line(record.headline)) take_report(record);
    }
    for (std::size_t i = 0; i < repeats_.size(); ++i) {
      if (repeats_[i] != 0)
        log_.findings[i].message += fmt::format(", and in {} like it", counted(repeats_[i], "more report"));
    }
    // Each thread that fails an assert counts, and no kernel runs after them.
    if (log_.findings.empty() && !log_.saw_assert && errors_ > earlier_reports + log_.reports)
      log_.unexplained +=
          fmt::format("the summary counts {} errors, and the log shows {}\n", errors_, earlier_reports + log_.reports);
    return std::move(log_);
  }

 private:
  /// Lines about the run as a whole. Whether the program ended well is not for the tool to say.
  bool take_status_line(const std::string& headline) {
    const auto says = [&](const char* words) { return has(headline, words); };
    if (says("SUMMARY:")) {
      const auto count = number_after(headline, "SUMMARY: ");
      log_.left_out_reports = log_.left_out_reports || says("not printed");
      if (headline.starts_with("LEAK") || says("not printed")) return true;
      log_.has_summary = log_.has_summary || (count && (says(" error") || says(" hazard")));
      errors_ = std::max(errors_, count.value_or(0));
      return true;
    }
    log_.refused_device = log_.refused_device || says("Device not supported");
    return headline == "COMPUTE-SANITIZER" ||
           std::ranges::any_of(std::array{"Device not supported", "before first instrumented", "No attachable process",
                                          "didn't terminate successfully", "Target application returned an error",
                                          "clearing it before target process launch"},
                               says);
  }

  void take_report(const Record& record) {
    const std::string details = join(record.details, " \n") + " \n";
    const std::string whole = record.headline + " \n" + details;
    const auto kind = kind_of(record, details);
    const bool is_assert = has(record.headline, "Warp assert");
    if (!kind && !is_assert) return void(log_.unexplained += whole);
    ++log_.reports;
    if (is_assert) return void(log_.saw_assert = true);
    if (const auto name = after(whole, kProofKernelPrefix); !name.empty()) return take_proof(name, record, *kind);
    Finding finding = finding_of(record, *kind, details, names_);
    const auto [entry, is_new] = position_of_.try_emplace(cause_on_device(finding), repeats_.size());
    if (!is_new) return void(++repeats_[entry->second]);
    log_.findings.push_back(std::move(finding));
    repeats_.push_back(0);
  }

  /// Only the fault that was planted counts, and not just any complaint about its kernel.
  void take_proof(std::string_view name, const Record& record, FindingKind kind) {
    name = name.substr(0, name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_"));
    const bool at_barrier = has(record.headline, "Barrier");
    const char* tool = kind == FindingKind::out_of_bounds_write ? "memcheck"
                       : kind == FindingKind::uninitialized     ? "initcheck"
                       : kind == FindingKind::race              ? (at_barrier ? "synccheck" : "racecheck")
                                                                : "none";
    if (name.starts_with(tool)) log_.proofs.insert(kProofKernelPrefix + std::string(name));
  }

  const BlockNames& names_;
  SanitizerLog log_;
  std::int64_t errors_ = 0;
  std::map<std::string, std::size_t> position_of_;  ///< in the findings, by cause
  std::vector<std::uint64_t> repeats_;
};

}  // namespace
}  // namespace sanitizer

SanitizerLog parse_sanitizer_log(std::string_view text, const BlockNames& buffer_names, std::int64_t earlier_reports) {
  return sanitizer::LogReader(buffer_names).read(text, earlier_reports);
}

std::size_t end_of_record_with(std::string_view text, std::string_view words) {
  for (auto end = text.find(words); end != std::string_view::npos;) {
    const auto start = end + 1;
    end = text.find('\n', start);
    if (end != std::string_view::npos && trim(text.substr(start, end - start)) == sanitizer::kPrefix) return end + 1;
  }
  return 0;
}

}  // namespace memprobe
