#pragma once

// Reads the words of an operator call by the types of its schema, and writes them back.

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/text.h"
#include "memprobe/call.h"

namespace memprobe {

inline constexpr int kMaxNesting = 32;

/// Describes the tensor that the text after an `@` names.
using FileReader = std::function<TensorSpec(const std::string& text)>;

/// `aten::topk` for `torch.ops.aten.topk.default`, `aten.topk` or `topk`.
std::string canonical_operator_name(std::string_view text);

/// The type without its `?` and `[]` marks: `int` for `SymInt[]?`.
std::string base_type(std::string_view type);

/// `words` are positional in schema order, or `name=value`. `earlier` are the calls that `%N` may refer to.
/// Throws a UsageError that shows the schema.
Call bind_call(const Schema& schema, const Words& words, const std::vector<Call>& earlier = {},
               const FileReader& read_file_tensor = {});

/// One argument. Throws UsageError.
Value bind_argument(const Parameter& parameter, std::string_view text);

std::string format_value(const Value& value);
/// The words that bind to these calls again: `OP ARG... --then OP ARG...`.
Words format_calls(const std::vector<Call>& calls);

Value tensor_value(TensorSpec spec);
Value boolean_value(bool boolean);
Value integer_value(std::int64_t integer);

}  // namespace memprobe
