#pragma once

#include <stdexcept>

namespace memprobe {

/// The command line makes no sense. The run ends with exit code 2.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Something that a case needs is missing or broken. The case gets the status `error`.
class CannotCheck : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace memprobe
