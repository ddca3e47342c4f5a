#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace memprobe {

struct Multipliers {
  std::uint64_t first = 0xbf58476d1ce4e5b9;
  std::uint64_t second = 0x94d049bb133111eb;
};

/// The `index`th number of the SplitMix64 stream `seed`. It needs no state, so a tensor's values do not depend on the
/// order in which they are made. The standard library's distributions differ between implementations; this does not.
constexpr std::uint64_t random_at(std::uint64_t seed, std::uint64_t index, const Multipliers& by = {}) {
  std::uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30U)) * by.first;
  bits = (bits ^ (bits >> 27U)) * by.second;
  return bits ^ (bits >> 31U);
}

/// Maps random bits to [0, 1).
constexpr double unit_interval(std::uint64_t bits) {
  // The top 53 bits over 2^53, without a conversion from 64-bit integers, which AVX2 lacks.
  constexpr auto kOne = std::bit_cast<std::uint64_t>(1.0);
  constexpr auto kLastPlace = std::bit_cast<std::uint64_t>(0x1p-53);
  return (std::bit_cast<double>(kOne | bits >> 12U) - 1) + std::bit_cast<double>(kLastPlace & (0 - (bits >> 11U & 1U)));
}

/// Maps random bits to [least, most].
constexpr std::int64_t integer_between(std::uint64_t bits, std::int64_t least, std::int64_t most) {
  const std::uint64_t span = static_cast<std::uint64_t>(most) - static_cast<std::uint64_t>(least) + 1;
  __extension__ using Wide = unsigned __int128;
  const auto step = span == 0 ? bits : static_cast<std::uint64_t>(Wide{bits} * span >> 64U);
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(least) + step);
}

class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(random_at(seed, 0)) {}

  std::uint64_t bits() { return random_at(seed_, next_++); }
  double real(double least, double most) { return least + (most - least) * unit_interval(bits()); }
  std::int64_t between(std::int64_t least, std::int64_t most) { return integer_between(bits(), least, most); }
  std::size_t index(std::size_t count) { return bits() % count; }
  bool one_in(std::uint64_t count) { return bits() % count == 0; }

  template <typename T>
  T pick(const std::vector<T>& choices) {
    return choices[index(choices.size())];
  }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[index(choices.size())];
  }

 private:
  std::uint64_t seed_;
  std::uint64_t next_ = 0;
};

}  // namespace memprobe
