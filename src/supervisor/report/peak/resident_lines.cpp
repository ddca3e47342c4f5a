#include "supervisor/report/peak/resident_lines.h"

#include <fmt/format.h>

#include "common/base/numbers.h"
#include "supervisor/report/finding_lines.h"
#include "supervisor/report/peak/peak_lines.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostNamed = 4;
constexpr std::int64_t kLeastShownBytes = 1 << 20;

std::string parts_of(const ResidentAccount& account, const std::string& live) {
  Words parts{live};
  for (const auto& [bytes, what] : {std::pair(account.file_bytes, "of files such as code"),
                                    {account.static_bytes, "of static data"},
                                    {account.allocator_bytes, "that malloc kept free"},
                                    {account.unexplained_bytes, "that is unexplained"}}) {
    if (bytes >= kLeastShownBytes) parts.push_back(fmt::format("{} {}", roughly_size(bytes), what));
  }
  if (account.untouched_bytes >= kLeastShownBytes)
    parts.push_back(
        fmt::format("less {} that was live and had not been touched", roughly_size(account.untouched_bytes)));
  return join(parts, ", ");
}

void add_mapped_files(const ResidentAccount& account, Words& lines) {
  Words files;
  for (const MappedFile& one : account.mapped_files) {
    if (one.resident_bytes >= kLeastShownBytes)
      files.push_back(fmt::format("{} of {} in {}", roughly_size(one.resident_bytes),
                                  kRoleNames.at(static_cast<std::size_t>(one.role)),
                                  one.file.empty() ? "other files" : from_here(one.file)));
  }
  if (!files.empty())
    lines.push_back("among those files, and not live since the system can read them again: " +
                    first_few(files, kMostNamed));
}

}  // namespace

Words describe_job(const Result& result) {
  if (!result.peak || result.curves.job_processes < 2 || !result.metrics.contains("peak_job_bytes")) return {};
  std::string line = fmt::format("job peak {} in {}, with a shared page counted once and without files",
                                 roughly_size(result.metrics.value("peak_job_bytes", std::int64_t{0})),
                                 counted(result.curves.job_processes, "process", "processes"));
  if (const std::int64_t bytes = result.metrics.value("in_flight_bytes", std::int64_t{0}); bytes >= kLeastShownBytes)
    line += fmt::format(". {} of that was on its way from one process to another, as a DataLoader's batches are",
                        roughly_size(bytes));
  Words peaks;
  for (const ProcessPeak& process : result.peak->processes)
    peaks.push_back(roughly_size(process.live_bytes) + " in " + process.name);
  return {peaks.size() < 2 ? line : line + ". Their own peaks: " + first_few(peaks, kMostNamed)};
}

std::string describe_card_memory(const Result& result) {
  const std::int64_t total_bytes = result.metrics.value("device_total_bytes", std::int64_t{0});
  if (result.device_peaks.empty() || total_bytes == 0) return "";
  return fmt::format("up to {} in tensors, {} reserved by PyTorch, and {} in all with the CUDA context",
                     roughly_size(result.device_peaks[0].live_bytes),
                     roughly_size(result.device_peaks[0].reserved_bytes), roughly_size(total_bytes));
}

Words describe_beyond_holders(const Heap& heap) {
  Words lines{fmt::format("resident {}: {}", roughly_size(heap.account.resident_bytes),
                          parts_of(heap.account, roughly_size(heap.live_bytes()) + " in holders"))};
  add_mapped_files(heap.account, lines);
  return lines;
}

Words describe_beyond_live(const Peak& peak) {
  if (peak.gpu && peak.reserved_bytes == 0)
    return {"this is what its tensors had; its allocator does not say what it holds beside them"};
  if (peak.gpu)
    return {fmt::format("PyTorch reserved up to {}, which {} shows together with the driver's own",
                        roughly_size(peak.reserved_bytes),
                        peak.gpu->starts_with("cuda") ? "nvidia-smi" : "the device's monitor")};
  Words lines;
  if (peak.account.resident_bytes != 0)
    lines.push_back(
        fmt::format("resident {}: {}", roughly_size(peak.account.resident_bytes), parts_of(peak.account, "that peak")));
  add_mapped_files(peak.account, lines);
  if (const std::optional<ResidentPeak>& other = peak.resident_peak) {
    const std::string place = place_in(other->python_stack);
    lines.push_back(
        fmt::format("more was resident at {:.3g} s{}", other->seconds, place.empty() ? "" : ", at " + place));
    lines.push_back(fmt::format("resident then {}: {}", roughly_size(other->account.resident_bytes),
                                parts_of(other->account, roughly_size(other->live_bytes) + " live")));
    add_mapped_files(other->account, lines);
  }
  return lines;
}

}  // namespace memprobe
