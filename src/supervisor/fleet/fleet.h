#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "common/base/text.h"
#include "supervisor/fleet/leftovers.h"
#include "supervisor/fleet/sources.h"

namespace memprobe {

/// Pairs of numbered texts, sorted: result ids with their outcomes, or platform facts with their values.
using Table = std::vector<std::pair<std::uint32_t, std::uint32_t>>;

/// An outcome's text is its status and kinds, this mark, and the detectors that looked, with commas between them.
inline constexpr char kDetectorsMark = '\n';

/// What many reports say, kept small: equal texts and equal tables are stored once.
class Fleet {
 public:
  struct Host {
    std::string name;  ///< with the place of its report, if the host has another
    std::string plain_name;
    const Table* outcomes;
    const Table* facts;
    std::string rank;
  };

  /// Reads files, every file under folders, and stdin for `-`, on all cores. Throws a UsageError for a missing path.
  void read(const Words& paths);
  /// The hosts of what was read since the last call. Reports of one host that share no case count as one.
  std::vector<Host> take_hosts();

  /// By result id: the `peak_live_bytes` of each report, and whose it is.
  using Peaks = std::map<std::string, std::vector<std::pair<std::uint64_t, std::string>>>;
  /// Those that were read since the last call.
  Peaks take_peaks() { return std::exchange(peaks_, {}); }

  /// By result id and an outcome other than a pass: what the first few hosts said of it, by their names.
  using Causes = std::map<std::pair<std::string, std::string>, std::map<std::string, std::string>>;
  Causes take_causes() { return std::exchange(causes_, {}); }

  /// Each report that is cut off, damaged or missing, with where it is.
  [[nodiscard]] const Words& problems() const { return problems_; }
  /// Each file that was left out and does not count as a missing report, with the reason.
  [[nodiscard]] const Words& passed_over() const { return passed_over_; }
  [[nodiscard]] const std::string& text(std::uint32_t number) const { return texts_[number]; }

  /// Both are thread-safe.
  std::uint32_t number_of(std::string_view text);
  const Table* shared(Table table);

 private:
  class Summary;
  struct Run {
    std::string host;
    std::string place;
    const Table* outcomes;
    const Table* facts;
    std::string rank;
  };

  /// What one file held.
  struct Content {
    std::vector<Run> runs;
    Words problems;
    Leftovers leftovers;
    bool empty = true;
  };

  // These three are thread-safe.
  void keep_peaks_and_causes(const Summary& summary);
  Content read_source(const Source& source);
  void read_stream(int fd, const std::string& name, Content& content);
  /// Notes what of the source was not read. `beside_its_report` tells whether it is the log of a host that reported.
  void account_for(const Source& source, const Content& content, bool beside_its_report);

  std::mutex mutex_;
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, std::uint32_t> numbers_;
  std::map<Table, bool> tables_;
  std::vector<Run> runs_;
  Peaks peaks_;
  Causes causes_;
  Words problems_;
  Words passed_over_;
};

}  // namespace memprobe
