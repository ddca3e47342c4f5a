#pragma once

#include <string>
#include <vector>

#include "memprobe/tensor.h"

namespace memprobe {

/// One argument or return value of a schema.
struct Parameter {
  std::string name;
  std::string type;      ///< as a schema spells it, without sizes or alias marks: `Tensor?`, `int[]`
  int fixed_length = 0;  ///< the 2 of `int[2]`
  bool has_default = false;
  bool written = false;
  bool keyword_only = false;
};

struct Schema {
  std::string name;  ///< with its overload: `aten::add.Tensor`
  std::string text;
  std::vector<Parameter> arguments;
  std::vector<Parameter> returns;
};

/// An operator argument, read by the type that the schema names.
struct Value {
  enum class Kind { omitted, none, boolean, integer, real, complex, string, tensor, list, reference };

  Kind kind = Kind::omitted;
  Number number;
  std::string text;  ///< a string, or the name of an enumerator that travels as an integer
  TensorSpec tensor;
  std::vector<Value> items;
  int step = 0;     ///< reference: the earlier call
  int output = -1;  ///< reference: which of its outputs; -1 is the first, whole
};

/// An operator with one value for each argument of its schema.
struct Call {
  Schema schema;
  std::vector<Value> values;
};

/// A nested batch for a Python pin function.
struct BatchNode {
  std::string kind;  ///< a container (`list`), a plain leaf (`str`) or `tensor`
  std::string key;   ///< its name in a parent that has fields
  TensorSpec tensor;
  std::vector<BatchNode> children;
};

}  // namespace memprobe
