#include "supervisor/libtorch/back_ends.h"

#include <algorithm>

#include "common/base/errors.h"
#include "common/layouts/torch_layout.h"
#include "supervisor/libtorch/imports.h"
#include "supervisor/libtorch/python_worker.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

std::map<std::string, BackEndFacts> ask_python(const Words& command) {
  const Finished finished = run_to_end({.arguments = command, .environment = {{"PYTHONSAFEPATH", ""}}}, kImportSeconds);
  const Json answer = Json::parse(finished.answer, nullptr, false);
  if (!finished.succeeded || !answer.is_object())
    throw CannotCheck(quote(command[0]) + " cannot list PyTorch's devices" + describe_last_output(finished.output));
  std::map<std::string, BackEndFacts> found;
  for (const auto& [type, facts] : answer.items())
    found[type] = {facts.at("known"), facts.at("own"), facts.value("names", Words()), facts.value("failure", "")};
  return found;
}

}  // namespace

bool may_have_back_end(const TorchInstall& torch, const Words& modules) {
  if (torch.python.empty()) return false;
  if (!modules.empty() || !torch.library("libtorch_hip.so").empty() || !torch.library("libtorch_xpu.so").empty())
    return true;
  // `import torch` loads a package that has this entry point.
  std::error_code ignored;
  return std::ranges::any_of(fs::directory_iterator(torch.root.parent_path(), ignored), [](const fs::path& folder) {
    return folder.extension() == ".dist-info" &&
           read_file(folder / "entry_points.txt").value_or("").find("[torch.backends]") != std::string::npos;
  });
}

const std::map<std::string, BackEndFacts>& find_back_ends(const TorchInstall& torch, const Words& modules,
                                                          const Words& wanted) {
  // Each line of a plan asks, as does the choice of those lines, and an answer takes seconds.
  static std::map<Words, std::variant<std::map<std::string, BackEndFacts>, Trouble>> answers;
  const auto [entry, is_new] = answers.try_emplace(back_end_command("list", torch, modules));
  auto& answer = entry->second;
  const auto is_missing = [&](const std::string& type) { return !std::get<0>(answer).contains(type); };
  try {
    if (is_new || (answer.index() == 0 && std::ranges::any_of(wanted, is_missing)))
      std::get<0>(answer).merge(ask_python(back_end_command("list", torch, modules, wanted)));
  } catch (const CannotCheck& error) {
    answer = error.trouble();
  }
  if (const auto* trouble = std::get_if<Trouble>(&answer)) throw CannotCheck(*trouble);
  return std::get<0>(answer);
}

Words back_end_command(const std::string& task, const TorchInstall& torch, const Words& modules, const Words& wanted) {
  Words command{python_of(torch), "-B", shared_path("python/back_end.py"), task, torch.root.parent_path(),
                join(wanted, ",")};
  command.insert(command.end(), modules.begin(), modules.end());
  return command;
}

bool is_built_in_type(const std::string& type) {
  return type == "mtia" || std::ranges::count(torch_layout::kDeviceTypes, type) != 0;
}

std::string dispatch_key_of(std::string type) {
  if (!is_built_in_type(type)) return "PrivateUse1";
  std::ranges::transform(type, type.begin(), ::toupper);
  return type;
}

}  // namespace memprobe
