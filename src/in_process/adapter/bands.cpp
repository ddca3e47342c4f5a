// Puts guard bands around the tensors that an operator makes on a device. It stands in front of `empty` in the
// dispatcher, since a back end's allocator cannot be replaced, and its addresses may be mere handles.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "value.h"

namespace memprobe::adapter {
namespace {

/// LibTorch has this key for tests, and gives it no meaning.
constexpr c10::DispatchKey kBandKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

struct Banded {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  const void* data;
  std::size_t size_bytes;
};

struct BandedTensors {
  Bands bands{};
  std::mutex mutex;
  std::vector<Banded> made;
  std::vector<const c10::StorageImpl*> grown;
};

BandedTensors& banded() {
  static auto& state = *new BandedTensors();
  return state;
}

void copy_whole(c10::StorageImpl* storage, std::vector<unsigned char>& bytes, bool to_device) {
  const auto size = static_cast<std::int64_t>(bytes.size());
  copy_storage({storage, bytes.data(), to_device, static_cast<int>(at::kByte), 1, &size});
}

/// The storage does not admit to the band after it, so a `resize_` moves it as it would have.
void put_between_bands(const at::Tensor& tensor) {
  const Bands bands = banded().bands;
  const c10::Storage& storage = tensor.storage();
  const std::size_t size_bytes = storage.nbytes();
  std::vector<unsigned char> bytes(bands.before_bytes + size_bytes + bands.after_bytes, bands.band_fill);
  std::fill_n(bytes.data() + bands.before_bytes, size_bytes, bands.fill);
  const at::Tensor block =
      at::empty({static_cast<std::int64_t>(bytes.size())}, at::device(tensor.device()).dtype(at::kByte));
  copy_whole(block.storage().unsafeGetStorageImpl(), bytes, true);
  storage.set_data_ptr_noswap(block.storage().set_data_ptr({nullptr, tensor.device()}));
  storage.set_nbytes(bands.before_bytes + size_bytes);
  tensor.unsafeGetTensorImpl()->set_storage_offset(static_cast<std::int64_t>(bands.before_bytes / tensor.itemsize()));
  const std::lock_guard lock(banded().mutex);
  std::vector<Banded>& made = banded().made;
  made.erase(std::remove_if(made.begin(), made.end(), [](const Banded& one) { return one.storage.expired(); }),
             made.end());
  made.push_back({storage.getWeakStorageImpl(), storage.data_ptr().get(), size_bytes});
}

void make_banded(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard without(kBandKey);
  op.callBoxed(stack);
  const at::Tensor& made = stack->back().toTensor();
  if (made.device().type() == options_for(0).device().type() && made.layout() == at::kStrided && made.has_storage() &&
      made.numel() != 0 && !made.is_quantized())
    put_between_bands(made);
}

void note_growth(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard without(kBandKey);
  const at::Tensor tensor = torch::jit::last(*stack, op.schema().arguments().size())[0].toTensor();
  const std::int64_t elements = tensor.numel();
  op.callBoxed(stack);
  if (!tensor.has_storage() || tensor.numel() <= elements || elements == 0) return;
  const std::lock_guard lock(banded().mutex);
  banded().grown.push_back(tensor.storage().unsafeGetStorageImpl());
}

bool register_bands() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static auto& kept = *new std::vector<c10::RegistrationHandleRAII>();
  kept.push_back(dispatcher.registerFallback(kBandKey, c10::KernelFunction::makeFallthrough(), "memprobe"));
  for (const c10::OperatorName& name :
       {c10::OperatorName("aten::empty", "memory_format"), c10::OperatorName("aten::empty_strided", "")}) {
    kept.push_back(dispatcher.registerImpl(name, kBandKey, c10::KernelFunction::makeFromBoxedFunction<make_banded>(),
                                           {}, nullptr, "memprobe"));
  }
  kept.push_back(dispatcher.registerImpl({"aten::resize_", ""}, kBandKey,
                                         c10::KernelFunction::makeFromBoxedFunction<note_growth>(), {}, nullptr,
                                         "memprobe"));
  return true;
}

}  // namespace

void set_bands(const Bands& bands) {
  static const bool registered = shielded(register_bands);
  const std::lock_guard lock(banded().mutex);
  banded().bands = registered ? bands : Bands{};
  banded().made = std::vector<Banded>();
  banded().grown.clear();
}

c10::DispatchKeySet keys_for_bands() {
  return banded().bands.after_bytes == 0 ? c10::DispatchKeySet() : c10::DispatchKeySet(kBandKey);
}

bool read_bands(void* device_storage, BandState* state) {
  return shielded([&] {
    auto* storage = static_cast<c10::StorageImpl*>(device_storage);
    const Bands bands = banded().bands;
    const std::vector<Banded>& made = banded().made;
    const auto known = std::find_if(made.begin(), made.end(), [&](const Banded& one) {
      return one.storage._unsafe_get_target() == storage && one.data == storage->data_ptr().get() &&
             bands.before_bytes + one.size_bytes == storage->nbytes();
    });
    *state = {};
    state->has_grown = std::count(banded().grown.begin(), banded().grown.end(), storage) != 0;
    if (known == made.end()) return true;
    std::vector<unsigned char> bytes(storage->nbytes() + bands.after_bytes);
    storage->set_nbytes(bytes.size());
    copy_whole(storage, bytes, false);
    storage->set_nbytes(bytes.size() - bands.after_bytes);

    const auto is_written = [&](unsigned char byte) { return byte != bands.band_fill; };
    const auto start = bytes.begin() + static_cast<std::ptrdiff_t>(bands.before_bytes);
    auto written = std::find_if(start + static_cast<std::ptrdiff_t>(known->size_bytes), bytes.end(), is_written);
    // A kernel may count on a new tensor having no offset. It then writes from the very start of the band.
    const auto before = std::find_if(bytes.begin(), start, is_written);
    if (written == bytes.end() && before != start && before - bytes.begin() >= start - before) written = before;
    *state = {true, written != bytes.end(), written - start, known->size_bytes};
    return true;
  });
}

}  // namespace memprobe::adapter
