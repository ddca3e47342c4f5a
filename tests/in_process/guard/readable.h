#pragma once

#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>

namespace memprobe::guard {

/// The kernel refuses to copy from an inaccessible byte, without a signal.
inline bool readable(const unsigned char* address) {
  static const std::array<int, 2> ends = [] {
    std::array<int, 2> fds{};
    EXPECT_EQ(pipe2(fds.data(), O_NONBLOCK), 0);
    return fds;
  }();
  char byte = 0;
  return write(ends[1], address, 1) == 1 && read(ends[0], &byte, 1) == 1;
}

}  // namespace memprobe::guard
