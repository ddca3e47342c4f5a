#pragma once

#include <string>
#include <string_view>

#include "common/base/text.h"
#include "memprobe/tensor.h"

namespace memprobe {

/// Whether the text starts as a tensor literal does: a dtype and a colon.
bool looks_like_tensor(std::string_view text);

/// `DTYPE:SHAPE[:MODIFIER]...[=VALUES]`. Throws UsageError.
TensorSpec parse_tensor(std::string_view text);
std::string format_tensor(const TensorSpec& spec);

/// Whether the word is one of the modifiers that say where the elements lie, which a file takes too.
bool is_layout_modifier(std::string_view word);
/// Gives the tensor of a file its layout: the file's, unless the modifiers name another. Throws UsageError.
void apply_file_modifiers(const Words& modifiers, TensorSpec& spec);

/// Throws a UsageError when no tensor can be made from the spec.
void validate(const TensorSpec& spec);

/// The entries of a sparse tensor of that shape when the user names no number: about one element in ten.
std::int64_t default_nnz(const Shape& shape);

/// Splits the inside of a list at its commas, but keeps a tensor's own values with it: `i64:2=0,1,f32:3` is two items.
Words split_items(std::string_view text, bool may_hold_tensors = true);

}  // namespace memprobe
