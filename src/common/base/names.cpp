#include "common/base/names.h"

#include <algorithm>

#include "common/base/errors.h"

namespace memprobe {
namespace {

std::string folded(std::string_view text) {
  std::string name = lowercase(trim(text));
  std::replace(name.begin(), name.end(), '-', '_');
  return name;
}

}  // namespace

std::optional<std::size_t> find_choice(std::string_view text, const Words& choices) {
  const std::string wanted = folded(text);
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (folded(choices[i]) == wanted) return i;
  }
  return std::nullopt;
}

std::size_t parse_choice(std::string_view text, const Words& choices) {
  if (const auto index = find_choice(text, choices)) return *index;
  throw UsageError(quote(text) + " is not one of " + join(choices, ", "));
}

const Words& layout_names() {
  static const Words names{"contiguous", "transposed",    "strided", "offset",
                           "expanded",   "channels_last", "sparse",  "csr"};
  return names;
}

const Words& allocator_names() {
  static const Words names{"malloc",         "calloc",      "realloc",        "new",        "aligned_alloc",
                           "posix_memalign", "aligned_new", "mmap",           "torch",      "executorch",
                           "device",         "pitched",     "stream_ordered", "page_locked"};
  return names;
}

const Words& finding_kind_names() {
  static const Words names{"misaligned",
                           "out-of-bounds-read",
                           "out-of-bounds-write",
                           "use-after-free",
                           "invalid-free",
                           "uninitialized",
                           "input-modified",
                           "wrong-result",
                           "leak",
                           "not-pinned",
                           "structure-changed",
                           "race",
                           "device-error",
                           "crash",
                           "hang",
                           "fragmentation",
                           "unexpected",
                           "copy-on-write",
                           "over-budget",
                           "peak-growth",
                           "out-of-memory"};
  return names;
}

const Words& sanitizer_tool_names() {
  static const Words names(kSanitizerToolNames.begin(), kSanitizerToolNames.end());
  return names;
}

const Words& status_names() {
  static const Words names{"pass", "fail", "rejected", "skip", "error"};
  return names;
}

const Words& obstacle_names() {
  static const Words names{"failed",          "no-torch",       "unsuited-torch", "broken-torch", "no-gpu",
                           "misuse",          "not-applicable", "unsupported",    "cannot-call",  "not-on-device",
                           "over-budget",     "busy-machine",   "interrupted",    "not-watched",  "too-short",
                           "detector-failed", "not-repeatable", "borderline",     "not-simulated"};
  return names;
}

const Words& input_class_names() {
  static const Words names{"given", "equivalent", "arbitrary"};
  return names;
}

std::string name_of(InputClass input_class) { return input_class_names().at(static_cast<std::size_t>(input_class)); }
const std::string& name_of(Layout layout) { return layout_names().at(static_cast<std::size_t>(layout)); }
const std::string& name_of(Allocator allocator) { return allocator_names().at(static_cast<std::size_t>(allocator)); }
const std::string& name_of(FindingKind kind) { return finding_kind_names().at(static_cast<std::size_t>(kind)); }
const std::string& name_of(SanitizerTool tool) { return sanitizer_tool_names().at(static_cast<std::size_t>(tool)); }
const std::string& name_of(Status status) { return status_names().at(static_cast<std::size_t>(status)); }

std::string name_of(Obstacle obstacle) { return obstacle_names().at(static_cast<std::size_t>(obstacle)); }

Layout parse_layout(std::string_view text) { return static_cast<Layout>(parse_choice(text, layout_names())); }

Allocator parse_allocator(std::string_view text) {
  return static_cast<Allocator>(parse_choice(text, allocator_names()));
}

FindingKind parse_finding_kind(std::string_view text) {
  return static_cast<FindingKind>(parse_choice(text, finding_kind_names()));
}

}  // namespace memprobe
