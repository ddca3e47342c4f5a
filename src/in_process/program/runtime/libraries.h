#pragma once

// A table of the loaded libraries, which tells whose code calls malloc. The loader has such a list too, but a program
// may hold the lock on that for as long as it likes, and a forked child can inherit it locked.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "common/base/known_libraries.h"
#include "in_process/guard/platform.h"
#include "in_process/program/runtime/elf_image.h"

namespace memprobe::guard {

enum class Presence : std::uint8_t {
  gone,
  loaded,
  finalised,  ///< its destructors have run, so it may be unmapped at any moment
};

struct LibraryInfo {
  std::atomic<Presence> presence;
  std::atomic<Owner> owner;
  LibraryRole role;
  ElfImage image;
  const char* path;  ///< the loader's, so valid only while it is loaded
  std::uint64_t path_hash;
  std::uint64_t name_hash;
  std::uint64_t last_listed;  ///< the change of the table at which the loader last had it
  std::atomic<std::size_t> live_blocks;
  std::atomic<std::int64_t> guard_nanoseconds;
  std::size_t site_count;  ///< `sites_mutex` guards it
  Site other_sites;        ///< stands for those that it has no room for
};

/// Brings the table up to date. This alone takes the loader's lock, so it is for when a library is being loaded.
void refresh_libraries();

/// The library that holds the address. Code that lies in none, such as a JIT's, is one more extension.
LibraryInfo& library_of(const void* address);
/// In the order of loading, and with those that have gone.
std::span<const LibraryInfo> known_libraries();
/// The first loaded one with that role, or null.
const LibraryInfo* library_with(LibraryRole role);
/// Goes up whenever the table changes.
std::uint64_t library_changes();

}  // namespace memprobe::guard
