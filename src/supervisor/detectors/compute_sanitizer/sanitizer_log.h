#pragma once

// Reads the text that compute-sanitizer writes, in the layouts of CUDA 11, 12 and 13.

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "memprobe/finding.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

struct SanitizerLog {
  std::vector<Finding> findings;  ///< one for each cause, however many threads met it
  std::set<std::string> proofs;   ///< the kernels of memprobe whose planted fault it reported
  std::int64_t reports = 0;       ///< of any kind
  bool saw_assert = false;        ///< a device-side one, which is no finding
  bool has_summary = false;
  bool left_out_reports = false;  ///< for passing its limit
  bool refused_device = false;
  std::string unexplained;  ///< text that was not understood, or that says a launch went unchecked
};

/// `buffer_names` are by the address at which a device allocation starts. When the text is only the rest of a log,
/// `earlier_reports` came before it.
SanitizerLog parse_sanitizer_log(std::string_view text, const BlockNames& buffer_names,
                                 std::int64_t earlier_reports = 0);

/// Where the first record that has these words ends. It is 0 until the tool has written all of one.
std::size_t end_of_record_with(std::string_view text, std::string_view words);

}  // namespace memprobe
