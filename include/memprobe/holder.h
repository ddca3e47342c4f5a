#pragma once

#include <string>

#include "memprobe/walk_record.h"

namespace memprobe {

/// What keeps memory alive.
struct Holder {
  HoldingKind kind = HoldingKind::plain;
  std::string path;           ///< as a person would type it, with `[*]` for many entries
  std::string container;      ///< the start of that, by which two holders are the same; empty for native code
  std::uint32_t entries = 0;  ///< that it had when it was last looked at, where that is known
  double used_share = 1;      ///< of the storage of views
  std::string other_path;     ///< of a second one that holds much
};

}  // namespace memprobe
