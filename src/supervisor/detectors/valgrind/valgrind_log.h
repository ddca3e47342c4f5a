// Reads the errors in the XML that valgrind's memcheck writes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "memprobe/fault.h"

namespace memprobe {

struct ValgrindLog {
  std::vector<FaultRecord> faults;  ///< a block's serial is its address
  bool saw_proof = false;           ///< it reported a read that the worker planted, which is not among the faults
  std::string unexplained;          ///< the first error that was not understood
};

/// The log may be unfinished, as it is while its process lives.
ValgrindLog parse_valgrind_log(std::string_view text);

}  // namespace memprobe
