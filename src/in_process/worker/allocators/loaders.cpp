#include "in_process/worker/allocators/loaders.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>

#include "common/base/errors.h"
#include "common/base/random.h"
#include "in_process/worker/allocators/allocators.h"
#include "memprobe/loader.h"

namespace memprobe {
namespace {

/// Looking for a segment's block takes a pass over all blocks.
constexpr std::uint64_t kMostSamplesHeldToTheirBlock = 2000;

UniqueFd made_up_file(std::uint64_t size_bytes) {
  UniqueFd file(memfd_create("segment", MFD_CLOEXEC));
  std::string bytes(size_bytes, 0);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(random_at(0, i));
  if (!file || !write_all(file.get(), bytes)) throw CannotCheck(with_errno("cannot make a file to load", errno));
  return file;
}

/// A loader that aligns a pointer itself may push the segment out of the block that it allocated. Returns by how much.
std::uint64_t bytes_past_its_block(const GuardApi& guard, const std::byte* segment, const AlignRequest& request) {
  struct Search {
    std::uint64_t address;
    LedgerBlock nearest;
  } search{reinterpret_cast<std::uintptr_t>(segment), {}};
  guard.visit_ledger(
      [](void* context, const LedgerBlock& block) {
        auto& [address, nearest] = *static_cast<Search*>(context);
        if (block.address <= address && block.address > nearest.address) nearest = block;
      },
      &search);
  const std::uint64_t lead = search.address - search.nearest.address;
  if (lead >= std::max(search.nearest.size_bytes, request.alignment_bytes)) return 0;  // it is not from malloc
  return std::max(lead + request.size_bytes, search.nearest.size_bytes) - search.nearest.size_bytes;
}

/// A segment that was pushed onto the start of another's block seems to fit.
std::uint64_t bytes_shared(std::vector<std::byte*> segments, std::uint64_t size_bytes) {
  std::sort(segments.begin(), segments.end());
  std::uint64_t least_gap = size_bytes;
  for (std::size_t i = 1; i < segments.size(); ++i)
    least_gap = std::min(least_gap, static_cast<std::uint64_t>(segments[i] - segments[i - 1]));
  return size_bytes - least_gap;
}

}  // namespace

AlignEvidence sample_loader(const Context& context, const AlignRequest& request) {
  const auto* api = static_cast<const LoaderApi*>(dlsym(RTLD_DEFAULT, kLoaderSymbol));
  if (api == nullptr || dlsym(RTLD_DEFAULT, "_ZN10executorch7runtime12runtime_initEv") == nullptr)
    throw CannotCheck("ExecuTorch's libexecutorch.so does not load on this machine");
  const GuardApi& guard = *context.heap.guard;
  const UniqueFd file = request.file.empty() ? made_up_file(request.size_bytes) : open_regular_file(request.file);
  std::vector<std::byte*> segments;
  segments.reserve(request.samples);
  guard.begin_ledger(UINT64_MAX);

  const bool mapped = request.loader == Loader::mmap;
  unsigned error = 0;
  void* loader =
      api->open(fmt::format("/proc/self/fd/{}", file.get()).c_str(), mapped, request.alignment_bytes, &error);
  AlignEvidence evidence;
  while (evidence.samples < request.samples && evidence.outside_block_bytes == 0) {
    const void* loaded =
        loader == nullptr ? nullptr : api->load(loader, request.offset_bytes, request.size_bytes, &error);
    if (loaded == nullptr) {
      evidence.refusal = fmt::format("ExecuTorch's error {:#x}", error);
      break;
    }
    std::byte* segment = segments.emplace_back(static_cast<std::byte*>(const_cast<void*>(loaded)));
    count_sample(reinterpret_cast<std::uintptr_t>(segment), request, evidence);
    if (!mapped && evidence.samples <= kMostSamplesHeldToTheirBlock)
      evidence.outside_block_bytes = bytes_past_its_block(guard, segment, request);
  }
  if (!mapped && evidence.outside_block_bytes == 0)
    evidence.outside_block_bytes = bytes_shared(segments, request.size_bytes);
  if (evidence.outside_block_bytes != 0) return evidence;  // the heap is damaged, so nothing goes back to it
  evidence.first_wrong_byte = first_wrong_byte(file, segments, request);
  api->close(loader);
  return evidence;
}

}  // namespace memprobe
