#include "supervisor/program/looks/idle_variables.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "common/base/errors.h"
#include "supervisor/process/installation.h"
#include "supervisor/process/process.h"

namespace memprobe {
namespace {

constexpr double kSecondsForLiveness = 60;

std::vector<unsigned char> as_numbers(const std::string& bytes) { return {bytes.begin(), bytes.end()}; }

nlohmann::json question_about(const heap::OwnVariable& variable) {
  const heap::CopiedCode& code = variable.code;
  return {{"name", variable.name},
          {"offset", variable.offset},
          {"is_module", code.function == "<module>"},
          {"first_line", code.first_line},
          {"bytecode", as_numbers(code.bytecode)},
          {"line_table", as_numbers(code.line_table)},
          {"exception_table", as_numbers(code.exception_table)},
          {"constants", code.constants},
          {"names", code.names},
          {"variables", code.variables},
          {"inner_names", code.inner_names}};
}

}  // namespace

IdleVariables::Interpreter IdleVariables::interpreter_of(pid_t pid) {
  std::error_code ignored;
  const fs::path program = fs::read_symlink(fmt::format("/proc/{}/exe", pid), ignored);
  struct stat process {};
  if (!program.filename().string().starts_with("python") || stat(fmt::format("/proc/{}", pid).c_str(), &process) != 0)
    return {};
  return {program, process.st_uid, process.st_gid};
}

std::uint32_t IdleVariables::number_of(const heap::OwnVariable& variable, pid_t pid) {
  const auto key_of = [](const heap::OwnVariable& one) {
    return std::tie(one.offset, one.name, one.code.first_line, one.code.function, one.code.file, one.code.line_table);
  };
  const auto known =
      std::ranges::find_if(entries_, [&](const Entry& one) { return key_of(one.variable) == key_of(variable); });
  const auto position = static_cast<std::uint32_t>(known - entries_.begin());
  if (known == entries_.end()) entries_.push_back({variable});
  if (entries_[position].interpreter.program.empty()) entries_[position].interpreter = interpreter_of(pid);
  return position + 1;
}

/// The script is passed as text, since the job's user may not be able to read its file. Each line of the answer has the
/// line that last named a variable, and then those on which it is of no use.
void IdleVariables::ask(const Interpreter& interpreter, const std::vector<Entry*>& entries) {
  nlohmann::json questions;
  for (const Entry* entry : entries) questions.push_back(question_about(entry->variable));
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
    std::istringstream numbers(answers[i]);
    IdleVariable idle{variable.name, variable.code.file, variable.code.function};
    numbers >> idle.last_line;
    for (int line = 0; numbers >> line;) idle.lines.insert(line);
    if (!idle.lines.empty()) entries[i]->idle = std::move(idle);
  }
}

void IdleVariables::judge(const std::set<std::uint32_t>& numbers) {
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

const IdleVariable* IdleVariables::idle(std::uint32_t number) const {
  const Entry* entry = number != 0 ? &entries_.at(number - 1) : nullptr;
  return entry != nullptr && entry->idle ? &*entry->idle : nullptr;
}

}  // namespace memprobe
