#pragma once

#include "common/base/text.h"
#include "memprobe/report.h"

namespace memprobe {

/// The sites of one role under one line of the user's and one of a library's, as a person reads them.
struct PeakRow {
  std::int64_t bytes = 0;
  std::int64_t change_bytes = 0;
  std::int64_t blocks = 0;
  const PeakSite* largest = nullptr;

  [[nodiscard]] std::string users_place() const;
  /// How many blocks, their shape, the library's line and the holder.
  [[nodiscard]] std::string details() const;
};

/// The largest first, or with a baseline the largest change.
std::vector<PeakRow> peak_rows(const Peak& peak);

std::string signed_size(std::int64_t bytes);

/// When and where it was; and what makes up the resident size and the job's.
std::string describe_peak(const Peak& peak, std::string_view title = "peak");
Words describe_beyond_live(const Result& result, const Peak& peak);

/// The host's, and then each GPU's.
std::vector<const Peak*> peaks_of(const Result& result);

/// What to change; and that with what it would save, for each.
std::string advice_of(const Saving& saving);
Words describe_savings(const Peak& peak);

Words peak_lines(const Peak& peak, std::string_view title = "peak");

}  // namespace memprobe
