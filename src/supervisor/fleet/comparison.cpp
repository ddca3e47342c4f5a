#include "supervisor/fleet/comparison.h"

#include <algorithm>
#include <set>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "supervisor/fleet/weak_passes.h"

namespace memprobe {
namespace {

constexpr const char* kAbsent = "absent";

using Members = std::vector<const Fleet::Host*>;

bool is_failure(const std::string& outcome) { return outcome.starts_with("fail"); }
bool was_checked(const std::string& outcome) { return outcome.starts_with("pass") || is_failure(outcome); }

std::vector<Difference> differences(const Fleet& fleet, const Table& here, const Table& there) {
  Table changed;
  std::set_symmetric_difference(here.begin(), here.end(), there.begin(), there.end(), std::back_inserter(changed));
  std::map<std::string_view, Difference> by_id;
  for (const auto& entry : changed) {
    Difference& difference =
        by_id.try_emplace(fleet.text(entry.first), Difference{fleet.text(entry.first), kAbsent, kAbsent}).first->second;
    (std::binary_search(here.begin(), here.end(), entry) ? difference.here : difference.there) =
        fleet.text(entry.second);
  }
  std::vector<Difference> all;
  all.reserve(by_id.size());
  for (auto& entry : by_id) all.push_back(std::move(entry.second));
  return all;
}

/// The values that each platform fact takes among the members, "none" for those that lack it.
class FactValues {
 public:
  FactValues(const Fleet& fleet, const Members& members) {
    std::set<const Table*> tables;
    for (const Fleet::Host* host : members) tables.insert(host->facts);
    std::map<std::string, std::size_t> present;
    for (const Table* table : tables) {
      for (const auto& [name, value] : *table) {
        values_[fleet.text(name)].insert(fleet.text(value));
        ++present[fleet.text(name)];
      }
    }
    for (auto& [name, values] : values_) {
      if (present[name] < tables.size()) values.insert("none");
    }
  }

  [[nodiscard]] std::vector<Difference> apart_from(const FactValues& other) const {
    std::set<std::string> names;
    for (const FactValues* side : {this, &other}) {
      for (const auto& entry : side->values_) names.insert(entry.first);
    }
    std::vector<Difference> apart;
    for (const std::string& name : names) {
      const auto& ours = of(name);
      const auto& theirs = other.of(name);
      const bool overlap =
          std::any_of(ours.begin(), ours.end(), [&](const std::string& value) { return theirs.contains(value); });
      if (!overlap) apart.push_back({name, listed(ours), listed(theirs)});
    }
    return apart;
  }

 private:
  [[nodiscard]] const std::set<std::string>& of(const std::string& name) const {
    static const std::set<std::string> none{"none"};
    const auto found = values_.find(name);
    return found == values_.end() ? none : found->second;
  }

  static std::string listed(const std::set<std::string>& values) {
    const auto shown = static_cast<std::ptrdiff_t>(std::min<std::size_t>(values.size(), 3));
    return join({values.begin(), std::next(values.begin(), shown)}, " or ") + (values.size() > 3 ? " or others" : "");
  }

  std::map<std::string, std::set<std::string>> values_;
};

/// The baseline failed for not meeting `--expect`, so it accepted the same finding.
bool meets_expectation_again(const Difference& change) {
  return change.there == "fail (unexpected)" && change.here.starts_with("pass") &&
         change.here.find(" without ") == std::string::npos;
}

void compare_with_baseline(const std::vector<Difference>& changes, HostGroup& group) {
  for (const Difference& change : changes) {
    if (is_failure(change.here) || (change.here == "error" && !was_checked(change.there))) {
      group.new_failures.push_back(change);
    } else if (change.here == "pass" || meets_expectation_again(change)) {
      if (is_failure(change.there) || change.there == "error") group.fixed.push_back(change);
    } else if (was_checked(change.there) || (change.here == kAbsent && change.there != "skip")) {
      group.missing.push_back(change);
    }
  }
}

/// That of a member where there is one, and else that of another host with the same outcome.
void add_messages(const Fleet::Causes& causes, const Members& members, std::vector<Difference>& all) {
  for (Difference& difference : all) {
    const auto found = causes.find({difference.name, difference.here});
    if (found == causes.end()) continue;
    const auto own = std::ranges::find_if(found->second, [&](const auto& entry) {
      return std::ranges::count(members, entry.first, &Fleet::Host::plain_name) != 0;
    });
    const auto& [host, message] = own != found->second.end() ? *own : *found->second.begin();
    difference.message =
        own != found->second.end() && members.size() == 1 ? message : fmt::format("on {}, {}", host, message);
  }
}

std::size_t failing_results(const Fleet& fleet, const Table& outcomes) {
  return static_cast<std::size_t>(std::count_if(outcomes.begin(), outcomes.end(), [&](const auto& entry) {
    return is_failure(fleet.text(entry.second)) || fleet.text(entry.second) == "error";
  }));
}

/// The largest first. Between equals, the one with less wrong is taken for the norm.
std::vector<Members> grouped(const Fleet& fleet, const std::vector<Fleet::Host>& hosts) {
  std::vector<Members> groups;
  std::unordered_map<const Table*, std::size_t> group_of;
  for (const Fleet::Host& host : hosts) {
    const auto [entry, is_new] = group_of.try_emplace(host.outcomes, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(&host);
  }
  std::unordered_map<const Table*, std::size_t> failing;
  for (const Members& members : groups) failing[members[0]->outcomes] = failing_results(fleet, *members[0]->outcomes);
  std::stable_sort(groups.begin(), groups.end(), [&](const Members& a, const Members& b) {
    return a.size() != b.size() ? a.size() > b.size() : failing[a[0]->outcomes] < failing[b[0]->outcomes];
  });
  return groups;
}

void find_shared_outcomes(const Fleet& fleet, const std::vector<Members>& groups, Comparison& comparison) {
  std::map<std::string_view, std::size_t> failing_groups;
  std::map<std::string_view, std::size_t> erring_groups;
  comparison.nothing_checked = !groups.empty();
  for (const Members& members : groups) {
    for (const auto& [id, number] : *members[0]->outcomes) {
      const std::string& outcome = fleet.text(number);
      comparison.nothing_checked = comparison.nothing_checked && !was_checked(outcome);
      comparison.has_unchecked = comparison.has_unchecked || !was_checked(outcome);
      if (is_failure(outcome) && ++failing_groups[fleet.text(id)] == groups.size())
        comparison.shared_failures.push_back(fleet.text(id));
      if (outcome == "error" && ++erring_groups[fleet.text(id)] == groups.size()) ++comparison.shared_errors;
    }
  }
  std::sort(comparison.shared_failures.begin(), comparison.shared_failures.end());
}

/// A host may be expected by its short name and report its full one, or the other way round.
void find_missing_hosts(const std::vector<Fleet::Host>& hosts, const CompareOptions& options, Comparison& comparison) {
  const auto short_name = [](const std::string& name) { return name.substr(0, name.find('.')); };
  std::set<std::string> names;
  std::set<std::string> short_names;
  std::set<std::pair<std::string, std::string>> reporters;  // each rank counts
  for (const Fleet::Host& host : hosts) {
    names.insert(host.plain_name);
    reporters.emplace(host.plain_name, host.rank);
    short_names.insert(short_name(host.plain_name));
  }
  for (const std::string& name : options.hosts) {
    if (!names.contains(name) && !short_names.contains(name) && !names.contains(short_name(name)))
      comparison.missing_hosts.push_back(name);
  }
  comparison.missing_host_count =
      std::max(comparison.missing_hosts.size(), options.host_count - std::min(options.host_count, reporters.size()));
}

/// Hosts can agree and yet not have checked the same code.
Words remark_on_versions(const Fleet& fleet, const std::vector<Fleet::Host>& hosts) {
  Words remarks;
  for (const std::string fact : {"torch", "memprobe"}) {
    std::map<std::string, Words> hosts_by_version;
    for (const Fleet::Host& host : hosts) {
      for (const auto& [name, value] : *host.facts) {
        if (fleet.text(name) == fact) hosts_by_version[fleet.text(value)].push_back(host.name);
      }
    }
    Words parts;
    for (const auto& [version, names] : hosts_by_version) parts.push_back(version + " on " + first_few(names, 3));
    if (parts.size() > 1) remarks.push_back("the hosts differ in their " + fact + " version: " + join(parts, "; "));
  }
  return remarks;
}

/// One stands out if it is a fifth above the median.
void remark_on_peaks(const Fleet::Peaks& all, Words& remarks) {
  constexpr std::size_t kMostNamed = 5;
  for (const auto& [id, as_read] : all) {
    auto peaks = as_read;
    std::ranges::sort(peaks, std::greater());
    const std::uint64_t median = peaks[peaks.size() / 2].first;
    Words high;
    for (const auto& [bytes, whose] : peaks) {
      if (bytes > median + median / 5) high.push_back(roughly_size(bytes) + " in " + whose);
    }
    if (!high.empty())
      remarks.push_back(id + " usually peaks at " + roughly_size(median) + ", but at " + first_few(high, kMostNamed));
  }
}

}  // namespace

bool Comparison::has_regressions() const {
  return std::any_of(groups.begin(), groups.end(),
                     [](const HostGroup& group) { return !group.new_failures.empty() || !group.missing.empty(); });
}

int Comparison::exit_code() const {
  if (!problems.empty() || groups.empty() || missing_host_count != 0 || nothing_checked) return 3;
  if (groups.size() > 1 || has_regressions() || (strict && !shared_failures.empty())) return 1;
  return strict && has_unchecked ? 3 : 0;
}

Comparison compare_reports(const Words& paths, const CompareOptions& options) {
  Fleet fleet;
  if (!options.baseline.empty()) fleet.read({options.baseline});
  std::vector<Fleet::Host> base = fleet.take_hosts();
  fleet.take_peaks();
  fleet.take_causes();
  fleet.read(paths);
  std::vector<Fleet::Host> hosts = fleet.take_hosts();
  std::vector<Fleet::Host*> everyone;
  for (auto* side : {&base, &hosts}) {
    for (Fleet::Host& host : *side) everyone.push_back(&host);
  }
  mark_weak_passes(fleet, everyone);
  if (grouped(fleet, base).size() > 1)
    throw UsageError("--baseline: " + quote(options.baseline) + " holds reports that disagree; give one");

  Comparison comparison{.has_baseline = !base.empty(),
                        .strict = options.strict,
                        .problems = fleet.problems(),
                        .passed_over = fleet.passed_over(),
                        .remarks = remark_on_versions(fleet, hosts)};
  remark_on_peaks(fleet.take_peaks(), comparison.remarks);
  const std::vector<Members> groups = grouped(fleet, hosts);
  find_shared_outcomes(fleet, groups, comparison);
  find_missing_hosts(hosts, options, comparison);
  const Fleet::Causes causes = fleet.take_causes();
  const FactValues usual_facts(fleet, groups.empty() ? Members() : groups[0]);
  for (const Members& members : groups) {
    const Table& outcomes = *members[0]->outcomes;
    HostGroup group{.results = outcomes.size(),
                    .failing = failing_results(fleet, outcomes),
                    .differences = differences(fleet, outcomes, *groups[0][0]->outcomes),
                    .facts = FactValues(fleet, members).apart_from(usual_facts)};
    for (const Fleet::Host* host : members) group.hosts.push_back(host->name);
    if (!base.empty()) compare_with_baseline(differences(fleet, outcomes, *base[0].outcomes), group);
    for (auto* all : {&group.differences, &group.new_failures, &group.missing}) add_messages(causes, members, *all);
    comparison.groups.push_back(std::move(group));
  }
  return comparison;
}

}  // namespace memprobe
