#pragma once

// The things that a walk meets, and the references between them. It only reads them, so it runs none of the program's
// code, keeps nothing alive, and makes a forked process copy no page.

#include <cstdint>

namespace memprobe::guard {

enum class ObjectKind : std::uint8_t {
  none,
  // Python's.
  atom,  ///< it refers to nothing of interest
  other,
  dict,
  sequence,
  collection,  ///< one whose items have no key
  cell,
  function,
  module,
  type,
  exception,
  traceback,
  frame,
  generator,
  optimizer,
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

constexpr bool is_of_graph(ObjectKind kind) { return kind == ObjectKind::node || kind == ObjectKind::python_node; }

enum class Link : std::uint8_t {
  plain,
  borrowed,  ///< it is not among the references that its target counts
  base,      ///< from a view to what it was made from, or from a tensor to its storage
  back,      ///< from an object that lives only for the sake of its target
};

struct Reference {
  std::uintptr_t target;
  ObjectKind kind;
  Link link = Link::plain;
};

using ReferenceVisitor = void (*)(const Reference&);

/// Reading anything else would mostly fault, which is caught but slow.
constexpr bool may_be_pointer(std::uintptr_t word) { return word % 8 == 0 && word >> 20U != 0 && word >> 48U == 0; }

}  // namespace memprobe::guard
