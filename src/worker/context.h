#pragma once

#include <functional>

#include "memprobe/evidence.h"
#include "memprobe/guard.h"
#include "worker/libtorch.h"

namespace memprobe {

/// What a child has at hand to run a case.
struct Context {
  const GuardApi* guard = nullptr;  ///< null without the guard heap
  const LibTorch* torch = nullptr;  ///< null for work that needs none
  std::function<void(const Message&)> send;
};

}  // namespace memprobe
