#include "supervisor/program/counts/resident_account.h"

#include <algorithm>

namespace memprobe {

/// malloc may have free pages that were never touched, or that it has given back. So it is blamed for no more than what
/// the rest leaves open.
ResidentAccount account_of(const SentResident& sent, std::int64_t static_bytes) {
  constexpr std::int64_t kLeastListedBytes = 64 << 10;
  const ResidentRecord& record = sent.record;
  const std::int64_t open_bytes = record.own_bytes - record.live_bytes - static_bytes;
  ResidentAccount account{.resident_bytes = record.own_bytes + record.file_bytes,
                          .file_bytes = record.file_bytes,
                          .static_bytes = static_bytes,
                          .allocator_bytes = std::max<std::int64_t>(std::min(record.free_heap_bytes, open_bytes), 0),
                          .untouched_bytes = std::max<std::int64_t>(-open_bytes, 0)};
  account.unexplained_bytes = open_bytes + account.untouched_bytes - account.allocator_bytes;
  for (const auto& [file, name] : sent.files) {
    if (file.bytes >= kLeastListedBytes)
      account.mapped_files.push_back(
          {text_in(name), std::min(file.role, Role::other), file.bytes, file.resident_bytes});
  }
  std::ranges::stable_sort(account.mapped_files, std::greater(), &MappedFile::resident_bytes);
  return account;
}

}  // namespace memprobe
