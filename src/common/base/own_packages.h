#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>

#include "common/base/text.h"

namespace memprobe {

/// The installed packages that count as the user's own code: those that `--source` names, and the one that `python -m`
/// or a console script starts, unless that only runs other code.
class OwnPackages {
 public:
  OwnPackages() = default;
  explicit OwnPackages(const Words& named) : named_(named.begin(), named.end()) {}

  /// Takes the files of a stack's frames, the outermost first.
  void learn_from(std::span<const std::string> files);
  [[nodiscard]] bool has(std::string_view file) const;

 private:
  using Names = std::set<std::string, std::less<>>;

  Names named_;
  Names started_;
  Names runners_;  ///< other code of the user's has run below them
};

}  // namespace memprobe
