#pragma once

#include <map>

#include "common/base/text.h"
#include "memprobe/report.h"
#include "supervisor/report/peak/peak_rows.h"

namespace memprobe {

std::string signed_size(std::int64_t bytes);

/// When and where it was.
std::string describe_peak(const Peak& peak, std::string_view title = "peak");

/// The host's, and then each GPU's.
std::vector<const Peak*> peaks_of(const Result& result);

/// What to change; and that with what it would save, for each saving and trade-off.
std::string advice_of(const Saving& saving);
std::string advice_of(const Tradeoff& tradeoff);
Words describe_advice(const Peak& peak);

Words peak_lines(const Peak& peak, std::string_view title = "peak");

}  // namespace memprobe
