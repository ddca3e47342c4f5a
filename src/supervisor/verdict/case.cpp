#include "supervisor/verdict/case.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "common/base/errors.h"
#include "common/base/numbers.h"

namespace memprobe {

Program* program_of(Work& work) {
  if (auto* request = std::get_if<OperatorRequest>(&work)) return &request->program;
  if (auto* request = std::get_if<LeakRequest>(&work)) return &request->program;
  return nullptr;
}

const Program* program_of(const Work& work) { return program_of(const_cast<Work&>(work)); }

std::string case_id(const std::string& probe, const CaseLabel& label, const std::string& device) {
  constexpr std::size_t kMaxLength = 160;
  std::string name = label.name;
  bool after_option = false;
  for (std::size_t i = 0; label.name.empty() && i < label.words.size(); ++i) {
    const bool option = label.words[i].starts_with("--");
    if (i != 0) name += after_option && !option ? '=' : ',';
    name += label.words[i].substr(option ? 2 : 0);
    after_option = option;
  }
  if (name.size() > kMaxLength) name = fmt::format("{}{:016x}", abbreviate(name, kMaxLength - 19), stable_hash(name));
  return fmt::format("{}/{}/{}", probe, device, name);
}

double timeout_seconds(const Case& planned, const Settings& settings, double slowdown) {
  const double by_size = slowdown * (10 + static_cast<double>(planned.launch.memory_bytes) / (2 * kMiB));
  return planned.launch.timeout_seconds.value_or(settings.timeout_seconds.value_or(by_size));
}

bool needs_torch(const Work& work) {
  if (const auto* align = std::get_if<AlignRequest>(&work)) return align->allocator == Allocator::torch;
  if (const auto* lock = std::get_if<LockRequest>(&work)) return lock->method == PinMethod::torch;
  if (const auto* program = std::get_if<ProgramRequest>(&work)) return program->own_script;
  return !std::holds_alternative<Trouble>(work);
}

void limit_cases(std::initializer_list<std::size_t> list_lengths) {
  std::uint64_t count = 1;
  for (const std::size_t length : list_lengths) count = saturating_multiply(count, std::max<std::size_t>(length, 1));
  if (count > kMaxCases)
    throw UsageError(fmt::format("the lists multiply into {} cases, and the limit is {}", count, kMaxCases));
}

void require_arguments(const Words& names, const std::vector<Schema>& schemas) {
  std::set<std::string> known;
  for (const Schema& schema : schemas) {
    for (const Parameter& parameter : schema.arguments) known.insert(parameter.name);
  }
  for (const std::string& name : names) {
    if (!known.contains(name))
      throw UsageError(fmt::format("--keep: no argument is named {}; there are {}", quote(name),
                                   first_few({known.begin(), known.end()}, 12)));
  }
}

void require_a_runnable_case(const std::vector<Case>& cases) {
  const auto is_misuse = [](const Case& planned) {
    const auto* trouble = std::get_if<Trouble>(&planned.work);
    return trouble != nullptr && trouble->obstacle == Obstacle::misuse;
  };
  if (std::all_of(cases.begin(), cases.end(), is_misuse)) throw UsageError(std::get<Trouble>(cases.at(0).work).reason);
}

ProgramRequest on_one_side(ProgramRequest request, Side side) {
  request.options.side = side;
  request.has_stdin = side == Side::end;
  request.options.records = request.options.records && side == Side::end;
  return request;
}

}  // namespace memprobe
