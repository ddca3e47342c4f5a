#pragma once

// Reads the text that compute-sanitizer writes, in the layouts of CUDA 11, 12 and 13.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "memprobe/finding.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

struct SanitizerLog {
  std::vector<Finding> findings;  ///< one for each cause, however many threads met it
  bool saw_proof = false;         ///< it reported the fault that memprobe planted, which is not among the findings
  bool has_summary = false;
  bool never_attached = false;
  std::string unexplained;  ///< text that was not understood, or that says a launch went unchecked
};

/// `buffer_names` are by the address at which a device allocation starts.
SanitizerLog parse_sanitizer_log(std::string_view text, const BlockNames& buffer_names);

}  // namespace memprobe
