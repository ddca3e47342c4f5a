#pragma once

#include <sys/types.h>

#include <map>

#include "memprobe/finding.h"
#include "supervisor/heap/python/cells.h"

namespace memprobe {

/// The source of a notebook's cells exists only in its kernel, and is read there when a stack first has one.
class NotebookCells {
 public:
  /// Gives the frames that lie in a cell its number and their line's text.
  void fill_in(Stack& stack, pid_t pid, const PythonPlace& python);

 private:
  std::map<std::string, heap::NotebookCell> by_file_;
};

}  // namespace memprobe
