#include "common/tensor/saved_tensors.h"

#include <fmt/format.h>

#include "common/base/errors.h"
#include "common/tensor/tensor_data.h"
#include "common/tensor/tensor_literal.h"

namespace memprobe {
namespace {

constexpr std::size_t kKeysShown = 8;

/// A key may hold colons itself, so the longest that fits is the one.
SavedTensors::const_iterator find_key(const SavedTensors& tensors, std::string_view choice) {
  for (std::size_t end = choice.size(); end != 0 && end != std::string_view::npos; end = choice.rfind(':', end - 1)) {
    if (const auto found = tensors.find(std::string(choice.substr(0, end))); found != tensors.end()) return found;
  }
  return tensors.end();
}

[[noreturn]] void refuse_key(const SavedTensors& tensors, const std::string& key) {
  if (tensors.empty()) throw UsageError("it holds no tensor");
  Words keys;
  for (const auto& [known, tensor] : tensors) keys.push_back(known);
  if (key.empty())
    throw UsageError(
        fmt::format("it holds {} tensors; add :KEY with one of {}", keys.size(), first_few(keys, kKeysShown)));
  const Words near = near_matches(key, keys, 3);
  throw UsageError(fmt::format(
      "it has no tensor {}; {}", quote(key),
      near.empty() ? "its keys are " + first_few(keys, kKeysShown) : "did you mean " + join(near, " or ") + "?"));
}

}  // namespace

TensorSpec pick_saved_tensor(const SavedTensors& tensors, std::string_view choice, std::uint64_t file_bytes) {
  auto found = find_key(tensors, choice);
  std::string key;
  if (found != tensors.end()) {
    key = found->first;
    choice.remove_prefix(std::min(key.size() + 1, choice.size()));
  } else if (const std::string first = split(choice, ':')[0];
             tensors.size() == 1 && (first.empty() || tensors.contains("") || is_layout_modifier(first))) {
    found = tensors.begin();
  } else {
    refuse_key(tensors, is_layout_modifier(first) ? "" : first);
  }
  if (!found->second.flaw.empty()) throw UsageError(found->second.flaw);
  TensorSpec spec = found->second.spec;
  spec.file.key = key;
  if (const std::uint64_t end = end_in_file(spec); end > file_bytes)
    throw UsageError(fmt::format("it is cut short: it has {} of {} bytes", file_bytes, end));
  apply_file_modifiers(choice.empty() ? Words() : split(choice, ':'), spec);
  return spec;
}

std::uint64_t little_endian_number(std::string_view bytes) {
  std::uint64_t number = 0;
  for (auto byte = bytes.rbegin(); byte != bytes.rend(); ++byte)
    number = number << 8U | static_cast<unsigned char>(*byte);
  return number;
}

}  // namespace memprobe
