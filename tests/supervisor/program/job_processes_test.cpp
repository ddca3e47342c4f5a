#include "supervisor/program/job_processes.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>

namespace memprobe {
namespace {

TEST(Kinship, AProcessOutsideTheJobIsAStranger) { EXPECT_EQ(kinship_of(getpid()), Kinship::stranger); }

/// A stranger's messages are dropped, and the last one of a process is often read just as it is reaped.
TEST(Kinship, AChildIsNoStrangerWhileItIsReaped) {
  const auto earlier = std::signal(SIGCHLD, SIG_IGN);  // so the kernel reaps each child at once
  int strangers = 0;
  for (int i = 0; i < 3000; ++i) {
    const pid_t child = fork();
    if (child == 0) _exit(0);
    ASSERT_GT(child, 0);
    Kinship kinship = Kinship::descendant;
    while (kinship == Kinship::descendant) kinship = kinship_of(child);
    strangers += kinship == Kinship::stranger ? 1 : 0;
  }
  EXPECT_NE(std::signal(SIGCHLD, earlier), SIG_ERR);
  EXPECT_EQ(strangers, 0);
}

}  // namespace
}  // namespace memprobe
