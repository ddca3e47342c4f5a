#pragma once

// The public spelling of each enumeration. Every `parse_` function throws a UsageError that lists what it accepts.

#include <optional>
#include <string>
#include <string_view>

#include "common/base/text.h"
#include "memprobe/finding.h"
#include "memprobe/obstacle.h"
#include "memprobe/request.h"
#include "memprobe/tensor.h"

namespace memprobe {

/// The position of `text` among `choices`, in any letter case and with `-` and `_` alike.
std::optional<std::size_t> find_choice(std::string_view text, const Words& choices);
std::size_t parse_choice(std::string_view text, const Words& choices);

const Words& layout_names();
const Words& allocator_names();
const Words& finding_kind_names();
const Words& sanitizer_tool_names();
const Words& status_names();
const Words& obstacle_names();
const Words& input_class_names();

const std::string& name_of(Layout layout);
const std::string& name_of(Allocator allocator);
const std::string& name_of(FindingKind kind);
const std::string& name_of(SanitizerTool tool);
const std::string& name_of(Status status);
std::string name_of(InputClass input_class);
std::string name_of(Obstacle obstacle);

Layout parse_layout(std::string_view text);
Allocator parse_allocator(std::string_view text);
FindingKind parse_finding_kind(std::string_view text);

}  // namespace memprobe
