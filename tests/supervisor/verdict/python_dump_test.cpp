#include "supervisor/verdict/python_dump.h"

#include <gtest/gtest.h>

namespace memprobe {
namespace {

TEST(PythonDump, ThreadsKeepTheirIdsAndFramesInnermostFirst) {
  const auto threads = parse_python_dump(R"(Thread 0x00007f0000000010 [pt_data_pin] (most recent call first):
  <no Python frame>

Current thread 0x00007f0000000020 (most recent call first):
  Garbage-collecting
  File "/srv/in ", line 3 in x/model.py", line 41 in forward
  File "<string>", line ??? in <module>
  File "/srv/cut off)");
  ASSERT_EQ(threads.size(), 2U);
  EXPECT_EQ(threads[0].id, 0x7f0000000010U);
  EXPECT_TRUE(threads[0].stack.empty());
  ASSERT_EQ(threads[1].stack.size(), 2U);
  EXPECT_EQ(threads[1].stack[0].file, R"(/srv/in ", line 3 in x/model.py)");
  EXPECT_EQ(threads[1].stack[0].line, 41);
  EXPECT_EQ(threads[1].stack[0].function, "forward");
  EXPECT_EQ(threads[1].stack[1].line, 0);
}

TEST(PythonDump, EscapedNamesComeBackAsTheFileSystemHasThem) {
  const auto threads = parse_python_dump(R"(Stack (most recent call first):
  File "caf\xe9 \u6a21 \U0001f600 \udcff \xyz.py", line 1 in f
)");
  EXPECT_EQ(threads.at(0).stack.at(0).file, "café 模 😀 \xff \\xyz.py");
}

}  // namespace
}  // namespace memprobe
