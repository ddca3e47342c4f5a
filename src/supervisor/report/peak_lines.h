#pragma once

#include <map>

#include "common/base/text.h"
#include "memprobe/report.h"

namespace memprobe {

/// The sites of one role under one line of the user's and one of a library's, as a person reads them.
struct PeakRow {
  std::int64_t bytes = 0;
  std::int64_t change_bytes = 0;
  std::int64_t blocks = 0;
  bool is_sampled = false;
  const PeakSite* largest = nullptr;
  std::map<std::string, std::int64_t> bytes_by_holder;

  [[nodiscard]] std::string users_place() const;
  /// How many blocks, their shape, the library's line and the holder.
  [[nodiscard]] std::string details() const;
};

/// The largest first, or with a baseline the largest change.
std::vector<PeakRow> peak_rows(const Peak& peak);

std::string signed_size(std::int64_t bytes);

/// The user's innermost line, with its source.
std::string place_in(const Stack& stack);

/// When and where it was.
std::string describe_peak(const Peak& peak, std::string_view title = "peak");

/// The host's, and then each GPU's.
std::vector<const Peak*> peaks_of(const Result& result);

/// What to change; and that with what it would save, for each.
std::string advice_of(const Saving& saving);
Words describe_savings(const Peak& peak);

Words peak_lines(const Peak& peak, std::string_view title = "peak");

}  // namespace memprobe
