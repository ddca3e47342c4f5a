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

enum class Phase : std::uint8_t { other, loading, forward, backward, optimizer };

inline constexpr std::array kPhaseNames{"other", "loading", "forward", "backward", "optimizer"};

/// The highest moment of a stretch of time.
struct TimePoint {
  double seconds = 0;
  RoleBytes bytes{};
  std::uint32_t step = 0;  ///< each forward pass that follows a backward pass begins one; the first is 1
  Phase phase = Phase::other;
};

}  // namespace memprobe
