#include "supervisor/probes/op/operator_names.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "common/base/errors.h"
#include "common/tensor/bind.h"
#include "supervisor/libtorch/back_ends.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxSuggestions = 6;

/// The overloads of the name if it has any; else the names that look like it, in any namespace.
Words suggestions_for(const std::string& name, const Words& known) {
  Words overloads;
  Words bare_names;
  for (const std::string& other : known) {
    if (without_overload(other) == without_overload(name)) overloads.push_back(other);
    bare_names.push_back(bare_name(other));
  }
  std::sort(overloads.begin(), overloads.end());
  if (!overloads.empty()) return overloads;

  Words found;
  for (const std::string& match : near_matches(bare_name(name), bare_names, kMaxSuggestions)) {
    Words full;
    for (std::size_t i = 0; i < known.size(); ++i) {
      if (bare_names[i] == match) full.push_back(known[i]);
    }
    std::sort(full.begin(), full.end());
    found.insert(found.end(), full.begin(), full.begin() + std::min<std::ptrdiff_t>(std::ssize(full), 3));
  }
  found.resize(std::min(found.size(), kMaxSuggestions));
  return found;
}

bool matches_operator(const std::string& pattern, const std::string& name) {
  if (pattern.ends_with(".default"))
    return name.find('.') == std::string::npos && matches_operator(pattern.substr(0, pattern.size() - 8), name);
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         fnmatch(pattern.c_str(), without_overload(name).c_str(), 0) == 0;
}

/// A pattern without a namespace looks among the usual operators first.
Words names_matching(const std::string& pattern, const Words& usual, const Words& all) {
  Words found;
  const bool bare = pattern.find("::") == std::string::npos;
  std::copy_if(usual.begin(), usual.end(), std::back_inserter(found), [&](const std::string& name) {
    return bare && (matches_operator(pattern, name) || matches_operator("*::" + pattern, name));
  });
  if (!found.empty()) return found;
  const std::string full = canonical_operator_name(pattern) + (pattern.ends_with(".default") ? ".default" : "");
  std::copy_if(all.begin(), all.end(), std::back_inserter(found),
               [&](const std::string& name) { return matches_operator(full, name); });
  if (found.empty()) throw UsageError("no operator matches " + quote(pattern) + operators_like(full, all));
  return found;
}

}  // namespace

std::string without_overload(const std::string& name) { return name.substr(0, name.find('.')); }

std::string bare_name(const std::string& name) { return without_overload(name.substr(name.rfind(':') + 1)); }

std::string operators_like(const std::string& name, const Words& known) {
  const Words near = suggestions_for(name, known);
  return near.empty() ? "" : "; did you mean " + join(near, ", ") + "?";
}

std::vector<ListedOperator> choose_operators(const Words& patterns, const Catalog& catalog, const Settings& settings) {
  for (const std::string& pattern : patterns) catalog(canonical_operator_name(pattern));  // that may load torchvision
  std::vector<ListedOperator> operators = catalog.list();
  const bool has_own = !settings.libraries.empty() || !settings.imports.empty();
  Words usual;
  Words all;
  for (const ListedOperator& listed : operators) {
    const bool is_of_back_end =
        settings.on_back_end() && std::ranges::count(listed.backends, dispatch_key_of(settings.back_end)) != 0;
    if (is_of_back_end || listed.from_user ||
        (!has_own && !settings.on_back_end() && listed.schema.name.starts_with("aten::")))
      usual.push_back(listed.schema.name);
    all.push_back(listed.schema.name);
  }
  if (patterns.empty() && usual.empty())
    throw CannotCheck(
        "the libraries define no operator with TORCH_LIBRARY. If they add kernels to LibTorch's operators, name those; "
        "a function that is bound with pybind11 takes memprobe run");
  std::set<std::string> chosen;
  if (patterns.empty()) chosen.insert(usual.begin(), usual.end());
  for (const std::string& pattern : patterns) {
    for (const std::string& name : names_matching(pattern, usual, all)) chosen.insert(name);
  }
  std::erase_if(operators, [&](const ListedOperator& listed) { return !chosen.contains(listed.schema.name); });
  return operators;
}

std::vector<Schema> overloads_of(const std::string& name, const Catalog& catalog) {
  const std::vector<ListedOperator>& all = catalog.list();
  const std::string base = without_overload(name);
  std::vector<Schema> overloads;
  auto next = std::partition_point(all.begin(), all.end(), [&](const auto& one) { return one.schema.name < base; });
  for (; next != all.end() && without_overload(next->schema.name) == base; ++next) overloads.push_back(next->schema);
  return overloads;
}

std::string reason_to_leave_out(const Schema& schema) {
  const std::string name = lowercase(without_overload(schema.name));
  if (matches_any("c10d* _c10d* symm_mem::* _dtensor::* *nccl* *all_reduce* *allreduce* *all_gather* *allgather* "
                  "*reduce_scatter*",
                  name))
    return "it talks to other processes over the network";
  const auto has_string = [&](const char* patterns) {
    return std::any_of(schema.arguments.begin(), schema.arguments.end(), [&](const Parameter& parameter) {
      return base_type(parameter.type) == "str" && matches_any(patterns, lowercase(parameter.name));
    });
  };
  if (has_string("*url* uri *_uri *host* *addr* *endpoint* *socket* *server*") ||
      (has_string("*") && matches_any("*load* *send* *recv* *connect* *http* *fetch*", bare_name(name)) &&
       !matches_any("load* *_load*", bare_name(name))))
    return "it may use the network";
  if (has_string("*file* *path* *dir *directory *folder* fname") ||
      (has_string("*") &&
       matches_any("*file* *save* *load* *dump* read* *_read* *write* open* *_open*", bare_name(name))))
    return "it reads or writes files";
  return "";
}

}  // namespace memprobe
