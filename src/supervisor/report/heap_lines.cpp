#include "supervisor/report/heap_lines.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/numbers.h"
#include "supervisor/report/peak/peak_lines.h"
#include "supervisor/verdict/holders/heap_rows.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostHolderRows = 12;
/// A row is shown from this share of its device's on, and has much from the second.
constexpr double kLeastShownShare = 0.005;
constexpr double kLargeShare = 0.1;
constexpr std::int64_t kLeastLeftOutBytes = 1 << 20;
constexpr std::int64_t kLeastLargeBytes = 16 << 20;

std::map<std::string, double> bytes_by_device(const std::vector<HeapHolder>& holders) {
  std::map<std::string, double> bytes;
  for (const HeapHolder& row : holders) bytes[row.device] += static_cast<double>(row.weight());
  return bytes;
}

/// Whether each large holder of one is about as large in the other.
bool has_holders_of(const Heap& heap, const Heap& other) {
  constexpr double kLeastRatio = 0.67;
  const auto bytes_in = [](const Heap& where, const HeapHolder& row) {
    double bytes = 0;
    for (const HeapHolder& one : where.holders)
      bytes += one.holder.container == row.holder.container ? static_cast<double>(one.amount.bytes) : 0;
    return bytes;
  };
  const std::map<std::string, double> all = bytes_by_device(other.holders);
  return std::ranges::all_of(other.holders, [&](const HeapHolder& row) {
    const bool is_passing = row.sort == HolderSort::running_code || row.holder.is_of_library_call;
    return (is_passing && row.amount.bytes < kLeastLargeBytes) ||
           static_cast<double>(row.weight()) < kLargeShare * all.at(row.device) ||
           bytes_in(heap, row) >= kLeastRatio * bytes_in(other, row);
  });
}

bool are_alike(const Result& one, const Result& other) {
  const auto container_of = [](const Finding& finding) { return finding.holder.value_or(Holder()).container; };
  return one.params.value("parent_pid", 0) == other.params.value("parent_pid", 0) && one.status == other.status &&
         one.notes.size() == other.notes.size() &&
         std::ranges::is_permutation(one.findings, other.findings, {}, container_of, container_of) && one.heap &&
         other.heap && has_holders_of(*one.heap, *other.heap) && has_holders_of(*other.heap, *one.heap);
}

}  // namespace

std::string what_is_held(const HeapHolder& row) {
  const std::string what = row.role < Role::tensors ? kRoleNames.at(static_cast<std::size_t>(row.role))
                                                    : kContentNames.at(static_cast<std::size_t>(row.content));
  return row.device == "cpu" ? what : what + " on " + row.device;
}

std::string name_in(const HeapHolder& row) {
  return (row.holder.kind == HoldingKind::cycle ? "garbage in " : "") + describe_holder(row.holder);
}

std::string details_of(const HeapHolder& row) {
  const HeldAmount& amount = row.amount;
  Words parts;
  const auto add_share = [&](std::int64_t bytes, const char* what) {
    if (bytes > 0 && 10 * bytes >= amount.bytes)
      parts.push_back(100 * bytes >= 99 * amount.bytes ? what : fmt::format("{} {}", roughly_size(bytes), what));
  };
  if (row.holder.entries > 1)
    parts.push_back(row.most_entries != 0 ? fmt::format("{} of {} entries", row.holder.entries, row.most_entries)
                                          : counted(row.holder.entries, "entry", "entries"));
  if (amount.count > 1 && amount.count != row.holder.entries)
    parts.push_back(
        counted(static_cast<std::uint64_t>(amount.count), row.content == Content::arrays ? "array" : "tensor"));
  add_share(amount.mapped_bytes, "mapped from a file");
  add_share(amount.absent_bytes, "not resident");
  add_share(amount.shared_bytes, "shared with other processes");
  return join(parts, ", ");
}

std::vector<HolderLine> holder_lines(const std::vector<HeapHolder>& holders) {
  const std::map<std::string, double> all = bytes_by_device(holders);
  const bool has_changes =
      std::ranges::any_of(holders, [](const HeapHolder& one) { return one.change_bytes.has_value(); });
  std::vector<const HeapHolder*> shown;
  std::size_t width = 0;
  std::int64_t left_out_bytes = 0;
  for (const HeapHolder& row : holders) {
    const auto weight = static_cast<double>(std::max(row.weight(), 10 * std::abs(row.change_bytes.value_or(0))));
    const bool is_small = weight < kLeastShownShare * all.at(row.device);
    if (is_small || (shown.size() >= kMostHolderRows && row.sort != HolderSort::small_ones)) {
      left_out_bytes += row.weight();
      continue;
    }
    shown.push_back(&row);
    width = std::max(width, what_is_held(row).size());
  }
  std::vector<HolderLine> lines;
  for (const HeapHolder* row : shown) {
    const std::string start = fmt::format(
        "{}{:>10}  {:{}}  ", has_changes ? fmt::format("{:>11}", signed_size(row->change_bytes.value_or(0))) : "",
        row->amount.bytes == 0 ? "gone" : roughly_size(row->amount.bytes), what_is_held(*row), width);
    const bool is_given = std::ranges::count(lines, advice_for(*row), &HolderLine::advice) != 0;
    lines.push_back({start, name_in(*row) + (details_of(*row).empty() ? "" : "  (" + details_of(*row) + ")"),
                     is_given ? "" : advice_for(*row)});
  }
  if (left_out_bytes >= kLeastLeftOutBytes && !lines.empty())
    lines.push_back({fmt::format("{:>{}}  {:{}}  ", roughly_size(left_out_bytes), has_changes ? 21 : 10, "", width),
                     counted(holders.size() - shown.size(), "smaller holder") + ", which --json lists"});
  return lines;
}

std::vector<HolderLine> lines_on_the_end(const Peak& peak) {
  std::vector<HeapHolder> rows = peak.held_at_end.value_or(std::vector<HeapHolder>());
  std::erase_if(rows, [&](const HeapHolder& row) {
    const bool is_unseen =
        row.sort == HolderSort::cache || row.sort == HolderSort::library || row.holder.kind == HoldingKind::cycle;
    return !is_unseen || row.amount.live_bytes() < kLeastLargeBytes ||
           static_cast<double>(row.amount.live_bytes()) < kLargeShare * static_cast<double>(peak.live_bytes);
  });
  return holder_lines(rows);
}

std::string describe_inspected_job(const Result& result) {
  const auto processes = result.metrics.value("processes", std::uint64_t{0});
  if (result.probe != "inspect" || processes < 2) return "";
  return fmt::format("the job takes {} in {} processes, with a shared page counted once and without files",
                     roughly_size(result.metrics.value("job_bytes", std::int64_t{0})), processes);
}

std::vector<std::vector<const Result*>> alike_processes(const std::vector<const Result*>& results) {
  std::vector<std::vector<const Result*>> groups;
  for (const Result* result : results) {
    const auto group = std::ranges::find_if(groups, [&](const auto& one) { return are_alike(*one[0], *result); });
    (group != groups.end() ? *group : groups.emplace_back()).push_back(result);
  }
  return groups;
}

}  // namespace memprobe
