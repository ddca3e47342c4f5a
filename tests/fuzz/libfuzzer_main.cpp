// libFuzzer's way in. MEMPROBE_FUZZ_TARGET names the parser; scripts/fuzz sets it.

#include <cstdint>

#include "common/base/files.h"
#include "targets.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const auto& target = memprobe::fuzz::targets().at(memprobe::environment_variable("MEMPROBE_FUZZ_TARGET"));
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}
