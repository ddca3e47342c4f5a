#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "supervisor/probes/pin/pin.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxFindings = 20;

/// Walks the batch before and after side by side.
class BatchJudge {
 public:
  explicit BatchJudge(Result& result) : result_(result) {}

  /// `chooser` is the class above them whose own `pin_memory` ran, if there is one.
  void compare(const BatchView& before, const BatchView& after, const std::string& path,
               const std::string& chooser = "") {
    if (before.own_pin == OwnPin::passed_over && chooser.empty()) passed_over_.emplace_back(path, before.type);
    if (before.type == "tuple" && after.type == "list") {
      result_.notes.push_back(path + " was a tuple and came back as a list, as PyTorch does on purpose up to 2.6");
    } else if (before.kind != after.kind || (before.kind != "tensor" && before.type_id != after.type_id)) {
      const char* article = before.type == after.type ? "another class called " : "";
      return report(FindingKind::structure_changed, path,
                    fmt::format("was {} and came back as {}{}", before.type, article, after.type));
    }
    if (before.content != after.content) {
      return report(FindingKind::structure_changed, path,
                    fmt::format("was {} and came back as {}", before.content, after.content));
    }
    if (before.kind == "tensor") {
      ++tensors_;
      pinned_ += after.pinned ? 1 : 0;
      if (!after.pinned && chooser.empty()) report(FindingKind::not_pinned, path, "came back without being pinned");
      if (!after.pinned && !chooser.empty()) left_pageable_[chooser].push_back(path);
    }
    if (keys_of(before) != keys_of(after)) {
      return report(FindingKind::structure_changed, path,
                    fmt::format("had {} and came back with {}", listing(before), listing(after)));
    }
    const std::string& inner_chooser = chooser.empty() && before.own_pin == OwnPin::ran ? before.type : chooser;
    // Items come first, in the same order. Attributes have none, and new ones do no harm.
    for (std::size_t i = 0; i < before.children.size(); ++i) {
      const BatchView& child = before.children[i];
      const auto same = child.attribute ? std::ranges::find(after.children, child.key, &BatchView::key)
                                        : after.children.begin() + static_cast<std::ptrdiff_t>(i);
      same == after.children.end() ? report(FindingKind::structure_changed, path + child.key, "was lost")
                                   : compare(child, *same, path + child.key, inner_chooser);
    }
  }

  /// Says what became of the classes' own `pin_memory` methods.
  void finish() {
    for (const auto& [path, type] : passed_over_)
      report(FindingKind::not_pinned, path,
             fmt::format("is a {} with a pin_memory of its own, which the pin function passed over", type));
    for (const auto& [type, paths] : left_pageable_)
      result_.notes.push_back(
          fmt::format("{}.pin_memory ran, and chose to leave {} pageable", type, first_few(paths, 5)));
  }

  [[nodiscard]] std::uint64_t tensors() const { return tensors_; }
  [[nodiscard]] std::uint64_t pinned() const { return pinned_; }

 private:
  static Words keys_of(const BatchView& node) {
    Words keys;
    for (const BatchView& child : node.children) {
      if (!child.attribute) keys.push_back(child.key);
    }
    return keys;
  }

  static std::string listing(const BatchView& node) {
    const Words keys = keys_of(node);
    if (keys.empty() || keys[0] == "[0]") return counted(keys.size(), "item");
    return "the fields " + abbreviate(join(keys, " "), 200);
  }

  void report(FindingKind kind, const std::string& path, const std::string& what) {
    if (reported_[kind]++ < kMaxFindings)
      result_.findings.push_back({.kind = kind, .message = path + " " + what, .buffer = Buffer{path}});
  }

  Result& result_;
  std::map<FindingKind, std::size_t> reported_;
  std::vector<std::pair<std::string, std::string>> passed_over_;  ///< a path and its type
  std::map<std::string, Words> left_pageable_;
  std::uint64_t tensors_ = 0;
  std::uint64_t pinned_ = 0;
};

}  // namespace

void judge_batch(const BatchEvidence& seen, Result& result) {
  result.detectors = {"structure", seen.really_pinned ? "is-pinned" : "recorded-pin-calls"};
  if (seen.thrown) {
    result.status = Status::rejected;
    result.reason = *seen.thrown;
    return;
  }
  if (!seen.really_pinned)
    result.notes.emplace_back(
        "checked structure only: no GPU was used, so pin calls were recorded and no page was locked");
  result.status = Status::pass;
  BatchJudge judge(result);
  judge.compare(seen.before, seen.after, "batch");
  judge.finish();
  result.metrics = {{"tensors", judge.tensors()}, {"pinned_tensors", judge.pinned()}};
  result.summary = fmt::format("structure kept, {} of {} pinned", judge.pinned(), counted(judge.tensors(), "tensor"));
}

}  // namespace memprobe
