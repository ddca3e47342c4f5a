#include "in_process/worker/heaps/proofs.h"

#include "common/base/errors.h"
#include "in_process/guard/proof.h"

namespace memprobe {
namespace {

/// LibTorch's allocator, for one block at a time.
class TensorSource {
 public:
  explicit TensorSource(const LibTorch& torch) : torch_(torch), tensor_(torch.no_value()) {}

  BlockSource source() {
    return {"tensor storage",
            [](void* self, std::size_t size_bytes) { return static_cast<TensorSource*>(self)->allocate(size_bytes); },
            [](void* self, void*) { static_cast<TensorSource*>(self)->tensor_.reset(); }, this};
  }

  /// The guard library lets no exception through, so a failure to allocate waits for this call.
  void throw_if_failed() const {
    if (failure_) throw CannotCheck(*failure_);
  }

 private:
  void* allocate(std::size_t size_bytes) {
    try {
      auto [tensor, storage] = torch_.allocate(size_bytes);
      tensor_ = std::move(tensor);
      return storage;
    } catch (const CannotCheck& error) {
      failure_ = error.trouble();
      return nullptr;
    }
  }

  const LibTorch& torch_;
  Handle tensor_;
  std::optional<Trouble> failure_;
};

[[noreturn]] void fail_proof(ProofFailure missed) {
  throw CannotCheck(Obstacle::detector_failed,
                    std::string("the detector is not working: ") + missed.what +
                        (missed.source != nullptr ? std::string(" from ") + missed.source : ""));
}

}  // namespace

void prove_heap_watch(const Context& context) {
  TensorSource tensors(*context.torch);
  const BlockSource source = tensors.source();
  const Heap& heap = context.heap;
  const ProofFailure missed =
      heap.guard != nullptr ? heap.guard->prove(&source) : prove_heap(*heap.api, heap.catches_read, &source);
  tensors.throw_if_failed();
  if (missed.what != nullptr) fail_proof(missed);
}

void prove_ledger(const Context& context) {
  const auto live_bytes = context.heap.guard->live_bytes;
  TensorSource tensors(*context.torch);
  const auto [from_malloc, from_new] = runtime_sources();
  for (const BlockSource& source : {from_malloc, from_new, tensors.source()}) {
    const std::int64_t before = live_bytes();
    void* block = source.allocate(source.context, kProofBlockBytes);
    const std::int64_t with_block = live_bytes();
    tensors.throw_if_failed();
    source.release(source.context, block);
    if (with_block - before < std::int64_t{kProofBlockBytes}) fail_proof({"it missed a block", source.name});
    if (with_block - live_bytes() < std::int64_t{kProofBlockBytes})
      fail_proof({"it missed the release of a block", source.name});
  }
}

}  // namespace memprobe
