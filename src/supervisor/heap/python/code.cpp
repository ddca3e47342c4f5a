#include "supervisor/heap/python/code.h"

#include <set>

#include "supervisor/heap/python/references.h"

namespace memprobe::heap {
namespace {

constexpr int kMostNesting = 16;

std::vector<std::string> texts_in(PythonObjects& python, Address tuple) {
  std::vector<std::string> texts;
  for (const Address item : python.copy_items_of(tuple)) texts.push_back(python.text_of(item));
  return texts;
}

std::vector<std::string> names_within(PythonObjects& python, Address outer) {
  std::set<std::string> names;
  std::set<Address> seen{outer};
  for (std::vector<Address> waiting{outer}; !waiting.empty();) {
    const Address code = waiting.back();
    waiting.pop_back();
    for (const Address inner : python.copy_items_of(python.field(code, python.layout.co_consts))) {
      if (python.kind_of(inner) != ObjectKind::code || !seen.insert(inner).second) continue;
      for (std::string& name : texts_in(python, python.field(inner, python.layout.co_names)))
        names.insert(std::move(name));
      waiting.push_back(inner);
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace

CopiedCode copy_code(PythonObjects& python, Address code) {
  constexpr std::uint64_t kMostInstructions = 1 << 20;
  const PythonLayout& layout = python.layout;
  const auto at = [&](int offset) { return offset == kNone ? 0 : python.field(code, offset); };
  CopiedCode copy{.file = python.text_of(at(layout.co_filename)),
                  .function = python.text_of(at(layout.co_name)),
                  .first_line = python.field<int>(code, layout.co_firstlineno),
                  .bytecode = python.bytes_of(at(layout.co_code)),
                  .line_table = python.bytes_of(at(layout.co_linetable)),
                  .exception_table = python.bytes_of(at(layout.co_exceptiontable)),
                  .constants = python.items_of(at(layout.co_consts)).size / 8,
                  .names = texts_in(python, at(layout.co_names)),
                  .variables = texts_in(python, at(layout.co_varnames)),
                  .inner_names = names_within(python, code)};
  if (layout.co_code_adaptive != kNone && python.length_of(code) <= kMostInstructions) {
    copy.bytecode.resize(2 * python.length_of(code));
    python.memory.copy(code + static_cast<unsigned>(layout.co_code_adaptive),
                       std::as_writable_bytes(std::span(copy.bytecode)));
  }
  return copy;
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
  const bool may_wrap = kind == function || kind == cell || (kind == tuple && depth != 0) ||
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
