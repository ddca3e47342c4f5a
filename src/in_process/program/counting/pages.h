#pragma once

// What the kernel says of the pages that this process has been given.

#include <cstdint>

#include "in_process/guard/address_space.h"

namespace memprobe::guard {

/// Without shared memory and pages that a file backs. Negative when it cannot be read.
std::int64_t own_resident_bytes();

struct ResidentStatus {
  std::int64_t highest_bytes;
  std::int64_t anonymous_bytes;
  std::int64_t shared_bytes;
  std::int64_t file_bytes;
  std::int64_t stack_bytes;  ///< of the main thread
};

ResidentStatus resident_status();

/// Those in a range of whole pages. Of a very large reserve only the start is looked at. It is 0 on a kernel that calls
/// every page resident, as gVisor does.
std::int64_t touched_bytes(AddressRange pages);

/// While this stays the same, no new page has been touched.
std::int64_t page_faults();

struct PageUse {
  std::int64_t written_bytes;  ///< the process's own copy
  std::int64_t clean_bytes;    ///< resident, and still the file's
  std::int64_t unshared_bytes;
};

/// Tells a file's pages from the copies that writing has made. It sees nothing once the process has changed its user.
class PageMap {
 public:
  PageMap() = default;
  PageMap(const PageMap&) = delete;
  PageMap& operator=(const PageMap&) = delete;
  ~PageMap();

  PageUse use_of(AddressRange range);

 private:
  int file_ = -1;  ///< opened when it is first needed
};

}  // namespace memprobe::guard
