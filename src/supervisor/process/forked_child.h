#pragma once

#include <functional>

#include "common/protocol/channel.h"

namespace memprobe {

/// A copy of this process that does one piece of work. It has a bound on its time, and is the kernel's first choice
/// when memory runs out. Its crash or its kill costs only that work.
class ForkedChild {
 public:
  /// If it cannot be started, its channel is closed at once.
  explicit ForkedChild(const std::function<void(const Channel& to_parent)>& work);
  ForkedChild(const ForkedChild&) = delete;
  ForkedChild& operator=(const ForkedChild&) = delete;
  /// Ends and reaps it.
  ~ForkedChild();

  Channel& channel() { return channel_; }

 private:
  pid_t pid_ = -1;
  Channel channel_;
};

}  // namespace memprobe
