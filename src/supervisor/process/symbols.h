#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <memory>

#include <span>
#include <string>
#include <string_view>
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

  struct Region {
    std::uint64_t begin;
    std::uint64_t end;
    std::uint64_t base;
    std::uint64_t file_offset;
    bool is_shared;
    dev_t device;
    ino_t inode;
    std::string path;
  };

  /// `wanted` may pick the files by their paths.
  explicit MemoryMap(pid_t pid, bool (*wanted)(std::string_view) = nullptr);
  /// The path is empty for an address that no file backs.
  [[nodiscard]] Place place_of(std::uint64_t address) const;
  [[nodiscard]] const std::vector<Region>& regions() const { return regions_; }

 private:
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
