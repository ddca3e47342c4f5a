#include "in_process/worker/allocators/allocators.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/random.h"

namespace memprobe {
namespace {

/// The function as a shared library would find it, else this executable's own, which its private C++ runtime builds on
/// malloc just as the shared one does. A call through the pointer is also one that the compiler cannot fold.
template <typename Function>
Function* platform_function(const char* symbol, Function* fallback) {
  void* found = dlsym(RTLD_DEFAULT, symbol);
  return found != nullptr ? reinterpret_cast<Function*>(found) : fallback;
}

/// Blocks of one allocator, all alive until this goes. Its own bookkeeping is allocated up front, so that nothing of
/// memprobe's comes between two samples and shifts them.
class Samples {
 public:
  Samples(const Context& context, const AlignRequest& request)
      : context_(context),
        request_(request),
        file_(request.file.empty() ? UniqueFd() : open_regular_file(request.file)) {
    blocks_.reserve(request.samples);
    spacers_.reserve(request.samples / kSamplesPerSpacer);
  }
  Samples(const Samples&) = delete;
  Samples& operator=(const Samples&) = delete;
  ~Samples() {
    if (request_.allocator == Allocator::mmap) unmap_all();
    for (std::byte* block : blocks_) release(block);
    for (void* spacer : spacers_) free_(spacer);
  }

  [[nodiscard]] const UniqueFd& file() const { return file_; }
  [[nodiscard]] const std::vector<std::byte*>& blocks() const { return blocks_; }

  /// Another block, or null with errno set.
  std::byte* take() {
    errno = 0;
    auto* block = static_cast<std::byte*>(allocate());
    if (block == nullptr) return nullptr;
    blocks_.push_back(block);
    if (blocks_.size() % kSamplesPerSpacer == 0) spacers_.push_back(malloc_(17 + random_at(0, blocks_.size()) % 200));
    return block;
  }

 private:
  /// Equal blocks in a row can all land on the same large boundary by chance, so odd ones go between them.
  static constexpr std::size_t kSamplesPerSpacer = 7;

  void* allocate() {
    const std::size_t size = request_.size_bytes;
    const std::size_t alignment = request_.alignment_bytes;
    void* block = nullptr;
    switch (request_.allocator) {
      case Allocator::malloc: return malloc_(size);
      case Allocator::calloc: return calloc_(1, size);
      case Allocator::realloc: return resized();
      case Allocator::plain_new: return new_(size, std::nothrow);
      case Allocator::aligned_alloc: return aligned_alloc();
      case Allocator::posix_memalign:
        errno = posix_memalign_(&block, std::max(alignment, sizeof(void*)), size);
        return block;
      case Allocator::aligned_new: return aligned_new_(size, std::align_val_t{alignment}, std::nothrow);
      case Allocator::mmap: return mapped();
      default: break;
    }
    return tensors_.emplace_back(context_.torch->allocate(size)).second;
  }

  void release(std::byte* block) const {
    switch (request_.allocator) {
      case Allocator::plain_new: return delete_(block);
      case Allocator::aligned_new: return aligned_delete_(block, std::align_val_t{request_.alignment_bytes});
      case Allocator::mmap:
      case Allocator::torch: return;
      default: return free_(block);
    }
  }

  /// Mappings are handed out downwards, and neighbours go back in one call: a call for each takes milliseconds.
  void unmap_all() const {
    const std::size_t length = (lead_bytes() + request_.size_bytes + page_bytes() - 1) / page_bytes() * page_bytes();
    std::size_t run_bytes = 0;
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
      run_bytes += length;
      if (i + 1 == blocks_.size() || blocks_[i + 1] + length != blocks_[i])
        munmap(blocks_[i] - lead_bytes(), std::exchange(run_bytes, 0));
    }
  }

  /// Takes turns between a fresh block, one that grows and one that shrinks.
  [[nodiscard]] void* resized() const {
    const std::size_t size = request_.size_bytes;
    const std::size_t turn = blocks_.size() % 3;
    void* old = turn == 0 || size == 0 ? nullptr : malloc_(turn == 1 ? size / 2 + 1 : size + 64);
    void* block = realloc_(old, size);
    if (block == nullptr) free_(old);
    return block;
  }

  /// C11 wants a multiple of the alignment as the size; most allocators do not insist.
  [[nodiscard]] void* aligned_alloc() const {
    void* block = aligned_alloc_(request_.alignment_bytes, request_.size_bytes);
    if (block != nullptr || errno != EINVAL) return block;
    const std::size_t strict = std::max<std::size_t>(request_.alignment_bytes, sizeof(void*));
    return aligned_alloc_(strict, (request_.size_bytes + strict - 1) / strict * strict);
  }

  [[nodiscard]] std::size_t lead_bytes() const { return request_.offset_bytes % page_bytes(); }

  /// A file is mapped from the page that holds the offset, as a model loader maps it.
  [[nodiscard]] void* mapped() const {
    const std::size_t length = lead_bytes() + request_.size_bytes;
    void* pages = file_ ? mmap(nullptr, length, PROT_READ, MAP_PRIVATE, file_.get(),
                               static_cast<off_t>(request_.offset_bytes - lead_bytes()))
                        : mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? nullptr : static_cast<std::byte*>(pages) + lead_bytes();
  }

  const Context& context_;
  const AlignRequest& request_;
  UniqueFd file_;
  std::vector<std::byte*> blocks_;
  std::vector<void*> spacers_;
  std::vector<std::pair<Handle, void*>> tensors_;
  void* (*malloc_)(std::size_t) = platform_function("malloc", &std::malloc);
  void* (*calloc_)(std::size_t, std::size_t) = platform_function("calloc", &std::calloc);
  void* (*realloc_)(void*, std::size_t) = platform_function("realloc", &std::realloc);
  void* (*aligned_alloc_)(std::size_t, std::size_t) = platform_function("aligned_alloc", &std::aligned_alloc);
  int (*posix_memalign_)(void**, std::size_t, std::size_t) = platform_function("posix_memalign", &::posix_memalign);
  void (*free_)(void*) = platform_function("free", &std::free);
  void* (*new_)(std::size_t, const std::nothrow_t&) =
      platform_function<void*(std::size_t, const std::nothrow_t&)>("_ZnwmRKSt9nothrow_t", &operator new);
  void (*delete_)(void*) = platform_function<void(void*)>("_ZdlPv", &operator delete);
  void* (*aligned_new_)(std::size_t, std::align_val_t, const std::nothrow_t&) =
      platform_function<void*(std::size_t, std::align_val_t, const std::nothrow_t&)>(
          "_ZnwmSt11align_val_tRKSt9nothrow_t", &operator new);
  void (*aligned_delete_)(void*,
                          std::align_val_t) = platform_function<void(void*, std::align_val_t)>("_ZdlPvSt11align_val_t",
                                                                                               &operator delete);
};

void read_segment(const UniqueFd& file, std::uint64_t offset_bytes, std::span<std::byte> into) {
  while (!into.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(file.get(), into.data(), into.size(), static_cast<off_t>(offset_bytes)));
    if (count <= 0)
      throw CannotCheck(count == 0 ? "the file became shorter during the run"
                                   : with_errno("cannot read the file", errno));
    into = into.subspan(static_cast<std::size_t>(count));
    offset_bytes += static_cast<std::uint64_t>(count);
  }
}

}  // namespace

std::optional<std::uint64_t> first_wrong_byte(const UniqueFd& file, const std::vector<std::byte*>& blocks,
                                              const AlignRequest& request) {
  std::vector<std::byte> buffer(std::min<std::size_t>(request.size_bytes, std::size_t{1} << 20U));
  for (std::uint64_t start = 0; start < request.size_bytes; start += buffer.size()) {
    const auto expected = std::span(buffer).first(std::min<std::size_t>(buffer.size(), request.size_bytes - start));
    read_segment(file, request.offset_bytes + start, expected);
    for (const std::byte* block : blocks) {
      if (std::memcmp(expected.data(), block + start, expected.size()) == 0) continue;
      return start + static_cast<std::uint64_t>(std::mismatch(expected.begin(), expected.end(), block + start).first -
                                                expected.begin());
    }
  }
  return std::nullopt;
}

void count_sample(std::uint64_t address, const AlignRequest& request, AlignEvidence& evidence) {
  const std::uint64_t shortfall = (0 - address) % request.alignment_bytes;
  const std::uint64_t bits = address | evidence.min_alignment_bytes;
  ++evidence.samples;
  evidence.misaligned += shortfall != 0 ? 1 : 0;
  evidence.min_alignment_bytes = bits & (0 - bits);
  evidence.overrun_bytes = std::max(evidence.overrun_bytes, shortfall);
}

AlignEvidence sample_allocator(const Context& context, const AlignRequest& request) {
  Samples samples(context, request);
  AlignEvidence evidence;
  while (evidence.samples < request.samples) {
    std::byte* block = samples.take();
    if (block == nullptr) {
      evidence.refusal = errno_text(errno != 0 ? errno : ENOMEM);
      break;
    }
    count_sample(reinterpret_cast<std::uintptr_t>(block), request, evidence);
    if (samples.file() && request.allocator != Allocator::mmap)
      read_segment(samples.file(), request.offset_bytes, {block, request.size_bytes});
  }
  if (samples.file()) evidence.first_wrong_byte = first_wrong_byte(samples.file(), samples.blocks(), request);
  return evidence;
}

}  // namespace memprobe
