#include "supervisor/fleet/weak_passes.h"

#include <algorithm>
#include <set>

namespace memprobe {
namespace {

struct CheckedOutcome {
  explicit CheckedOutcome(const std::string& text) : outcome(text.substr(0, text.rfind(kDetectorsMark))) {
    for (const std::string& detector : split(text.substr(outcome.size() + 1), ',')) {
      // Whether the driver's count could be used depends on who else was on the GPU.
      if (!detector.empty() && detector != "driver-bytes") detectors.insert(detector);
      if (detector.starts_with("compute-sanitizer")) detectors.insert("guard-bands");  // it finds all that they do
    }
  }

  std::string outcome;
  std::set<std::string> detectors;
};

std::string compared_outcome(const CheckedOutcome& mine, const std::vector<CheckedOutcome>& others) {
  std::set<std::string> lacking;
  for (const auto& [outcome, detectors] : others) {
    if (outcome.starts_with("fail") ||
        (outcome.starts_with("pass") &&
         std::includes(detectors.begin(), detectors.end(), mine.detectors.begin(), mine.detectors.end())))
      std::set_difference(detectors.begin(), detectors.end(), mine.detectors.begin(), mine.detectors.end(),
                          std::inserter(lacking, lacking.end()));
  }
  if (!mine.outcome.starts_with("pass") || lacking.empty()) return mine.outcome;
  return mine.outcome + " without " + join({lacking.begin(), lacking.end()}, ", ");
}

}  // namespace

void mark_weak_passes(Fleet& fleet, const std::vector<Fleet::Host*>& hosts) {
  std::map<const Table*, const Table*> tables;
  for (const Fleet::Host* host : hosts) tables[host->outcomes] = nullptr;
  std::map<std::uint32_t, std::map<std::uint32_t, std::uint32_t>> by_id;  // from each outcome to what it becomes
  for (const auto& entry : tables) {
    for (const auto& [id, outcome] : *entry.first) by_id[id][outcome] = 0;
  }
  for (auto& [id, outcomes] : by_id) {
    std::vector<CheckedOutcome> all;
    for (const auto& entry : outcomes) all.emplace_back(fleet.text(entry.first));
    auto mine = all.begin();
    for (auto& entry : outcomes) entry.second = fleet.number_of(compared_outcome(*mine++, all));
  }
  for (auto& [table, marked] : tables) {
    Table copy = *table;
    for (auto& [id, outcome] : copy) outcome = by_id[id][outcome];
    marked = fleet.shared(std::move(copy));
  }
  for (Fleet::Host* host : hosts) host->outcomes = tables[host->outcomes];
}

}  // namespace memprobe
