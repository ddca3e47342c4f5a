#include "in_process/worker/cuda/gpu_memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "in_process/worker/allocators/allocators.h"

namespace memprobe {
namespace {

GpuPinEvidence confirm_pinned(Gpu& gpu, void* address, std::size_t size_bytes) {
  const std::span memory(static_cast<std::byte*>(address), size_bytes);
  const GpuBlock block = gpu.allocate(Allocator::device, std::min(size_bytes, kTripBytes));
  if (block.address == 0) throw CannotCheck("there is no device memory for a round trip: " + block.refusal);
  GpuPinEvidence evidence{.pinned = gpu.is_page_locked(&memory.front()) && gpu.is_page_locked(&memory.back()),
                          .first_wrong_byte = round_trip(gpu, {block.address}, memory)};
  gpu.release(Allocator::device, block.address);
  return evidence;
}

}  // namespace

AlignEvidence sample_gpu_allocator(const Context& context, const AlignRequest& request) {
  AlignEvidence evidence;
  std::vector<std::uint64_t> blocks;
  std::vector<Handle> tensors;
  while (evidence.samples < request.samples && evidence.refusal.empty()) {
    GpuBlock block;
    if (request.allocator == Allocator::torch) {
      auto [tensor, storage] = context.torch->allocate(request.size_bytes, context.device());
      tensors.push_back(std::move(tensor));
      block.address = reinterpret_cast<std::uintptr_t>(storage);
    } else {
      block = context.gpu->allocate(request.allocator, request.size_bytes);
      if (block.address != 0) blocks.push_back(block.address);
    }
    evidence.unsupported = block.unsupported;
    if (block.address == 0) evidence.refusal = block.refusal.empty() ? "it gave a null pointer" : block.refusal;
    // Every row of a pitched block is to be aligned, so the pitch counts as the address does.
    if (block.address != 0)
      count_sample(block.address % request.alignment_bytes != 0 ? block.address : block.address + block.pitch_bytes,
                   request, evidence);
  }
  for (const std::uint64_t address : blocks) context.gpu->release(request.allocator, address);
  if (const auto error = context.accelerator->synchronize()) throw CannotCheck(*error);
  return evidence;
}

GpuPinEvidence pin_for_gpu(const Context& context, const LockRequest& request) {
  Gpu& gpu = *context.gpu;
  const Mapping ordinary(mmap(nullptr, request.size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                         request.size_bytes);
  const std::span<std::byte> pages = ordinary.bytes();
  if (pages.empty()) throw CannotCheck(with_errno("cannot map the pages to pin", errno));
  if (gpu.is_page_locked(pages.data()))
    throw CannotCheck(Obstacle::detector_failed,
                      "the detector is not working: the driver calls ordinary memory page-locked");

  if (request.method == PinMethod::torch) {
    const auto [tensor, storage] = context.torch->allocate(request.size_bytes, adapter::kPinnedHost);
    return confirm_pinned(gpu, storage, request.size_bytes);
  }
  if (request.method == PinMethod::registered) {
    if (auto refusal = gpu.register_host(pages)) return {.refusal = std::move(*refusal)};
    GpuPinEvidence evidence = confirm_pinned(gpu, pages.data(), pages.size());
    gpu.unregister_host(pages.data());
    evidence.still_pinned = gpu.is_page_locked(pages.data());
    return evidence;
  }
  const GpuBlock block = gpu.allocate(Allocator::page_locked, request.size_bytes);
  if (block.address == 0) return {.refusal = block.refusal};
  auto* memory = reinterpret_cast<void*>(block.address);
  GpuPinEvidence evidence = confirm_pinned(gpu, memory, request.size_bytes);
  gpu.release(Allocator::page_locked, block.address);
  evidence.still_pinned = gpu.is_page_locked(memory);
  return evidence;
}

}  // namespace memprobe
