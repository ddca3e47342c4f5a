#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/text.h"

namespace memprobe {

/// Pairs of numbered texts, sorted: result ids with their outcomes, or platform facts with their values.
using Table = std::vector<std::pair<std::uint32_t, std::uint32_t>>;

/// What many reports say, kept small: equal texts and equal tables are stored once.
class Fleet {
 public:
  struct Host {
    std::string name;
    const Table* outcomes;
    const Table* facts;
  };

  /// Reads a file, every file under a folder, or stdin for `-`. Throws a UsageError when the path does not exist.
  void read(const std::string& path);
  /// The hosts of what was read since the last call. Reports of one host that share no case count as one.
  std::vector<Host> take_hosts();

  /// Each report that is cut off, damaged or missing, with where it is.
  [[nodiscard]] const Words& problems() const { return problems_; }
  [[nodiscard]] const std::string& text(std::uint32_t number) const { return texts_[number]; }

 private:
  class Summary;
  struct Run {
    std::string host;
    std::string place;
    const Table* outcomes;
    const Table* facts;
  };

  /// Says whether it held anything that looks like a report.
  bool read_stream(int fd, const std::string& name);
  std::uint32_t number_of(std::string_view text);
  const Table* shared(Table table);

  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, std::uint32_t> numbers_;
  std::map<Table, bool> tables_;
  std::vector<Run> runs_;
  Words problems_;
};

}  // namespace memprobe
