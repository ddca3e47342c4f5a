#include "supervisor/program/looks/variable_uses.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "common/base/errors.h"
#include "supervisor/process/installation.h"
#include "supervisor/process/process.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/program/program_stacks.h"

namespace memprobe {
namespace {

constexpr double kSecondsForLiveness = 60;

nlohmann::json question_about(const heap::OwnVariable& variable, const fs::path& path) {
  const heap::CodePlace& code = variable.code;
  return {{"name", variable.name},
          {"offset", variable.offset},
          {"path", path.string()},
          {"function", code.function},
          {"first_line", code.first_line},
          {"line_table", std::vector<unsigned char>(code.line_table.begin(), code.line_table.end())}};
}

}  // namespace

VariableUses::Interpreter VariableUses::interpreter_of(pid_t pid) {
  std::error_code ignored;
  const fs::path program = fs::read_symlink(fmt::format("/proc/{}/exe", pid), ignored);
  struct stat process {};
  if (!program.filename().string().starts_with("python") || stat(fmt::format("/proc/{}", pid).c_str(), &process) != 0)
    return {};
  return {program, process.st_uid, process.st_gid};
}

std::uint32_t VariableUses::number_of(const heap::OwnVariable& variable, pid_t pid) {
  const auto known = std::ranges::find(entries_, variable, &Entry::variable);
  const auto position = static_cast<std::uint32_t>(known - entries_.begin());
  if (known == entries_.end())
    entries_.push_back({.variable = variable, .path = working_folder_of(pid) / variable.code.file});
  if (entries_[position].interpreter.program.empty()) entries_[position].interpreter = interpreter_of(pid);
  return position + 1;
}

/// The script is passed as text, since the job's user may not be able to read its file.
void VariableUses::ask(const Interpreter& interpreter, const std::vector<Entry*>& entries) {
  nlohmann::json questions;
  for (const Entry* entry : entries) questions.push_back(question_about(entry->variable, entry->path));
  const UniqueFd input(memfd_create("questions", MFD_CLOEXEC));
  const std::optional<std::string> script = read_file(shared_path("python/liveness.py"));
  if (!input || !script ||
      !write_all(input.get(), questions.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace)))
    return;
  Command command{.arguments = {interpreter.program, "-I", "-S", "-B", "-c", *script}, .descriptors = {input.get()}};
  if (interpreter.user != geteuid()) command.user = {interpreter.user, interpreter.group};
  const Words answers = split(run_to_end(command, kSecondsForLiveness).answer, '\n');
  for (std::size_t i = 0; i < std::min(answers.size() - 1, entries.size()); ++i) {
    const heap::OwnVariable& variable = entries[i]->variable;
    const auto answer = nlohmann::json::parse(answers[i], nullptr, false);
    if (answer.contains("is_carried") && answer["is_carried"].is_boolean())
      entries[i]->is_carried = answer["is_carried"].get<bool>();
    if (answer.contains("lines") && variable.is_freed_quietly)
      entries[i]->idle = {variable.name,   variable.code.file,  variable.code.function, answer["line"],
                          answer["lines"], answer["is_before"], answer["needs_none"]};
  }
}

void VariableUses::judge(const std::set<std::uint32_t>& numbers) {
  std::map<Interpreter, std::vector<Entry*>> open;
  for (const std::uint32_t number : numbers) {
    Entry& entry = entries_.at(number - 1);
    if (!entry.interpreter.program.empty() && !std::exchange(entry.is_judged, true))
      open[entry.interpreter].push_back(&entry);
  }
  try {
    for (const auto& [interpreter, entries] : open) ask(interpreter, entries);
  } catch (const CannotCheck&) {
    return;  // such a saving is only advice
  }
}

std::optional<bool> VariableUses::is_carried(std::uint32_t number) {
  if (number == 0) return std::nullopt;
  judge({number});
  return entries_.at(number - 1).is_carried;
}

const IdleVariable* VariableUses::idle(std::uint32_t number) const {
  const Entry* entry = number != 0 ? &entries_.at(number - 1) : nullptr;
  return entry != nullptr && entry->idle ? &*entry->idle : nullptr;
}

}  // namespace memprobe
