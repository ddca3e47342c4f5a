#pragma once

#include "supervisor/heap/python/objects.h"

namespace memprobe::heap {

struct NotebookCell {
  std::uint32_t number = 0;  ///< as in `In[3]`; 0 if it is not known
  std::vector<std::string> lines;
};

/// The cell that IPython has given that file's name. It has no lines if Python's `linecache` lacks it.
NotebookCell read_cell(PythonObjects& python, const std::string& file);

}  // namespace memprobe::heap
