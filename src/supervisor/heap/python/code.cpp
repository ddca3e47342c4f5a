#include "supervisor/heap/python/code.h"

#include "supervisor/heap/python/references.h"

namespace memprobe::heap {
namespace {

constexpr int kMostNesting = 16;

}  // namespace

CodePlace place_of_code(PythonObjects& python, Address code) {
  const PythonLayout& layout = python.layout;
  return {python.text_of(python.field(code, layout.co_filename)), python.text_of(python.field(code, layout.co_name)),
          python.field<int>(code, layout.co_firstlineno), python.bytes_of(python.field(code, layout.co_linetable))};
}

void SourceNames::add_code(Address code) { add_constant(code, 0); }

void SourceNames::add_constant(Address constant, int depth) {
  const PythonLayout& layout = python_.layout;
  const ObjectKind kind = python_.kind_of(constant);
  if (kind == ObjectKind::string) strings_.insert(constant);
  if ((kind != ObjectKind::tuple && kind != ObjectKind::code) || depth == kMostNesting ||
      !added_.insert(constant).second)
    return;
  for (const Address item : python_.copy_items_of(constant)) add_constant(item, depth + 1);
  if (kind != ObjectKind::code) return;
  add_constant(python_.field(constant, layout.co_consts), depth + 1);
  for (const int names : {layout.co_names, layout.co_varnames}) {
    for (const Address name : python_.copy_items_of(python_.field(constant, names))) strings_.insert(name);
  }
}

/// A method may be wrapped, as by `property` or by a decorator that keeps it in a closure.
void SourceNames::add_member(Address member, int depth) {
  using enum ObjectKind;
  constexpr int kMostWrappings = 6;
  const ObjectKind kind = python_.kind_of(member);
  if (kind == code) return add_code(member);
  const bool may_wrap = kind == function || kind == lru_cache || kind == cell || (kind == tuple && depth != 0) ||
                        (kind == other && !python_.type_of(member).is_of_class_statement);
  if (!may_wrap || depth == kMostWrappings || !added_.insert(member).second) return;
  visit_python_references(python_, member, kind, {[&](const Reference& one) { add_member(one.target, depth + 1); }});
}

void SourceNames::add_class(Address type) {
  for (const Address base : python_.copy_items_of(python_.field(type, python_.layout.tp_mro))) {
    const Address members = python_.field(base, python_.layout.tp_dict);
    const bool is_built_in = (python_.field(base, python_.layout.tp_flags) & PythonType::kIsHeapType) == 0;
    if (is_built_in || python_.kind_of(members) != ObjectKind::dict || !added_.insert(base).second) continue;
    python_.visit_entries(members, [&](Address name, Address member) {
      strings_.insert(name);
      add_member(member, 0);
    });
  }
}

}  // namespace memprobe::heap
