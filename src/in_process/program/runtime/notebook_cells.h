#pragma once

// A notebook's cell is a file that exists only in Python's `linecache`.

#include <cstdint>
#include <string_view>

#include "memprobe/program.h"

namespace memprobe::guard {

struct CellLine {
  std::uint32_t cell = 0;  ///< as in `In[3]`; 0 if it is not known
  FixedText<512> source{};
};

/// For when Python has started. It needs the GIL.
void prepare_for_cells();

/// Empty unless the file is a cell. It needs no GIL, and is signal-safe.
CellLine line_of_cell(std::string_view file, std::int32_t line);

}  // namespace memprobe::guard
