#include "common/tensor/batch_literal.h"

#include <fmt/format.h>

#include <set>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/tensor/bind.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_literal.h"

namespace memprobe {
namespace {

const Words& containers() {
  static const Words names{"tuple", "list", "dict", "namedtuple", "ordereddict", "defaultdict", "dataclass"};
  return names;
}

const Words& leaves() {
  static const Words names{"str", "bytes", "int", "none"};
  return names;
}

bool has_fields(const BatchNode& node) { return node.kind != "tuple" && node.kind != "list"; }

std::string unnamed_field(std::size_t position) { return fmt::format("field{}", position); }

BatchNode parse_node(std::string_view text, int depth);

void parse_children(std::string_view text, int depth, BatchNode& node) {
  std::set<std::string> keys;
  for (std::string_view item : split_items(text)) {
    std::string key = has_fields(node) ? unnamed_field(node.children.size()) : "";
    if (const auto mark = item.find_first_of("=:("); mark != std::string_view::npos && item[mark] == '=') {
      if (!has_fields(node))
        throw UsageError(fmt::format("the items of a {} have no names: {}", node.kind, quote(item)));
      key = trim(item.substr(0, mark));
      item.remove_prefix(mark + 1);
    }
    if (has_fields(node) && (key.empty() || !keys.insert(key).second)) {
      throw UsageError(fmt::format("the fields of a {} need distinct names, and {} is not one", node.kind, quote(key)));
    }
    node.children.push_back(parse_node(item, depth + 1));
    node.children.back().key = key;
  }
}

BatchNode parse_node(std::string_view text, int depth) {
  if (depth > kMaxNesting) throw UsageError(fmt::format("a batch nests at most {} deep", kMaxNesting));
  text = trim(text);
  if (looks_like_tensor(text)) {
    const TensorSpec tensor = parse_tensor(text);
    if (geometry_of(tensor).shift_bytes != 0) throw UsageError("in a batch, a byteoffset must be whole elements");
    return {.kind = "tensor", .tensor = tensor};
  }
  if (const auto leaf = find_choice(text, leaves())) return {.kind = leaves()[*leaf]};
  const auto open = text.find('(');
  const auto container = find_choice(text.substr(0, open), containers());
  if (!container || open == std::string_view::npos || !text.ends_with(')')) {
    throw UsageError(
        fmt::format("{} is not a tensor (f32:2x3), a leaf ({}) or a container with its items in parentheses ({})",
                    quote(text), join(leaves(), ", "), join(containers(), ", ")));
  }
  BatchNode node{.kind = containers()[*container]};
  parse_children(text.substr(open + 1, text.size() - open - 2), depth, node);
  return node;
}

}  // namespace

BatchNode parse_batch(std::string_view text) { return parse_node(text, 0); }

std::string format_batch(const BatchNode& batch) {
  if (batch.kind == "tensor") return format_tensor(batch.tensor);
  if (find_choice(batch.kind, leaves())) return batch.kind;
  Words items;
  for (const BatchNode& child : batch.children) {
    const bool named = has_fields(batch) && child.key != unnamed_field(items.size());
    items.push_back((named ? child.key + "=" : "") + format_batch(child));
  }
  return batch.kind + "(" + join(items, ",") + ")";
}

}  // namespace memprobe
