#pragma once

#include <unordered_set>

#include "supervisor/heap/python/objects.h"

namespace memprobe::heap {

/// By this a code object is found in its source again, and known to be unchanged.
struct CodePlace {
  std::string file;
  std::string function;
  int first_line = 0;
  std::string line_table;

  bool operator==(const CodePlace&) const = default;
};

CodePlace place_of_code(PythonObjects& python, Address code);

/// The strings that stand in the source of the code that has been added, as a name or a constant.
class SourceNames {
 public:
  explicit SourceNames(PythonObjects& python) : python_(python) {}

  void add_code(Address code);
  /// Its methods and those of its bases.
  void add_class(Address type);

  /// Whether this very object is among them. One that was made from the program's input is not, whatever its text.
  [[nodiscard]] bool has(Address string) const { return strings_.contains(string); }

 private:
  void add_constant(Address constant, int depth);
  void add_member(Address member, int depth);

  PythonObjects& python_;
  std::unordered_set<Address> strings_;
  std::unordered_set<Address> added_;
};

}  // namespace memprobe::heap
