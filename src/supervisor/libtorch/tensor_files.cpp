#include "supervisor/libtorch/tensor_files.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "common/base/errors.h"
#include "common/tensor/dtype.h"
#include "common/tensor/npy.h"
#include "common/tensor/safetensors.h"
#include "supervisor/libtorch/torch_install.h"
#include "supervisor/process/process.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

constexpr double kListingSeconds = 120;

bool is_torch_file(std::string_view content) {
  return content.starts_with("PK") || content.starts_with('\x80');  // a zip archive, or before 1.6 a pickle
}

std::string python_for_files(const Words& torches) {
  const auto torch = torches.empty() ? find_default_torch() : find_torch_at(torches[0]);
  if (torch && !torch->python.empty()) return torch->python;
  if (auto python = find_program("python3")) return *python;
  throw CannotCheck("reading a file of torch.save takes a Python, and there is none; save it as .safetensors");
}

SavedTensor listed_tensor(const nlohmann::json& entry) {
  if (entry.contains("flaw")) return {.flaw = entry.at("flaw")};
  const std::string name = entry.at("dtype");
  const auto dtype = read_dtype(name);
  if (!dtype) return {.flaw = "memprobe cannot make a tensor of its dtype " + quote(name)};
  TensorSpec spec{.dtype = *dtype, .shape = entry.at("shape").get<Shape>(), .fill = Fill::file};
  spec.scale = entry.value("scale", spec.scale);
  spec.zero_point = entry.value("zero_point", spec.zero_point);
  spec.file = {.offset_bytes = entry.at("start"),
               .strides = entry.at("strides").get<Shape>(),
               .swapped = entry.at("swapped"),
               .keeps_strides = true};
  return {spec};
}

SavedTensors list_torch_file(const std::string& path, const Words& torches) {
  const Finished listing =
      run_to_end({.arguments = {python_for_files(torches), "-I", "-S", shared_path("python/list_tensors.py"), path}},
                 kListingSeconds);
  if (!listing.succeeded)
    throw CannotCheck("Python could not read " + quote(path) + describe_last_output(listing.output));
  const auto answer = nlohmann::json::parse(listing.answer);
  if (answer.is_string()) throw UsageError(answer.get<std::string>());
  SavedTensors tensors;
  for (const auto& [key, entry] : answer.items()) tensors[key] = listed_tensor(entry);
  return tensors;
}

/// A path may hold colons itself, so the longest start of the text that is a file counts.
std::string path_in(std::string_view text) {
  std::error_code ignored;
  std::string path(text);
  while (!fs::exists(path, ignored) && path.find(':') != std::string::npos) path.resize(path.rfind(':'));
  return path;
}

Mapping map_users_file(const std::string& path) {
  try {
    return map_file(path);
  } catch (const CannotCheck& error) {
    throw UsageError(error.what());
  }
}

SavedTensors tensors_in(const std::string& path, std::string_view content, const Words& torches) {
  if (is_npy(content)) return parse_npy(content);
  if (is_safetensors(content)) return parse_safetensors(content);
  if (is_torch_file(content)) return list_torch_file(path, torches);
  if (content.starts_with("version https://git-lfs")) throw UsageError("it is a Git LFS pointer; run git lfs pull");
  throw UsageError("it is not a .npy, .safetensors or .pt file; write one with numpy.save or torch.save");
}

}  // namespace

TensorSpec read_tensor_file(std::string_view text, const Words& torches) {
  const std::string path = path_in(text);
  const Mapping file = map_users_file(path);
  try {
    TensorSpec spec = pick_saved_tensor(tensors_in(path, file.text(), torches),
                                        text.substr(std::min(path.size() + 1, text.size())), file.text().size());
    spec.file.path = absolute_path(path);
    return spec;
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("cannot use {}: {}", quote(path), error.what()));
  }
}

}  // namespace memprobe
