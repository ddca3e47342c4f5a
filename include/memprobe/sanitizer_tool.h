#pragma once

// The tools of NVIDIA's compute-sanitizer, and the names of the kernels that prove them.

#include <array>
#include <cstdint>
#include <cstdio>

namespace memprobe {

enum class SanitizerTool : std::uint8_t { memcheck, initcheck, racecheck, synccheck };
inline constexpr std::array kSanitizerToolNames{"memcheck", "initcheck", "racecheck", "synccheck"};

inline constexpr const char* kProofKernelPrefix = "memprobe_proof_";

/// The serial tells one proof from another in the same log. All names of a tool are equally long.
inline std::array<char, 48> proof_kernel_name(SanitizerTool tool, std::uint64_t serial) {
  std::array<char, 48> name{};
  std::snprintf(name.data(), name.size(), "%s%s_%06u", kProofKernelPrefix,
                kSanitizerToolNames[static_cast<std::size_t>(tool)], static_cast<unsigned>(serial % 1'000'000));
  return name;
}

}  // namespace memprobe
