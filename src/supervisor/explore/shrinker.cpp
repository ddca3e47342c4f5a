#include "supervisor/explore/shrinker.h"

#include <utility>

#include "common/base/names.h"
#include "supervisor/verdict/fingerprint.h"

namespace memprobe {

Case without_proof(Case planned) {
  planned.rules.needs_no_proof = [](const Result&) { return true; };
  return planned;
}

Shrinker::Shrinker(Outcome found, std::size_t max_tries, Admit admit)
    : found_(std::move(found)), max_tries_(max_tries), admit_(std::move(admit)), tried_{found_.planned.label.words} {
  // Each try at a hang costs a whole timeout, and a smaller case that ends says little.
  if (!found_.result.findings.empty() && !is_hang(found_.result)) go_on_from(found_.planned);
}

void Shrinker::go_on_from(const Case& planned) {
  std::vector<Case> smaller = planned.family.smaller ? planned.family.smaller() : std::vector<Case>();
  candidates_.assign(std::move_iterator(smaller.begin()), std::move_iterator(smaller.end()));
}

std::optional<Case> Shrinker::next(bool hurry) {
  if (stage_ == Stage::done) return std::nullopt;
  if (stage_ == Stage::twin) return without_proof(candidates_.front().family.twin());
  for (; !candidates_.empty() && !hurry && tried_.size() <= max_tries_; candidates_.pop_front()) {
    Case& candidate = candidates_.front();
    if (admit_(candidate) && tried_.insert(candidate.label.words).second) return without_proof(candidate);
  }
  stage_ = smallest_ ? Stage::confirm : Stage::done;
  return smallest_;
}

void Shrinker::take(Result result) {
  const Finding& first = found_.result.findings.at(0);
  const bool same = !result.findings.empty() && fingerprint(result.findings[0]) == fingerprint(first);
  const Stage stage = std::exchange(stage_, stage_ == Stage::confirm ? Stage::done : Stage::smaller);
  if (stage == Stage::confirm) {
    if (!same) return;
    const InputClass found_on = found_.result.input_class.value_or(InputClass::arbitrary);
    const bool left_class = found_on != result.input_class.value_or(InputClass::arbitrary);
    result.notes.push_back("shrunk from " + abbreviate(shell_command(found_.planned.label.words), 400) +
                           (left_class ? ", which is " + name_of(found_on) + " input" : ""));
    for (Finding& finding : result.findings) finding.count = first.count;
    found_ = {smallest_.value(), std::move(result)};
  } else if (stage == Stage::smaller && same && candidates_.front().family.twin) {
    stage_ = Stage::twin;
  } else if (stage == Stage::smaller ? same : result.status == Status::pass) {
    go_on_from(smallest_.emplace(std::move(candidates_.front())));
  }
}

}  // namespace memprobe
