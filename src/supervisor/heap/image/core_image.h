#pragma once

#include <map>

#include "common/base/files.h"
#include "common/base/text.h"
#include "supervisor/heap/image/memory_image.h"

namespace memprobe::heap {

/// The memory of a process in a core file. A dump leaves out what is unchanged in mapped files, such as Python's
/// symbols, so that is read from those files.
class CoreImage final : public MemoryImage {
 public:
  /// Throws CannotCheck for a file that is no core of a 64-bit process.
  explicit CoreImage(const std::string& path);

  [[nodiscard]] bool read(Address address, std::span<std::byte> into) const override;
  [[nodiscard]] std::span<const Region> regions() const override { return regions_; }
  [[nodiscard]] std::vector<TouchedPages> touched_parts(Extent extent) const override;

  [[nodiscard]] pid_t pid() const { return pid_; }
  /// Its start, which is all that a core file keeps.
  [[nodiscard]] const Words& command() const { return command_; }
  /// What the file should have after its end.
  [[nodiscard]] std::uint64_t missing_bytes() const { return missing_bytes_; }
  /// The programs and libraries that are gone, or are not those that the process ran.
  [[nodiscard]] Words lost_files() const;

 private:
  struct Segment : Extent {
    std::uint64_t offset = 0;
  };

  void add_segment(Extent memory, std::uint64_t dumped_bytes, std::uint64_t offset, unsigned flags);
  void take_note(unsigned type, std::string_view note);
  void add_files(std::string_view note);
  /// None if it is lost.
  [[nodiscard]] const UniqueFd& file_of(const Region& region) const;

  UniqueFd core_;
  std::vector<Segment> dumped_;
  std::vector<Region> regions_;
  pid_t pid_ = 0;
  Words command_;
  std::uint64_t missing_bytes_ = 0;
  mutable std::map<std::string, UniqueFd> files_;
};

}  // namespace memprobe::heap
