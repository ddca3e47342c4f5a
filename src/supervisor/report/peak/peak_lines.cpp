#include "supervisor/report/peak/peak_lines.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "common/base/numbers.h"
#include "supervisor/report/finding_lines.h"
#include "supervisor/verdict/frames.h"
#include "supervisor/verdict/holders/holders.h"

namespace memprobe {
namespace {

/// With what lies around them, these fill one screen.
constexpr std::size_t kMostPeakRows = 6;
constexpr std::size_t kMostWholeRows = 3;

std::string moment_in_words(const Peak& peak) {
  constexpr std::array kMoments{"", "while loading", "in the forward pass", "in the backward pass",
                                "in the optimizer's update"};
  const std::string moment = kMoments.at(static_cast<std::size_t>(peak.phase));
  if (moment.empty()) return "";
  if (peak.step == 0) return moment + ", ";
  if (peak.phase == Phase::loading) return fmt::format("while loading, in or after step {}, ", peak.step);
  return fmt::format("{} of step {}, ", moment, peak.step);
}

}  // namespace

std::string signed_size(std::int64_t bytes) {
  return bytes == 0 ? "" : (bytes > 0 ? "+" : "-") + roughly_size(std::abs(bytes));
}

std::string describe_peak(const Peak& peak, std::string_view title) {
  std::string text =
      fmt::format("{} {} live{} {}at {:.3g} s in {}", title, roughly_size(peak.live_bytes),
                  peak.gpu ? " on " + *peak.gpu : "", moment_in_words(peak), peak.seconds, peak.processes.at(0).name);
  if (peak.baseline_bytes) text += fmt::format(", where the baseline has {}", roughly_size(*peak.baseline_bytes));
  const std::string place = place_in(peak.python_stack);
  return place.empty() ? text : text + ", at " + place;
}

std::string advice_of(const Saving& saving) {
  if (!saving.saved_advice.empty()) return saving.saved_advice;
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
      return fmt::format("what {} made is garbage in {}, so break that, or call gc.collect() once it is dropped", line,
                         describe_holder(holder));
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

std::string advice_of(const Tradeoff& tradeoff) {
  if (!tradeoff.saved_advice.empty()) return tradeoff.saved_advice;
  return fmt::format("for about {} less{}{}, at the cost of {}: {}", roughly_size(tradeoff.bytes),
                     tradeoff.figure.empty() ? "" : " ", tradeoff.figure, tradeoff.cost, tradeoff.change);
}

Words describe_advice(const Peak& peak) {
  Words lines;
  for (const Saving& saving : peak.savings)
    lines.push_back(fmt::format("to lower it by {}: {}", roughly_size(saving.bytes), advice_of(saving)));
  for (const Tradeoff& tradeoff : peak.tradeoffs) lines.push_back(advice_of(tradeoff));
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
  std::string last_callers;
  for (std::size_t i = 0; i < std::min(rows.size(), kMostPeakRows); ++i) {
    const PeakRow& row = rows[i];
    if (row.change_bytes == 0 && 100 * row.bytes < peak.live_bytes) break;
    const std::string start = fmt::format(
        "{}{:>10}  {:11}  ", peak.baseline_bytes ? fmt::format("{:>11}", signed_size(row.change_bytes)) : "",
        row.bytes == 0 ? "gone" : roughly_size(row.bytes), kRoleNames.at(static_cast<std::size_t>(row.largest->role)));
    Words own = row.lines();
    if (own.size() > 2 && (i >= kMostWholeRows || own.back() == std::exchange(last_callers, own.back())))
      own.pop_back();
    for (const std::string& text : own)
      lines.push_back((&text == own.data() ? start : std::string(start.size() + 2, ' ')) + text);
  }
  return lines;
}

}  // namespace memprobe
