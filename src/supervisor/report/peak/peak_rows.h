#pragma once

// The sites of a peak, grouped and worded as a person reads them.

#include <map>
#include <set>

#include "common/base/text.h"
#include "memprobe/peak.h"

namespace memprobe {

/// The sites of one role and module, under one line of the user's and one of a library's.
struct PeakRow {
  std::int64_t bytes = 0;
  std::int64_t change_bytes = 0;
  std::int64_t blocks = 0;
  bool is_sampled = false;
  const PeakSite* largest = nullptr;
  std::string module;
  std::map<std::string, std::int64_t> bytes_by_holder;
  std::set<std::string> library_lines;

  /// What it is, and then where it was made. The last of those is the user's line, if there is one.
  [[nodiscard]] Words lines() const;
};

/// The largest first, or with a baseline the largest change.
std::vector<PeakRow> peak_rows(const Peak& peak);

/// Which line of a library made the most as it was imported is nothing to act on.
bool is_of_import(const PeakSite& site);

/// The user's innermost line, with its source.
std::string place_in(const Stack& stack);

/// For a site without a Python stack: the function that allocated, or what the site stands for.
std::string native_place_of(const PeakSite& site);

/// As in `backward of cross_entropy`. Empty outside a backward pass.
std::string work_of(const PeakSite& site);

}  // namespace memprobe
