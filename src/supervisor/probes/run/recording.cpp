#include "supervisor/probes/run/recording.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "common/base/plan_text.h"
#include "supervisor/libtorch/elf_needs.h"
#include "supervisor/libtorch/imports.h"
#include "supervisor/probes/op/operator_names.h"
#include "supervisor/probes/subcommand.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxLinesToTry = 12;

std::string namespace_of(const std::string& name) { return name.substr(0, name.find("::")); }

/// Of the libraries that register operators, only those that have the namespace's name in them. memprobe finds
/// torchvision's by itself.
Words libraries_for(const std::string& name, Words loaded) {
  std::erase_if(loaded, [&](const std::string& path) {
    std::error_code ignored;
    if (!fs::is_regular_file(path, ignored) || fs::path(path).parent_path().filename() == "torchvision") return true;
    return read_elf_needs(path).registers_kernels && map_file(path).text().find(name) == std::string_view::npos;
  });
  return operator_libraries(loaded);
}

}  // namespace

Recording::Recording(std::string_view lines) {
  std::map<std::string, std::size_t> position_of;
  std::map<std::string, Words> loaded;
  std::map<std::string, std::vector<Parameter>> strings_of;
  for (const std::string& line : split(lines, '\n')) {
    const Json entry = Json::parse(line, nullptr, false);
    if (!entry.is_object()) continue;
    if (entry.contains("torch") && python_.empty()) python_ = entry["torch"];
    if (entry.contains("namespace")) append(loaded[entry["namespace"]], entry.at("libraries").get<Words>());
    for (const std::string& name : entry.value("strings", Words()))
      strings_of[entry.at("operator")].push_back({name, "str"});
    if (entry.contains("left_out")) append(left_out_[entry.at("reason")], {entry["left_out"].get<std::string>()});
    if (entry.contains("suspect")) suspects_.push_back(entry["suspect"].get<Words>());
    if (!entry.contains("serial")) continue;
    const auto [position, is_new] = position_of.try_emplace(entry["serial"], calls_.size());
    (is_new ? calls_.emplace_back() : calls_[position->second]) = entry.value("call", Words());
  }
  for (auto& [name, paths] : loaded) libraries_[name] = libraries_for(name, std::move(paths));
  for (std::vector<Words>* list : {&calls_, &suspects_}) {
    std::erase_if(*list, [&](const Words& call) {
      const std::string reason = call.empty() ? "" : reason_to_leave_out({call[0], "", strings_of[call[0]]});
      if (!reason.empty()) append(left_out_[reason], {without_overload(call[0])});
      return call.empty() || !reason.empty();
    });
  }
}

Words Recording::line_for(const Words& call) const {
  Words line{"op"};
  line.insert(line.end(), call.begin(), call.end());
  const auto libraries = libraries_.find(namespace_of(call[0]));
  for (const std::string& library : libraries == libraries_.end() ? Words() : libraries->second)
    line.insert(line.end(), {"--load", library});
  return line;
}

Recording::PlanText Recording::plan() const {
  // Each operator gets its first line before any gets its second, so that the limit on size drops no operator.
  std::map<std::string, std::size_t> counts;
  std::set<Words> seen;
  std::multimap<std::size_t, std::size_t> by_turn;
  for (std::size_t i = 0; i < calls_.size(); ++i) {
    if (seen.insert(calls_[i]).second) by_turn.emplace(counts[calls_[i][0]]++, i);
  }
  std::map<std::string, Words> left_out = left_out_;
  std::map<std::size_t, std::string> lines;
  std::size_t room = kMaxPlanBytes / 2;
  for (const auto& [turn, position] : by_turn) {
    constexpr std::size_t kMaxLinesOfOperator = 128;
    std::string line = shell_command(line_for(calls_[position])) + "\n";
    if (line.size() > room || turn >= kMaxLinesOfOperator) {
      append(left_out["the plan has enough calls of it"], {without_overload(calls_[position][0])});
      continue;
    }
    room -= line.size();
    lines[position] = std::move(line);
  }
  PlanText plan{
      "# Written by memprobe run --record. memprobe check runs it, and memprobe hunt --from starts from it.\n",
      lines.size()};
  for (const auto& [reason, operators] : left_out) {
    plan.notes.push_back(fmt::format("calls of {} were not recorded: {}", first_few(operators, 5), reason));
    plan.text += printable(fmt::format("# Calls of {} are left out: {}", join(operators, ", "), reason)) + "\n";
  }
  for (const auto& [position, line] : lines) plan.text += line;
  return plan;
}

std::vector<Words> Recording::lines_of(const std::string& operator_name) const {
  std::vector<Words> lines;
  const auto add = [&](const Words& call) {
    if (lines.size() < kMaxLinesToTry && without_overload(call[0]) == without_overload(operator_name))
      append(lines, {line_for(call)});
  };
  std::for_each(suspects_.begin(), suspects_.end(), add);
  std::for_each(calls_.rbegin(), calls_.rend(), add);
  return lines;
}

}  // namespace memprobe
