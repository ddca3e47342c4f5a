#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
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

  /// Reads files, every file under folders, and stdin for `-`, on all cores. Throws a UsageError for a missing path.
  void read(const Words& paths);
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

  /// What one file held.
  struct Content {
    std::vector<Run> runs;
    Words problems;
  };

  // These are thread-safe.
  Content read_source(const std::string& path, bool must_hold_a_report);
  void read_stream(int fd, const std::string& name, Content& content);
  std::uint32_t number_of(std::string_view text);
  const Table* shared(Table table);

  std::mutex mutex_;
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, std::uint32_t> numbers_;
  std::map<Table, bool> tables_;
  std::vector<Run> runs_;
  Words problems_;
};

}  // namespace memprobe
