#pragma once

// What the presets share. Each has a struct of parameters, from which it makes a case.

#include <functional>
#include <vector>

#include "supervisor/verdict/case.h"

namespace memprobe {

/// Adds an option to the case's command line, and `label`, unless empty, to its title.
inline void add_option(Case& planned, const Words& words, const std::string& label) {
  planned.label.words.insert(planned.label.words.end(), words.begin(), words.end());
  if (!label.empty()) planned.label.title += ", " + label;
}

/// Replaces each element by one copy for each of the values. Without values, the member keeps its default.
template <typename Params, typename T>
void multiply(std::vector<Params>& all, T Params::*member, const std::vector<T>& values) {
  if (values.empty()) return;
  std::vector<Params> product;
  for (const Params& params : all) {
    for (const T& value : values) product.emplace_back(params).*member = value;
  }
  all = std::move(product);
}

/// Lets a case be swept and shrunk through its parameters. `make` turns parameters into a case.
template <typename Params, typename Vary, typename Smaller, typename Make>
void add_family(Case& planned, const Params& params, Vary vary, Smaller smaller, Make make) {
  planned.family.vary = [=](Random& random) { return make(vary(params, random)); };
  planned.family.smaller = [=] {
    std::vector<Case> cases;
    for (const Params& other : smaller(params)) cases.push_back(make(other));
    return cases;
  };
}

}  // namespace memprobe
