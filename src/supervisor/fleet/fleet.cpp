#include "supervisor/fleet/fleet.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <atomic>

#include <future>

#include <set>
#include <utility>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/base/plan_text.h"
#include "supervisor/fleet/report_stream.h"

namespace memprobe {
namespace {

constexpr std::int64_t kNewestSchema = 1;
/// Hosts of several groups may share an outcome, and each group needs one of its own.
constexpr std::size_t kMostCausesOfOutcome = 16;

/// As an administrator sets it.
std::string name_of_limit(const std::string& field) {
  static const std::map<std::string, std::string> kNames{{"memlock_bytes", "ulimit -l"},
                                                         {"address_space_bytes", "ulimit -v"},
                                                         {"data_bytes", "ulimit -d"},
                                                         {"stack_bytes", "ulimit -s"},
                                                         {"descriptors", "ulimit -n"},
                                                         {"memory_bytes", "memory limit"},
                                                         {"shared_memory_bytes", "size of /dev/shm"},
                                                         {"max_map_count", "vm.max_map_count"},
                                                         {"overcommit_memory", "vm.overcommit_memory"}};
  return kNames.contains(field) ? kNames.at(field) : field;
}

bool shares_a_key(const Table& a, const Table& b) {
  return std::any_of(b.begin(), b.end(), [&](const auto& entry) {
    const auto found = std::lower_bound(a.begin(), a.end(), Table::value_type(entry.first, 0));
    return found != a.end() && found->first == entry.first;
  });
}

std::string name_of(const Source& source) { return source.path == "-" ? "stdin" : source.path.string(); }

Table joined(Table a, const Table& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

}  // namespace

/// Takes from a report, or from one line of JSON Lines, just what a comparison needs. It builds no tree.
class Fleet::Summary : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit Summary(Fleet& fleet) : fleet_(fleet) {}

  std::int64_t schema = 0;
  bool has_schema = false;
  bool has_results = false;
  std::string host;
  std::string rank;
  std::string started;
  Table outcomes;
  Table facts;
  std::map<std::string, std::uint64_t> peaks;                         ///< by result id
  std::map<std::pair<std::string, std::string>, std::string> causes;  ///< by result id and outcome

  bool null() override {
    if (is_at_limit()) add_fact(name_of_limit(path_[2]), "unlimited");
    return true;
  }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_float(number_float_t value, const string_t& /*text*/) override {
    return value < 0 || value > 1e15 || number_unsigned(static_cast<number_unsigned_t>(value));
  }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_array(std::size_t /*size*/) override { return true; }
  bool end_array() override { return true; }
  bool parse_error(std::size_t /*at*/, const std::string& /*token*/,
                   const nlohmann::detail::exception& /*error*/) override {
    return false;
  }

  bool start_object(std::size_t /*size*/) override {
    ++depth_;
    return true;
  }

  bool key(string_t& name) override {
    if (depth_ <= path_.size()) path_[depth_ - 1] = name;
    has_planted_param_ =
        has_planted_param_ || (depth_ >= 2 && depth_ <= 3 && path_[depth_ - 2] == "params" && name == "planted");
    has_schema = has_schema || (depth_ == 1 && name == "schema");
    has_results = has_results || (depth_ == 1 && name == "results");
    return true;
  }

  bool number_unsigned(number_unsigned_t value) override {
    if (depth_ == 1 && path_[0] == "schema") schema = static_cast<std::int64_t>(value);
    if (depth_ == 2 && path_[0] == "platform") add_fact(path_[1], std::to_string(value));
    if (is_at_limit())
      add_fact(name_of_limit(path_[2]), path_[2].ends_with("_bytes") ? roughly_size(value) : std::to_string(value));
    const std::size_t level = path_[0] == "results" ? 1 : 0;
    if (depth_ == level + 2 && path_[level] == "peak" && path_[level + 1] == "live_bytes") peak_bytes_ = value;
    return true;
  }

  bool string(string_t& value) override {
    const std::size_t level = path_[0] == "results" ? 1 : 0;  // of a result's own fields
    if (depth_ == level + 1 && path_[level] == "id") id_ = value;
    if (depth_ == level + 1 && path_[level] == "status") status_ = value;
    if (depth_ == level + 1 && path_[level] == "reason") has_reason_ = true;
    const bool is_message = depth_ == level + 2 && path_[level] == "findings" && path_[level + 1] == "message";
    if (is_message || (depth_ == level + 1 && path_[level] == "reason")) keep_cause(value, is_message);
    if (depth_ == level + 1 && path_[level] == "detectors") detectors_ += value + ",";
    if (depth_ == level + 2 && path_[level + 1] == "kind") {
      if (path_[level] == "findings") kinds_.insert(value);
      if (path_[level] == "expected_findings") expected_kinds_.insert(value);
    }
    if (depth_ == 1 && path_[0] == "started") started = value;
    if (depth_ == 1 && path_[0] == "host") host = value;
    if (depth_ == 1 && path_[0] == "version") add_fact("memprobe", value);
    if (depth_ == 2 && path_[0] == "platform") add_platform_text(path_[1], value);
    if (depth_ == 3 && path_[0] == "platform" && path_[2] != "uuid") gpu_facts_["gpu " + path_[2]].push_back(value);
    return true;
  }

  bool end_object() override {
    if (depth_ == (path_[0] == "results" && depth_ > 1 ? 2 : 1) && !id_.empty()) add_result();
    if (--depth_ > 0) return true;
    for (const auto& [name, values] : gpu_facts_) {
      const bool alike = std::count(values.begin(), values.end(), values[0]) == std::ssize(values);
      add_fact(name, alike ? fmt::format("{} x {}", values.size(), values[0]) : join(values, ", "));
    }
    return true;
  }

 private:
  [[nodiscard]] bool is_at_limit() const { return depth_ == 3 && path_[0] == "platform" && path_[1] == "limits"; }

  /// The first finding's message, or without one the reason.
  void keep_cause(const std::string& text, bool is_message) {
    constexpr std::size_t kMostCauseLength = 500;
    if (!std::exchange(has_message_, has_message_ || is_message))
      cause_ = abbreviate(text.substr(0, text.find('\n')), kMostCauseLength);
  }

  void add_fact(const std::string& name, const std::string& value) {
    facts.emplace_back(fleet_.number_of(name), fleet_.number_of(value));
  }

  void add_platform_text(const std::string& name, const std::string& value) {
    if (name == "host") {
      host = value;
    } else if (name == "rank") {
      rank = value;
    } else {
      add_fact(name, value);
    }
  }

  void add_result() {
    const auto listed = [](const std::set<std::string>& kinds) { return join({kinds.begin(), kinds.end()}, ", "); };
    std::string outcome = kinds_.empty() ? status_ : status_ + " (" + listed(kinds_) + ")";
    // The selftest's expected findings are what it checks for. Any others were found, and then accepted.
    if (status_ == "pass" && !expected_kinds_.empty() && !has_planted_param_)
      outcome += " accepting " + listed(expected_kinds_);
    if (status_ == "pass" && has_reason_) outcome += " accepting a refusal";
    outcomes.emplace_back(fleet_.number_of(id_), fleet_.number_of(outcome + kDetectorsMark + detectors_));
    if (status_ != "pass" && !cause_.empty()) causes[{id_, outcome}] = cause_;
    cause_.clear();
    has_message_ = false;
    if (peak_bytes_ != 0) peaks[id_] = std::exchange(peak_bytes_, 0);
    id_.clear();
    has_planted_param_ = false;
    kinds_.clear();
    expected_kinds_.clear();
    detectors_.clear();
    has_reason_ = false;
  }

  Fleet& fleet_;
  std::size_t depth_ = 0;  ///< in objects; arrays do not count
  std::array<std::string, 3> path_;
  std::string id_;
  std::string status_;
  std::uint64_t peak_bytes_ = 0;
  bool has_reason_ = false;
  bool has_message_ = false;
  std::string cause_;
  bool has_planted_param_ = false;
  std::string detectors_;
  std::set<std::string> kinds_;
  std::set<std::string> expected_kinds_;
  std::map<std::string, Words> gpu_facts_;
};

std::uint32_t Fleet::number_of(std::string_view text) {
  const std::scoped_lock lock(mutex_);
  if (const auto known = numbers_.find(text); known != numbers_.end()) return known->second;
  const auto number = static_cast<std::uint32_t>(texts_.size());
  return numbers_[texts_.emplace_back(text)] = number;
}

const Table* Fleet::shared(Table table) {
  std::sort(table.begin(), table.end());
  table.erase(std::unique(table.begin(), table.end()), table.end());
  const std::scoped_lock lock(mutex_);
  return &tables_.try_emplace(std::move(table)).first->first;
}

void Fleet::keep_peaks_and_causes(const Summary& summary) {
  for (const auto& [outcome, message] : summary.causes) {
    const std::scoped_lock lock(mutex_);
    std::map<std::string, std::string>& by_host = causes_[outcome];
    by_host.try_emplace(summary.host, message);
    if (by_host.size() > kMostCausesOfOutcome) by_host.erase(std::prev(by_host.end()));
  }
  for (const auto& [id, bytes] : summary.peaks) {
    const std::scoped_lock lock(mutex_);
    peaks_[id].emplace_back(bytes,
                            summary.rank.empty() ? summary.host : "rank " + summary.rank + " on " + summary.host);
  }
}

void Fleet::read_stream(int fd, const std::string& name, Content& content) {
  struct Lines {
    std::string host;
    std::string place;
    std::string rank;
    Table outcomes;
    Table facts;
  };
  std::map<std::string, Lines> by_run;
  const auto place_of = [&](const ReportStream::Where& where) {
    return fmt::format("{}:{}{}", name, where.line, where.label.empty() ? "" : " (task " + where.label + ")");
  };
  const auto end_run = [&](const Lines& lines) {
    content.runs.push_back({lines.host, lines.place, shared(lines.outcomes), shared(lines.facts), lines.rank});
  };
  const auto on_cut = [&](std::string_view json, const ReportStream::Where& where) {
    Summary summary(*this);
    nlohmann::json::sax_parse(json, &summary);
    content.problems.push_back(fmt::format("{}: the report{} is cut off or damaged", place_of(where),
                                           summary.host.empty() ? "" : " of " + summary.host));
  };
  const auto on_object = [&](std::string_view json, const ReportStream::Where& where) {
    Summary summary(*this);
    const bool parsed = nlohmann::json::sax_parse(json, &summary);
    if (!parsed && json.find("\"schema\"") != std::string_view::npos) return on_cut(json, where);
    if (!parsed || !summary.has_schema || (!summary.has_results && summary.outcomes.empty()))
      return content.leftovers.add(json, where.line,
                                   parsed);  // some other program's log line, unless it wraps a report
    if (summary.schema == 0) return on_cut(json, where);
    if (summary.schema > kNewestSchema)
      return content.problems.push_back(
          fmt::format("{}: schema {} needs a newer memprobe", place_of(where), summary.schema));
    keep_peaks_and_causes(summary);
    if (summary.has_results)
      return content.runs.push_back(
          {summary.host, place_of(where), shared(summary.outcomes), shared(summary.facts), summary.rank});
    Lines& lines = by_run
                       .try_emplace(join({where.label, summary.host, summary.rank, summary.started}, "\n"),
                                    Lines{summary.host, place_of(where), summary.rank})
                       .first->second;
    // Two runs can start within one second. An id is unique in a run, so the first one coming again starts another.
    if (!lines.outcomes.empty() && lines.outcomes[0].first == summary.outcomes[0].first) {
      end_run(std::exchange(lines, {summary.host, place_of(where), summary.rank}));
    }
    lines.outcomes.push_back(summary.outcomes[0]);
    lines.facts = summary.facts;  // later lines know more, such as the LibTorch
  };

  ReportStream stream(on_object, on_cut, content.leftovers);
  std::string buffer(std::size_t{1} << 17U, '\0');
  std::string wide;  // PowerShell's `>` writes UTF-16
  bool first = true;
  for (ssize_t count = 0; (count = read_waiting(fd, buffer)) != 0; first = false) {
    if (count < 0) throw CannotCheck(errno_text(errno));
    const std::string_view bytes(buffer.data(), static_cast<std::size_t>(count));
    content.empty = content.empty && trim(bytes).empty();
    !wide.empty() || (first && is_utf16(bytes)) ? void(wide += bytes) : stream.feed(bytes);
    ReportStream::limit_size(wide);
  }
  stream.feed(decode_text(wide));
  stream.finish();
  for (const auto& entry : by_run) end_run(entry.second);
}

Fleet::Content Fleet::read_source(const Source& source) {
  Content content;
  if (source.kind == Source::Kind::hidden) return content;
  try {
    if (source.kind == Source::Kind::not_a_file) throw CannotCheck("it was not read, as it is not a regular file");
    const UniqueFd file = open_input(source.path);
    if (!file) throw CannotCheck(errno_text(errno));
    read_stream(file.get(), name_of(source), content);
  } catch (const std::runtime_error& error) {
    content.problems.push_back(name_of(source) + ": " + error.what());
  }
  return content;
}

void Fleet::account_for(const Source& source, const Content& content, bool beside_its_report) {
  using Kind = Source::Kind;
  const std::string name = name_of(source);
  problems_.insert(problems_.end(), content.problems.begin(), content.problems.end());
  const bool holds_none = content.runs.empty() && content.problems.empty();
  const bool promises_one =
      source.kind == Kind::named || source.path.filename().string().find(".json") != std::string::npos;
  if (source.kind == Kind::hidden || (holds_none && source.kind == Kind::in_hidden_folder)) {
    passed_over_.push_back(name + ": it is hidden");
  } else if (holds_none && content.empty && !promises_one) {
    passed_over_.push_back(name + ": it is empty");
  } else if (holds_none && beside_its_report) {
    passed_over_.push_back(name + ": it is a log beside its host's report");
  } else if (content.leftovers.may_hold_a_report()) {
    problems_.push_back(name + ":" + content.leftovers.describe());
  } else if (holds_none) {
    problems_.push_back(name + ": it holds no report in JSON or JSON Lines");
  }
}

void Fleet::read(const Words& paths) {
  const std::vector<Source> sources = sources_under(paths);
  std::vector<Content> contents(sources.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < sources.size(); i = next++) contents[i] = read_source(sources[i]);
  };
  std::vector<std::future<void>> helpers(std::clamp(usable_cores(), 1U, 8U) - 1);
  for (auto& helper : helpers) helper = std::async(std::launch::async | std::launch::deferred, work);
  work();
  for (auto& helper : helpers) helper.get();

  LogFinder logs;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    for (const Run& run : contents[i].runs) logs.add_report(sources[i].path, run.host);
  }
  const std::size_t problems_before = problems_.size();
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const Leftovers& leftovers = contents[i].leftovers;
    const std::string* host = leftovers.is_binary() ? nullptr : logs.host_of(sources[i].path);
    runs_.insert(runs_.end(), contents[i].runs.begin(), contents[i].runs.end());
    account_for(sources[i], contents[i], host != nullptr && leftovers.hosts().size() == leftovers.hosts().count(*host));
  }
  if (runs_.empty() && problems_.size() == problems_before)
    problems_.push_back(join(paths, ", ") + ": no report is there");
}

std::vector<Fleet::Host> Fleet::take_hosts() {
  std::vector<Host> hosts;
  std::unordered_map<std::string, std::size_t> latest;
  for (const Run& run : std::exchange(runs_, {})) {
    const std::string name = run.rank.empty() ? run.host : fmt::format("{} rank {}", run.host, run.rank);
    const auto [entry, is_new] = latest.try_emplace(name, hosts.size());
    if (Host* known = is_new ? nullptr : &hosts[entry->second];
        known != nullptr && !shares_a_key(*known->outcomes, *run.outcomes)) {
      known->outcomes = shared(joined(*known->outcomes, *run.outcomes));
      known->facts = shared(joined(*known->facts, *run.facts));
      continue;
    }
    entry->second = hosts.size();
    hosts.push_back(
        {is_new ? name : fmt::format("{} ({})", name, run.place), run.host, run.outcomes, run.facts, run.rank});
  }
  return hosts;
}

}  // namespace memprobe
