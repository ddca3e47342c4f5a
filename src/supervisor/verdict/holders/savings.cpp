#include "supervisor/verdict/holders/savings.h"

#include <algorithm>

#include "supervisor/verdict/frames.h"
#include "supervisor/verdict/growth/levels.h"

namespace memprobe {
namespace {

constexpr std::int64_t kPartsOfLeastSaving = 20;

/// What one change would free: its kind, and the variable at which the paths start.
using Change = std::pair<SavingKind, std::string>;

struct Candidate {
  std::map<std::uint32_t, std::int64_t> bytes_by_site;  ///< at the peak
  Holdings holdings;
  /// For no-grad, the lines to be wrapped. For an idle variable, those on which it would be gone.
  Stack lines;
  Stack python_stack;
};

bool is_same_line(const Frame& one, const Frame& other) { return one.line == other.line && one.file == other.file; }

/// The innermost frame that is on one of the lines, or the end.
Stack::const_iterator find_line(const Stack& stack, const Stack& lines) {
  return std::ranges::find_first_of(stack, lines, is_same_line);
}

/// For no-grad: the end of the lines to be wrapped.
int last_line_of(const Change& change, const Candidate& candidate) {
  int last = 0;
  for (const Frame& line : change.first == SavingKind::no_grad ? candidate.lines : Stack()) {
    if (line.function == candidate.python_stack[0].function && line.file == candidate.python_stack[0].file)
      last = std::max(last, line.line);
  }
  return last;
}

struct GraphSite {
  std::uint32_t site = 0;
  std::int64_t bytes = 0;
  Stack frames;           ///< the outermost first
  std::size_t first = 0;  ///< under which no graph ever ran
};

/// no_grad may go round any frame from that one on, and belongs no deeper than the call of a model. False if there is
/// none.
bool cut_to_wrappable(GraphSite& site, const Stack& lines_that_ran) {
  Stack& frames = site.frames;
  const auto has_run = [&](const Frame& one) { return std::ranges::count(lines_that_ran, one) != 0; };
  const auto first = std::ranges::find_if_not(frames, has_run);
  // Under no_grad, a TransformerEncoder takes another path, which gives other values for padding.
  const auto changes_results = [](const Frame& one) { return one.file.ends_with("/torch/nn/modules/transformer.py"); };
  if (first == frames.end() || std::ranges::any_of(frames, changes_results)) return false;
  site.first = static_cast<std::size_t>(first - frames.begin());
  auto end = std::find_if(first + 1, frames.end(), [&](const Frame& one) {
    return one.file.ends_with("/nn/modules/module.py") || has_run(one);
  });
  if (std::none_of(first, end, is_users_python_frame) && std::ranges::any_of(frames, is_users_python_frame))
    return false;
  while (std::any_of(first, end, is_users_python_frame) && !is_users_python_frame(*(end - 1))) --end;
  frames.erase(end, frames.end());
  return true;
}

/// They lie in the innermost function that all sites go through. The first with much of the bytes stands for them.
Candidate lines_to_wrap(const std::vector<GraphSite>& sites) {
  const Stack& some = sites[0].frames;
  std::size_t depth = some.size();
  std::int64_t most_bytes = 0;
  for (const GraphSite& one : sites) {
    const auto [own, other] = std::ranges::mismatch(one.frames, some);
    const bool is_in_same_function = own != one.frames.end() && other != some.end() && own->function == other->function;
    depth = std::min(depth, static_cast<std::size_t>(own - one.frames.begin()) + (is_in_same_function ? 1 : 0));
    most_bytes = std::max(most_bytes, one.bytes);
  }
  Candidate candidate;
  for (const GraphSite& one : sites) {
    const Stack place(one.frames.rend() - static_cast<std::ptrdiff_t>(std::max(depth, one.first + 1)),
                      one.frames.rend());
    candidate.bytes_by_site[one.site] = one.bytes;
    candidate.lines.push_back(place[0]);
    if (4 * one.bytes >= most_bytes &&
        (candidate.python_stack.empty() || place[0].line < candidate.python_stack[0].line))
      candidate.python_stack = place;
  }
  return candidate;
}

class SavingsJudge {
 public:
  SavingsJudge(const PeakEvidence& evidence, const HoldingHistory& history) : evidence_(evidence), history_(history) {}

  std::vector<Saving> savings() {
    std::map<Change, Candidate> candidates;
    for (const SiteLevel& level : evidence_.peak.sites) {
      const SiteHoldings* known = history_.of(level.site, evidence_.peak.pauses);
      for (const Holding& holding : known != nullptr ? known->holdings : Holdings()) {
        const std::optional<Change> change = change_for(holding);
        if (!change || (change->first == SavingKind::no_grad && !never_ran(level.site))) continue;
        candidates[*change].bytes_by_site[level.site] = freed_of(*known, level.bytes(), *change);
        candidates[*change].holdings.push_back(holding);
      }
    }
    std::vector<Saving> found;
    for (const auto& [change, all] : candidates) {
      std::int64_t bytes = 0;
      for (const auto& [site, part] : all.bytes_by_site) bytes += part;
      if (!is_worth_it(bytes)) continue;
      for (const Candidate& one :
           change.first == SavingKind::no_grad ? by_place_to_wrap(all) : std::vector{located(all)}) {
        const IdleVariable* idle = idle_variable_of(one.holdings[0]);
        const Saving saving{change.first,
                            saving_of(change, one),
                            one.python_stack,
                            holder_of(one.holdings),
                            idle != nullptr ? idle->name : "",
                            idle != nullptr && idle->is_before,
                            idle != nullptr && idle->needs_none,
                            last_line_of(change, one)};
        if (is_worth_it(saving.bytes)) found.push_back(saving);
      }
    }
    std::ranges::stable_sort(found, std::greater(), &Saving::bytes);
    return found;
  }

 private:
  [[nodiscard]] const IdleVariable* idle_variable_of(const Holding& holding) const {
    const auto found = evidence_.idle_variables.find(holding.variable);
    return found != evidence_.idle_variables.end() ? &found->second : nullptr;
  }

  [[nodiscard]] std::optional<Change> change_for(const Holding& holding) const {
    const std::string root = holding.paths.empty() || holding.paths[0].empty() ? "" : holding.paths[0][0].text;
    // A graph is needed while it is built, and no look tells that moment from those at which it holds itself.
    const bool is_by_pack_hook = !root.empty() && holding.paths[0][0].kind == StepKind::pack_hook;
    if (holding.allows_no_saving || is_by_pack_hook) return std::nullopt;
    switch (holding.kind) {
      case HoldingKind::cycle: return Change(SavingKind::cycle, "");
      case HoldingKind::traceback: return Change(SavingKind::traceback, root);
      case HoldingKind::graph:  // a tensor that it has not saved is on a `ctx`, which is filled under no_grad too
        return holding.role != Role::tensors ? std::optional(Change(SavingKind::no_grad, "")) : std::nullopt;
      case HoldingKind::view: return Change(SavingKind::view, root);
      default:
        return idle_variable_of(holding) != nullptr ? std::optional(Change(SavingKind::idle, root)) : std::nullopt;
    }
  }

  [[nodiscard]] bool is_worth_it(std::int64_t bytes) const {
    return kPartsOfLeastSaving * bytes >= evidence_.peak.live_bytes;
  }

  [[nodiscard]] SiteFacts facts_of(std::uint32_t site) const {
    return evidence_.sites.contains(site) ? evidence_.sites.at(site) : SiteFacts();
  }

  [[nodiscard]] bool never_ran(std::uint32_t site) const {
    const GraphFate fate = facts_of(site).graph_fate;
    return fate == GraphFate::dropped || (fate == GraphFate::unknown && evidence_.ended_well);
  }

  const Stack& stack_numbered(std::uint32_t number) {
    return stacks_.contains(number) ? stacks_[number] : stacks_[number] = evidence_.python_stack_of(number);
  }

  const Stack& stack_of(std::uint32_t site) { return stack_numbered(facts_of(site).python_stack); }

  /// What a site has gained since the walk is taken to be held in the same way, except by a variable.
  [[nodiscard]] std::int64_t freed_of(const SiteHoldings& known, std::int64_t site_bytes, const Change& change) const {
    std::int64_t held = 0;
    std::int64_t used = 0;
    for (const Holding& holding : known.holdings) {
      held += change_for(holding) == change ? holding.bytes : 0;
      used += change_for(holding) == change ? holding.used_bytes : 0;
    }
    if (held == 0 || change.first == SavingKind::idle) return std::min(held, site_bytes);
    const auto now = static_cast<double>(std::max<std::int64_t>(site_bytes - (known.bytes - held), 0));
    return static_cast<std::int64_t>(now * (1 - static_cast<double>(used) / static_cast<double>(held)));
  }

  Candidate located(Candidate candidate) {
    if (const IdleVariable* idle = idle_variable_of(candidate.holdings[0])) {
      for (const int line : idle->lines) candidate.lines.push_back({idle->function, "python", idle->file, line});
      candidate.python_stack = {{idle->function, "python", idle->file, idle->line}};
    } else {
      candidate.python_stack = stack_of(
          std::ranges::max_element(candidate.bytes_by_site, {}, [](const auto& one) { return one.second; })->first);
    }
    return candidate;
  }

  /// The candidate for each function in which lines would be wrapped.
  std::vector<Candidate> by_place_to_wrap(const Candidate& all) {
    Stack lines_that_ran;
    for (const std::uint32_t stack : evidence_.stacks_that_ran) {
      for (const Frame& frame : stack_numbered(stack)) {
        if (std::ranges::count(lines_that_ran, frame) == 0) lines_that_ran.push_back(frame);
      }
    }
    std::map<std::pair<std::string, std::string>, std::vector<GraphSite>> by_function;
    std::int64_t balance = 0;
    for (const auto& [site, bytes] : all.bytes_by_site) {
      GraphSite one{site, bytes, Stack(stack_of(site).rbegin(), stack_of(site).rend())};
      const bool is_wrappable = cut_to_wrappable(one, lines_that_ran);
      if (is_wrappable) by_function[{one.frames[one.first].file, one.frames[one.first].function}].push_back(one);
      balance += is_wrappable ? bytes : -kPartsOfLeastSaving * bytes;
    }
    // A part of the graph that cannot be wrapped may or may not go with the rest.
    if (balance < 0) return {};
    std::vector<Candidate> candidates;
    candidates.reserve(by_function.size());
    for (const auto& [function, sites] : by_function) {
      Candidate one = lines_to_wrap(sites);
      one.holdings = all.holdings;
      const Frame& first = one.python_stack[0];
      const auto lies_between = [&, last = last_line_of({SavingKind::no_grad, ""}, one)](const Frame& ran) {
        return ran.file == first.file && ran.line >= first.line && ran.line <= last;
      };
      if (std::ranges::none_of(lines_that_ran, lies_between)) candidates.push_back(std::move(one));
    }
    return candidates;
  }

  /// The same lines may be reached by another call, at which no walk took place. This is the site of the peak that has
  /// the same frames from the function of the change inward.
  std::optional<std::uint32_t> twin_of(std::uint32_t site, const Candidate& candidate) {
    const auto inner_part = [&](std::uint32_t one) {
      const Stack& stack = stack_of(one);
      const auto outermost = std::ranges::find_if(stack, [&](const Frame& frame) {
        return frame.file == candidate.lines[0].file && frame.function == candidate.lines[0].function;
      });
      return Stack(stack.begin(), outermost == stack.end() ? outermost : outermost + 1);
    };
    std::optional<std::uint32_t> twin;
    const Stack own = inner_part(site);
    for (const auto& [other, bytes] : candidate.bytes_by_site) {
      if ((!twin || bytes > candidate.bytes_by_site.at(*twin)) && inner_part(other) == own) twin = other;
    }
    return twin;
  }

  /// At the line that makes a view, its whole storage is still there, and its clone too. So this may be negative.
  [[nodiscard]] std::int64_t freed_while_cloning(const SiteLevel& level, const Change& change) const {
    const SiteHoldings& known = *history_.of(level.site, evidence_.peak.pauses);
    Holding views;
    for (const Holding& holding : known.holdings) {
      if (change_for(holding) != change) continue;
      views.bytes += holding.bytes;
      views.used_bytes += holding.used_bytes;
      views.blocks += holding.blocks;
    }
    const std::int64_t blocks = std::max<std::int64_t>(views.blocks, 1);
    const double unused =
        1 - static_cast<double>(views.used_bytes) / static_cast<double>(std::max<std::int64_t>(views.bytes, 1));
    const std::int64_t of_earlier = scaled(level.bytes() - views.bytes / blocks, unused);
    return std::min(freed_of(known, level.bytes(), change), of_earlier) - views.used_bytes / blocks;
  }

  std::int64_t freed_at(const HighMoment& moment, const Change& change, const Candidate& candidate) {
    const auto is_under_lines = [&](const Stack& stack) { return find_line(stack, candidate.lines) != stack.end(); };
    if (change.first == SavingKind::idle && !is_under_lines(stack_numbered(moment.python_stack))) return 0;
    std::int64_t bytes = 0;
    for (const SiteLevel& level : moment.sites) {
      if (change.first == SavingKind::no_grad && !is_under_lines(stack_of(level.site))) continue;
      const SiteHoldings* known = history_.of(level.site, moment.pauses);
      if (known == nullptr && !candidate.lines.empty()) {
        const auto [twin, is_new] = twins_.try_emplace(level.site);
        if (is_new) twin->second = twin_of(level.site, candidate);
        if (twin->second) known = history_.of(*twin->second, evidence_.peak.pauses);
      }
      if (change.first == SavingKind::view && candidate.bytes_by_site.contains(level.site) &&
          stack_of(level.site) == stack_numbered(moment.python_stack)) {
        bytes += freed_while_cloning(level, change);
      } else if (known != nullptr) {
        bytes += freed_of(*known, level.bytes(), change);
      }
    }
    return bytes;
  }

  /// After the change, the peak is the highest that any moment has left.
  std::int64_t saving_of(const Change& change, const Candidate& candidate) {
    twins_.clear();
    const HighMoment& peak = evidence_.peak;
    std::int64_t highest = std::max(evidence_.floor_bytes, peak.live_bytes - freed_at(peak, change, candidate));
    for (const HighMoment& moment : evidence_.other_moments) {
      if (moment.live_bytes > highest || change.first == SavingKind::view)
        highest = std::max(highest, moment.live_bytes - freed_at(moment, change, candidate));
    }
    return peak.live_bytes - highest;
  }

  const PeakEvidence& evidence_;
  const HoldingHistory& history_;
  std::map<std::uint32_t, Stack> stacks_;
  std::map<std::uint32_t, std::optional<std::uint32_t>> twins_;
};

}  // namespace

std::vector<Saving> savings_in(const PeakEvidence& evidence, const HoldingHistory& history) {
  return SavingsJudge(evidence, history).savings();
}

}  // namespace memprobe
