#pragma once

#include "supervisor/heap/objects.h"

namespace memprobe::heap {

/// Hears from a walk what memory each object has. Objects come as their numbers.
class Claims {
 public:
  virtual ~Claims() = default;

  virtual void add(std::uint32_t object, const Owned& owned) = 0;
  /// Most objects are strings and numbers, which lead nowhere. Says whether this one needs no number of its own.
  /// `referrer` is 0 when that reference has been heard of before.
  virtual bool takes_leaf(std::uint32_t referrer, Extent leaf, std::int32_t references) = 0;
};

}  // namespace memprobe::heap
