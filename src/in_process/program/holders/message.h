#pragma once

#include <string_view>

#include "in_process/program/holders/page_vector.h"

namespace memprobe::guard {

/// A message for the supervisor that is written first, and sent later.
class Message {
 public:
  /// Returns its place, for `rewrite`.
  template <typename Record>
  std::uint32_t add(const Record& record) {
    const std::uint32_t place = bytes_.size();
    bytes_.append({reinterpret_cast<const char*>(&record), sizeof record});
    return place;
  }

  template <typename Record>
  void rewrite(std::uint32_t place, const Record& record) {
    if (is_whole()) std::copy_n(reinterpret_cast<const char*>(&record), sizeof record, &bytes_[place]);
  }

  void add_text(std::string_view text) {
    const auto length = static_cast<std::uint16_t>(std::min<std::size_t>(text.size(), UINT16_MAX));
    add(length);
    bytes_.append({text.data(), length});
  }

  [[nodiscard]] bool is_whole() const { return !bytes_.ran_out(); }
  [[nodiscard]] std::span<const char> bytes() const { return {bytes_.begin(), bytes_.end()}; }
  void clear() { bytes_.clear(); }

 private:
  PageVector<char> bytes_;
};

}  // namespace memprobe::guard
