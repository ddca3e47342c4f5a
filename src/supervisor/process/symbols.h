#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <memory>

#include <span>
#include <string>
#include <vector>

#include "memprobe/finding.h"

namespace memprobe {

/// Which files a process has mapped where, at one moment.
class MemoryMap {
 public:
  struct Place {
    std::string path;
    std::uint64_t offset = 0;  ///< from where the file's first page is mapped
    std::uint64_t file_offset = 0;
  };

  explicit MemoryMap(pid_t pid);
  /// The path is empty for an address that no file backs.
  [[nodiscard]] Place place_of(std::uint64_t address) const;

 private:
  struct Region {
    std::uint64_t begin;
    std::uint64_t end;
    std::uint64_t base;
    std::uint64_t file_offset;
    std::string path;
  };
  std::vector<Region> regions_;
};

/// Gives names to code addresses, from the full symbol table and any debug information.
class Symbolizer {
 public:
  Symbolizer();
  ~Symbolizer();

  /// The frames of the code under test: memprobe's own, above and below them, are left out.
  Stack name(std::span<const std::uint64_t> addresses, const MemoryMap& map);

 private:
  class Module;

  std::map<std::string, std::unique_ptr<Module>> modules_;
};

}  // namespace memprobe
