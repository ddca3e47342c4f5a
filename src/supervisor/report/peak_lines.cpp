#include "supervisor/report/peak_lines.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "common/base/numbers.h"
#include "common/base/python_files.h"
#include "supervisor/report/finding_lines.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostPeakRows = 10;
constexpr std::size_t kMostPeakSourceLength = 70;

/// The innermost Python line if that is not the user's, or without Python the function that allocated.
std::string librarys_place(const PeakSite& site) {
  if (site.python_stack.empty()) {
    const auto own = std::ranges::find_if(site.stack, is_users_native_frame);
    const Frame* frame = own != site.stack.end() ? &*own : allocating_frame(site.stack);
    return frame == nullptr
               ? ""
               : fmt::format(
                     "{} ({})", frame->function,
                     frame->file.empty() ? frame->module : fmt::format("{}:{}", from_here(frame->file), frame->line));
  }
  const Frame& frame = site.python_stack[0];
  if (is_users_python_frame(frame)) return "";
  const std::string_view in_package = path_among_packages(frame.file);
  return fmt::format("{}:{}", in_package.empty() ? frame.file : in_package, frame.line);
}

}  // namespace

std::string place_in(const Stack& stack) {
  const auto own = std::ranges::find_if(stack, is_users_python_frame);
  if (own == stack.end()) return "";
  return fmt::format("{}  {}", line_of(*own, from_here(own->file)),
                     abbreviate(std::string(trim(own->source)), kMostPeakSourceLength));
}

std::string signed_size(std::int64_t bytes) {
  return bytes == 0 ? "" : (bytes > 0 ? "+" : "-") + roughly_size(std::abs(bytes));
}

std::string PeakRow::users_place() const {
  if (std::string place = place_in(largest->python_stack); !place.empty()) return place;
  if (std::string place = librarys_place(*largest); !place.empty()) return place;
  return largest->role == Role::other ? "imports, and many small sites" : "many small sites";
}

std::string PeakRow::details() const {
  Words parts;
  const bool tensors = largest->role != Role::other;
  if (blocks > 1)
    parts.push_back((is_sampled ? "about " : "") +
                    counted(static_cast<std::size_t>(blocks), tensors ? "tensor" : "block"));
  if (!largest->dtype.empty())
    parts.push_back(fmt::format("{}{} {}", blocks > 1 ? "up to " : "", largest->dtype, fmt::join(largest->shape, "x")));
  if (const std::string place = librarys_place(*largest); !place.empty() && place != users_place())
    parts.push_back("in " + place);
  const auto most = std::ranges::max_element(bytes_by_holder, {}, [](const auto& one) { return one.second; });
  if (most != bytes_by_holder.end() && 4 * most->second >= 3 * bytes) parts.push_back("held by " + most->first);
  return join(parts, ", ");
}

std::vector<PeakRow> peak_rows(const Peak& peak) {
  std::map<std::tuple<Role, std::string, std::string>, std::size_t> positions;
  std::vector<PeakRow> rows;
  for (const PeakSite& site : peak.sites) {
    const auto [entry, is_new] =
        positions.try_emplace({site.role, users_line(site.python_stack), librarys_place(site)}, rows.size());
    PeakRow& row = is_new ? rows.emplace_back(PeakRow{.largest = &site}) : rows[entry->second];
    row.bytes += site.bytes;
    row.change_bytes += site.change_bytes.value_or(0);
    row.blocks += site.blocks;
    row.is_sampled = row.is_sampled || site.is_sampled;
    if (site.bytes * row.largest->blocks > row.largest->bytes * site.blocks) row.largest = &site;
    if (const std::optional<Holder>& holder = site.holder; holder && holder->kind != HoldingKind::native)
      row.bytes_by_holder[holder->path + (holder->other_path.empty() ? "" : " and " + holder->other_path)] +=
          site.bytes;
  }
  std::ranges::stable_sort(rows, std::greater(),
                           [](const PeakRow& row) { return std::pair(std::abs(row.change_bytes), row.bytes); });
  return rows;
}

std::string describe_peak(const Peak& peak, std::string_view title) {
  std::string text =
      fmt::format("{} {} live{} at {:.3g} s in {}", title, roughly_size(peak.live_bytes),
                  peak.gpu ? fmt::format(" on cuda:{}", *peak.gpu) : "", peak.seconds, peak.processes.at(0).name);
  if (peak.baseline_bytes) text += fmt::format(", where the baseline has {}", roughly_size(*peak.baseline_bytes));
  const std::string place = place_in(peak.python_stack);
  return place.empty() ? text : text + ", at " + place;
}

std::string advice_of(const Saving& saving) {
  const auto own = std::ranges::find_if(saving.python_stack, is_users_python_frame);
  const Frame frame =
      own != saving.python_stack.end() ? *own : (saving.python_stack.empty() ? Frame() : saving.python_stack[0]);
  const std::string line = frame.file.empty() ? "native code" : line_of(frame, from_here(frame.file));
  const Holder holder = saving.holder.value_or(Holder{.path = "something"});
  switch (saving.kind) {
    case SavingKind::no_grad:
      return fmt::format("no backward pass uses the graph that is built {}, so build it under torch.no_grad()",
                         saving.last_line > frame.line && frame == saving.python_stack[0]
                             ? fmt::format("from {} to line {}", line, saving.last_line)
                             : "at " + line);
    case SavingKind::view:
      return fmt::format("{} uses {:.2g}% of the storage from {}, so keep a .clone() instead, or an array's .copy()",
                         holder.path, 100 * holder.used_share, line);
    case SavingKind::cycle:
      return fmt::format(
          "what {} made is garbage in the cycle {}, so break that, or call gc.collect() once it is dropped", line,
          holder.path);
    case SavingKind::traceback:
      if (holder.path.starts_with("sys.last_"))
        return fmt::format(
            "the traceback of the last error, sys.last_traceback, keeps what {} made, so replace it, as by running 1/0",
            line);
      return fmt::format(
          "{} is an exception that keeps what {} made, so store only its text, and go on outside the except block",
          holder.path.substr(0, holder.path.find(".__")), line);
    case SavingKind::idle: break;
  }
  const char* change = saving.needs_none ? "set it to None" : "del it";
  if (saving.is_before)
    return fmt::format("{} is not read again from {} on, so {} before that line", saving.variable, line, change);
  return fmt::format("{} is not read again after {}, so {} there", saving.variable, line, change);
}

std::vector<const Peak*> peaks_of(const Result& result) {
  std::vector<const Peak*> peaks;
  if (result.peak) peaks.push_back(&*result.peak);
  for (const Peak& peak : result.device_peaks) peaks.push_back(&peak);
  return peaks;
}

Words describe_savings(const Peak& peak) {
  Words lines;
  for (const Saving& saving : peak.savings)
    lines.push_back(fmt::format("to lower it by {}: {}", roughly_size(saving.bytes), advice_of(saving)));
  return lines;
}

Words peak_lines(const Peak& peak, std::string_view title) {
  Words roles;
  for (std::size_t role = 0; role < peak.roles.size(); ++role) {
    if (100 * peak.roles[role] >= peak.live_bytes)
      roles.push_back(fmt::format("{} {}", kRoleNames.at(role), roughly_size(peak.roles[role])));
  }
  Words lines{describe_peak(peak, title), "by role: " + join(roles, ", ")};
  const std::vector<PeakRow> rows = peak_rows(peak);
  for (std::size_t i = 0; i < std::min(rows.size(), kMostPeakRows); ++i) {
    const PeakRow& row = rows[i];
    if (row.change_bytes == 0 && 100 * row.bytes < peak.live_bytes) break;
    const std::string start = fmt::format(
        "{}{:>10}  {:11}  ", peak.baseline_bytes ? fmt::format("{:>11}", signed_size(row.change_bytes)) : "",
        row.bytes == 0 ? "gone" : roughly_size(row.bytes), kRoleNames.at(static_cast<std::size_t>(row.largest->role)));
    lines.push_back(start + row.users_place());
    if (!row.details().empty()) lines.push_back(std::string(start.size() + 2, ' ') + row.details());
  }
  return lines;
}

}  // namespace memprobe
