#pragma once

// The things that a walk meets, and the references between them.

#include <functional>
#include <stdexcept>
#include <utility>

#include "memprobe/finding.h"
#include "supervisor/heap/image/memory_image.h"

namespace memprobe::heap {

enum class ObjectKind : std::uint8_t {
  none,
  // Python's.
  atom,
  string,
  bytes,
  code,
  other,
  bytearray,
  dict,
  list,
  tuple,
  set,
  deque,
  lru_cache,
  cell,
  weakref,
  function,
  method,
  module,
  type,
  exception,
  traceback,
  frame,
  generator,
  optimizer,
  nn_module,
  data_loader,  ///< or its iterator
  array,
  python_tensor,
  python_storage,
  python_node,
  // LibTorch's.
  tensor,
  storage,
  node,  ///< of an autograd graph
  variable,
};

constexpr bool is_pythons(ObjectKind kind) { return kind != ObjectKind::none && kind < ObjectKind::tensor; }
/// It leads to nothing that could hold memory.
constexpr bool is_leaf(ObjectKind kind) { return kind < ObjectKind::other; }
constexpr bool is_of_graph(ObjectKind kind) { return kind == ObjectKind::node || kind == ObjectKind::python_node; }

enum class Link : std::uint8_t {
  plain,
  borrowed,  ///< it is not among the references that its target counts
  base,      ///< from a view to what it was made from, or from a tensor to its storage
  back,      ///< from an object that lives only for the sake of its target
  globals,   ///< from a function to its module's dict
};

/// How the program would get from an object to the target of a reference.
struct Label {
  enum Form : std::uint8_t {
    none,
    key,         ///< `value` is the key
    index,       ///< `value` is the position
    any_item,    ///< of a set, for one
    is_key,      ///< the target is a key itself
    attribute,   ///< `value` is its name
    attributes,  ///< the target is the object's `__dict__`
    offset,      ///< `value` is where it lies in the object
    local,       ///< `value` is the name of a frame's variable
    packed,      ///< a graph has saved the target, and `value` is the hook that gave it
  };

  Form form = none;
  std::uint64_t value = 0;
};

struct Reference {
  Address target = 0;
  ObjectKind kind = ObjectKind::none;
  Link link = Link::plain;
  Label label;
};

/// Memory that is no object, and that an object keeps alive.
struct Owned {
  enum Form : std::uint8_t {
    table,    ///< all of it is the object's
    data,     ///< the elements of a tensor or an array, which may be a part of their block
    pointee,  ///< a field points there, so it is the object's if a block starts there
    // The whole of a block of elements, for a walk that has no list of blocks.
    storage,
    array,
  };

  Extent extent;
  Form form = table;
  std::uint16_t device = 0;  ///< of a storage, as a `c10::Device`: its type, and in the high byte its index
};

struct Visitor {
  std::function<void(const Reference&)> refers;
  std::function<void(const Owned&)> owns = [](const Owned&) {};
};

/// Its text names what the reader does not know.
struct UnknownLayout : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace memprobe::heap
