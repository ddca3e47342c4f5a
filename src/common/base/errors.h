#pragma once

#include <stdexcept>

#include "memprobe/obstacle.h"

namespace memprobe {

/// The command line makes no sense. The run ends with exit code 2.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Something that a case needs is missing or broken.
class CannotCheck : public std::runtime_error {
 public:
  explicit CannotCheck(const std::string& reason) : CannotCheck(Obstacle::failed, reason) {}
  explicit CannotCheck(const Trouble& trouble) : CannotCheck(trouble.obstacle, trouble.reason) {}
  CannotCheck(Obstacle obstacle, const std::string& reason) : std::runtime_error(reason), obstacle_(obstacle) {}

  [[nodiscard]] Trouble trouble() const { return {obstacle_, what()}; }

 private:
  Obstacle obstacle_;
};

}  // namespace memprobe
