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

/// How the message of a CannotCheck starts when the machine simply lacks something, which `check` takes for a `skip`.
inline constexpr const char* kNoTorch = "no LibTorch: ";
inline constexpr const char* kNoTorchvision = "no torchvision: ";
inline constexpr const char* kNoCuda = "no CUDA ";

}  // namespace memprobe
