#pragma once

// Turns values into bytes for another of memprobe's processes. Both ends come from one build, so values go as they lie
// in memory, with no version. A tree of JSON values in between took a fifth of a sweep's time.

#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "common/base/errors.h"

namespace memprobe {

template <typename T, template <typename...> class Template>
inline constexpr bool kIs = false;
template <template <typename...> class Template, typename... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> =
    true;  // NOLINT(misc-definitions-in-headers): it is inline

template <typename T>
constexpr bool kIsPlain = std::is_arithmetic_v<T> || std::is_enum_v<T>;

// Lists the members of a struct. It is a structured binding, so a member that is left out is a compile error.
#define MEMPROBE_MEMBERS(Type, ...)                     \
  template <typename T>                                 \
  requires std::is_same_v<std::remove_const_t<T>, Type> \
  auto members(T& object) {                             \
    auto& [__VA_ARGS__] = object;                       \
    return std::tie(__VA_ARGS__);                       \
  }

template <typename T>
void pack(const T& value, std::string& bytes) {
  if constexpr (kIsPlain<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    pack(value.size(), bytes);
    bytes += value;
  } else if constexpr (kIs<T, std::optional>) {
    pack(value.has_value(), bytes);
    if (value) pack(*value, bytes);
  } else if constexpr (kIs<T, std::variant>) {
    pack(value.index(), bytes);
    std::visit([&](const auto& held) { pack(held, bytes); }, value);
  } else if constexpr (kIs<T, std::vector> || kIs<T, std::map>) {
    pack(value.size(), bytes);
    for (const auto& item : value) pack(item, bytes);
  } else if constexpr (kIs<T, std::pair>) {
    pack(value.first, bytes);
    pack(value.second, bytes);
  } else if constexpr (!std::is_empty_v<T>) {
    std::apply([&](const auto&... member) { (pack(member, bytes), ...); }, members(value));
  }
}

inline void require_whole(bool whole) {
  if (!whole) throw CannotCheck("a message between two of memprobe's processes was damaged");
}

inline std::string_view take_bytes(std::string_view& bytes, std::size_t count) {
  require_whole(count <= bytes.size());
  return std::exchange(bytes, bytes.substr(count)).substr(0, count);
}

template <typename T>
T unpack(std::string_view& bytes);

template <typename Variant, std::size_t kIndex = 0>
Variant unpack_alternative(std::size_t index, std::string_view& bytes) {
  if constexpr (kIndex + 1 < std::variant_size_v<Variant>) {
    if (index != kIndex) return unpack_alternative<Variant, kIndex + 1>(index, bytes);
  }
  require_whole(index == kIndex);
  return Variant(std::in_place_index<kIndex>, unpack<std::variant_alternative_t<kIndex, Variant>>(bytes));
}

template <typename T>
T unpack(std::string_view& bytes) {
  T value{};
  if constexpr (std::is_same_v<T, bool>) {
    value = take_bytes(bytes, 1)[0] != 0;
  } else if constexpr (kIsPlain<T>) {
    std::memcpy(&value, take_bytes(bytes, sizeof value).data(), sizeof value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = take_bytes(bytes, unpack<std::size_t>(bytes));
  } else if constexpr (kIs<T, std::optional>) {
    if (unpack<bool>(bytes)) value = unpack<typename T::value_type>(bytes);
  } else if constexpr (kIs<T, std::variant>) {
    value = unpack_alternative<T>(unpack<std::size_t>(bytes), bytes);
  } else if constexpr (kIs<T, std::vector>) {
    for (auto left = unpack<std::size_t>(bytes); left != 0; --left)
      value.push_back(unpack<typename T::value_type>(bytes));
  } else if constexpr (kIs<T, std::map>) {
    for (auto left = unpack<std::size_t>(bytes); left != 0; --left) {
      auto& mapped = value[unpack<typename T::key_type>(bytes)];
      mapped = unpack<typename T::mapped_type>(bytes);
    }
  } else if constexpr (!std::is_empty_v<T>) {
    std::apply([&]<typename... Member>(Member&... member) { ((member = unpack<Member>(bytes)), ...); }, members(value));
  }
  return value;
}

template <typename T>
std::string to_bytes(const T& value) {
  std::string bytes;
  pack(value, bytes);
  return bytes;
}

/// Throws CannotCheck when the bytes are damaged.
template <typename T>
T from_bytes(std::string_view bytes) {
  T value = unpack<T>(bytes);
  require_whole(bytes.empty());
  return value;
}

}  // namespace memprobe
