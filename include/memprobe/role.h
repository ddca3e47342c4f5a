#pragma once

#include <array>
#include <cstdint>

namespace memprobe {

/// What memory is for. Where several fit, the first counts.
enum class Role : std::uint8_t { parameters, gradients, optimizer, activations, tensors, other };

inline constexpr std::array kRoleNames{"parameters", "gradients", "optimizer", "activations", "tensors", "other"};

/// One number for each role.
struct RoleBytes : std::array<std::int64_t, kRoleNames.size()> {
  std::int64_t& of(Role role) { return (*this)[static_cast<std::size_t>(role)]; }
  [[nodiscard]] std::int64_t of(Role role) const { return (*this)[static_cast<std::size_t>(role)]; }

  [[nodiscard]] std::int64_t total() const {
    std::int64_t sum = 0;
    for (const std::int64_t bytes : *this) sum += bytes;
    return sum;
  }
};

/// The highest moment of a stretch of time.
struct TimePoint {
  double seconds = 0;
  RoleBytes bytes{};
};

}  // namespace memprobe
