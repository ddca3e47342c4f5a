// Which tensors have true values.

#include <ATen/ops/from_blob.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "values.h"

namespace memprobe::values {
namespace {

constexpr std::int64_t kMostFloats = 16'384;
constexpr std::int64_t kMostBytesOfIntegers = 4 << 20;

/// The weak reference keeps no data, but it keeps another storage from getting the same address.
struct Entry {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  Content content;
};

struct Contents {
  Contents() {
    pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); }, [] { all().mutex.unlock(); });
  }

  static Contents& all() {
    static auto* const kept = new Contents;
    return *kept;
  }

  void drop_the_dead() {
    constexpr std::size_t kLeastEntries = 1024;
    if (entries.size() < 2 * living + kLeastEntries) return;
    for (auto entry = entries.begin(); entry != entries.end();)
      entry = entry->second.storage.expired() ? entries.erase(entry) : std::next(entry);
    living = entries.size();
  }

  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, Entry> entries;
  std::size_t living = 0;
};

}  // namespace

Content content_of(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return Content::guessed;
  Contents& all = Contents::all();
  const std::lock_guard<std::mutex> lock(all.mutex);
  const auto found = all.entries.find(tensor.storage().unsafeGetStorageImpl());
  return found == all.entries.end() ? Content::unwritten : found->second.content;
}

void note_content(const at::Tensor& tensor, Content content) {
  if (!tensor.has_storage()) return;
  const bool is_whole = tensor.nbytes() >= tensor.storage().nbytes();
  const bool is_of_large = tensor.storage().nbytes() > kMostBytesOfIntegers;
  if (content == Content::computed && !is_whole && (is_of_large || is_guess(content_of(tensor))))
    content = Content::guessed;
  Contents& all = Contents::all();
  const std::lock_guard<std::mutex> lock(all.mutex);
  all.drop_the_dead();
  all.entries.insert_or_assign(tensor.storage().unsafeGetStorageImpl(),
                               Entry{tensor.storage().getWeakStorageImpl(), content});
}

bool is_small(const at::Tensor& tensor) {
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_quantized() || !tensor.has_storage())
    return false;
  const bool is_real = tensor.is_floating_point() || tensor.is_complex();
  return tensor.numel() <=
         (is_real ? kMostFloats : kMostBytesOfIntegers / static_cast<std::int64_t>(tensor.itemsize()));
}

at::Tensor on_host(const at::Tensor& tensor) {
  void* const data = tensor.numel() == 0 ? nullptr : const_cast<void*>(tensor.const_data_ptr());
  return at::from_blob(data, tensor.sizes(), tensor.strides(), at::TensorOptions().dtype(tensor.scalar_type()));
}

}  // namespace memprobe::values
