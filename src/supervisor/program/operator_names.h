#pragma once

#include <map>
#include <string>

#include "memprobe/finding.h"

namespace memprobe {

/// Finds the `aten::` operator in a native stack.
class OperatorNames {
 public:
  /// The innermost one, or an empty string. `torch_cpu` is the path of libtorch_cpu.so.
  std::string running_in(const Stack& stack, const std::string& torch_cpu);

 private:
  std::map<std::string, std::string> by_struct_;
};

}  // namespace memprobe
