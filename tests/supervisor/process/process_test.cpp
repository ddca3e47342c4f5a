#include <gtest/gtest.h>

#include <fstream>

#include "common/base/function_names.h"
#include "supervisor/process/installation.h"
#include "supervisor/process/machine.h"
#include "supervisor/process/process.h"

namespace memprobe {
namespace {

TEST(FunctionNames, LoseWhatPeopleDoNotSay) {
  EXPECT_EQ(readable_function("_ZN6vision3ops12_GLOBAL__N_14implIfEEviPKT_", true), "vision::ops::impl<float>");
  EXPECT_EQ(readable_function("_ZN2at6Tensor3addERKS0_.cold", true), "at::Tensor::add");
  EXPECT_EQ(readable_function("_ZZ6kernelvENKUlvE_clEv", true), "kernel::{lambda}");
  EXPECT_EQ(readable_function("_Znwm", true), "operator new");
  EXPECT_EQ(readable_function("_ZN1AltERKS_", true), "A::operator<");
  EXPECT_EQ(readable_function("memcpy@GLIBC_2.14", true), "memcpy");
}

TEST(FreeMemory, IsTheLeastOfTheMachineAndEveryCgroupAbove) {
  const TemporaryFolder root(testing::TempDir() + "root");
  const auto put = [&](const std::string& name, const char* content) {
    fs::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << content;
  };
  put("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n");
  EXPECT_EQ(free_memory_bytes(root.path()), 8000U * 1024);

  put("proc/self/cgroup", "4:memory:/job\n0::/slice/job\n");
  put("sys/fs/cgroup/slice/job/memory.max", "max\n");
  put("sys/fs/cgroup/slice/memory.max", "5000\n");
  put("sys/fs/cgroup/slice/memory.current", "3000\n");
  put("sys/fs/cgroup/slice/memory.stat", "active_file 7\ninactive_file 1000\n");
  EXPECT_EQ(free_memory_bytes(root.path()), 3000U);

  put("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "2000\n");
  put("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "500\n");
  EXPECT_EQ(free_memory_bytes(root.path()), 1500U);
}

TEST(Process, KeepsTheEndOfAFloodAndLeavesNoGrandchild) {
  const Finished finished = run_to_end({.arguments = {"sh", "-c", "sleep 600 & echo $! >&3; seq 200000"}}, 60);
  EXPECT_TRUE(finished.succeeded);
  EXPECT_TRUE(finished.output.ends_with("\n200000\n"));
  EXPECT_LT(finished.output.size(), 40'000U);
  EXPECT_FALSE(fs::exists("/proc/" + std::string(trim(finished.answer)) + "/stat"));
}

}  // namespace
}  // namespace memprobe
