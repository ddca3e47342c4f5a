#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "common/base/text.h"
#include "memprobe/report.h"
#include "supervisor/verdict/holders/heap_rows.h"

namespace memprobe {

/// The findings that earlier reports hold, for `--baseline` of check, run, hunt and inspect.
class Baseline {
 public:
  /// Reads files, folders or `-`, in JSON or JSON Lines. Throws UsageError.
  void read(const Words& paths);
  /// Takes the bytes of one file. Throws a UsageError when it holds no report, or a damaged one.
  void add(std::string_view bytes);

  /// Moves the findings that it holds to `expected_findings`. A result that has no other left no longer fails.
  void excuse(Result& result) const;

  /// By the ids of their results. Of several with one id, the highest is kept.
  [[nodiscard]] const auto& peaks(bool on_gpu) const { return on_gpu ? device_peaks_ : peaks_; }
  [[nodiscard]] const std::vector<SavedHeap>& heaps() const { return heaps_; }

 private:
  void add_result(const Json& result);

  /// How many findings of one result had each key. A second fault that looks like a known one is still new.
  std::map<std::string, int> known_;
  std::map<std::string, std::shared_ptr<const Peak>> peaks_;
  std::map<std::string, std::shared_ptr<const Peak>> device_peaks_;
  std::vector<SavedHeap> heaps_;
};

}  // namespace memprobe
