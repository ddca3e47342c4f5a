#include "supervisor/heap/survey/torn_reads.h"

#include <algorithm>

namespace memprobe::heap {
namespace {

/// The walk meets the containers nearest to the variables first, and a wrong one of those misleads the most.
constexpr int kMostFreshChecks = 4096;
constexpr std::uint64_t kMostEntriesReadAgain = 1024;
constexpr std::size_t kFreshCacheBytes = 256 << 10;

std::vector<Address> targets_of(PythonObjects& python, Address object, ObjectKind kind) {
  std::vector<Address> targets;
  if (python.kind_of(object) == kind && entries_of(python, object, kind) <= kMostEntriesReadAgain)
    visit_python_references(python, object, kind, {[&](const Reference& one) { targets.push_back(one.target); }});
  return targets;
}

}  // namespace

TornReads::TornReads(PythonObjects& walked)
    : walked_(walked),
      memory_(walked.memory.image(), kFreshCacheBytes),
      fresh_(memory_, walked.place),
      checks_left_(kMostFreshChecks) {}

bool TornReads::has_changed(const WalkedObject& from, const Reference& reference) {
  using enum ObjectKind;
  const bool is_reused = reference.kind == list || reference.kind == tuple || reference.kind == dict;
  if (!is_reused || !is_pythons(from.kind) || checks_left_ == 0 ||
      entries_of(walked_, from.address, from.kind) > kMostEntriesReadAgain)
    return false;
  --checks_left_;
  const std::vector<Address> walked = targets_of(walked_, reference.target, reference.kind);
  memory_.forget_all();
  const std::vector<Address> around = targets_of(fresh_, from.address, from.kind);
  if (std::ranges::find(around, reference.target) == around.end()) return true;
  if (entries_of(fresh_, reference.target, reference.kind) > kMostEntriesReadAgain) return false;
  const std::vector<Address> now = targets_of(fresh_, reference.target, reference.kind);
  return !walked.empty() && std::ranges::find_first_of(now, walked) == now.end();
}

}  // namespace memprobe::heap
