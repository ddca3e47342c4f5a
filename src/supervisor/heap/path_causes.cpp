// The paths that name their culprit in place of their steps.

#include <algorithm>

#include "common/base/python_files.h"
#include "common/base/text.h"
#include "supervisor/heap/paths.h"

namespace memprobe::heap {

/// Where a function keeps its qualified name differs by version, but no other field of it ends in its code's name.
std::string PathFinder::name_of_function(Address function) {
  constexpr std::size_t kMostNameBytes = 120;
  PythonObjects& python = heap_.python;
  if (python.kind_of(function) == ObjectKind::method) function = python.field(function, python.layout.header_bytes());
  if (python.kind_of(function) == ObjectKind::none) return "";
  if (python.kind_of(function) != ObjectKind::function) return "<" + printable(python.type_name_of(function)) + ">";
  const std::string own = python.text_of(
      python.field(python.field(function, python.layout.func_code), python.layout.co_name), kMostNameBytes);
  std::string name = own;
  visit_python_references(python, function, ObjectKind::function, {[&](const Reference& one) {
                            const std::string text = python.text_of(one.target, kMostNameBytes);
                            if (text.ends_with("." + own) && text.find(' ') == std::string::npos && name == own)
                              name = text;
                          }});
  const std::string module = python.text_of(
      python.entry_named(python.field(function, python.layout.func_globals), "__name__"), kMostNameBytes);
  const bool is_in_a_class = name != own && name.find("<locals>") == std::string::npos;
  return printable((module == "__main__" || module.empty() || is_in_a_class ? "" : module + ".") +
                   replaced(name, ".<locals>", ""));
}

HolderPath PathFinder::by_its_cache(std::span<const WalkedObject> objects) {
  PythonObjects& python = heap_.python;
  const auto cache = std::ranges::find(objects, ObjectKind::lru_cache, &WalkedObject::kind);
  if (cache == objects.end()) return {};
  const Address function = attribute_of(python, cache->address, "__wrapped__");
  const auto entries = static_cast<std::uint32_t>(entries_of(python, cache->address, cache->kind) & INT32_MAX);
  const std::string name = name_of_function(function);
  if (name.empty()) return {};
  const std::string file =
      python.text_of(python.field(python.field(function, python.layout.func_code), python.layout.co_filename));
  HolderPath path{{StepKind::cache, name, entries, !is_users_python_file(file)}};
  // A key is a tuple of the arguments, in the cache's dict and in its list of entries.
  const auto key = std::find_if(cache + 1, objects.end(), [&](const WalkedObject& one) {
    return one.kind != ObjectKind::dict &&
           (!is_pythons(one.kind) || python.type_name_of(one.address) != "_lru_list_elem");
  });
  if (key == objects.end() || key + 1 == objects.end() || key->kind != ObjectKind::tuple) return path;
  if (!is_key_in_cache(python, key[-1].address, key->address) &&
      label_between(key[-1], key->address).form != Label::is_key)
    return path;
  const std::vector<Address> names =
      python.copy_items_of(python.field(python.field(function, python.layout.func_code), python.layout.co_varnames));
  const Label argument = label_between(*key, key[1].address);
  if (argument.form == Label::index && argument.value == 0 && !names.empty())
    path.push_back({StepKind::remark, "whose key is " + printable(python.text_of(names[0]))});
  return path;
}

HolderPath PathFinder::by_its_cause(std::span<const WalkedObject> cycle) {
  for (std::size_t i = 1; i < cycle.size(); ++i) {
    const Address hook = cycle[i - 1].kind == ObjectKind::node
                             ? heap_.torch.pack_hook_between(cycle[i - 1].address, cycle[i].address)
                             : 0;
    if (hook != 0) return {{StepKind::pack_hook, name_of_function(hook)}};
  }
  const auto is_of_closure = [](const WalkedObject& one) {
    return one.kind == ObjectKind::function || one.kind == ObjectKind::cell || one.kind == ObjectKind::tuple;
  };
  const auto function = std::ranges::find(cycle, ObjectKind::function, &WalkedObject::kind);
  if (function == cycle.end() || !std::ranges::all_of(cycle, is_of_closure)) return {};
  return {{StepKind::name, "the closure " + name_of_function(function->address)},
          {StepKind::remark, "which refers to itself"}};
}

}  // namespace memprobe::heap
