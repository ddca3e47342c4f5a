// Puts guard bands around the tensors that an operator makes on a device. It stands in front of `empty` in the
// dispatcher, since a back end's allocator cannot be replaced, and its addresses may be mere handles.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <vector>

#include "value.h"

namespace memprobe::adapter {
namespace {

/// LibTorch has this key for tests, and gives it no meaning.
constexpr c10::DispatchKey kBandKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

struct Banded {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  const void* data;
  std::size_t shown_bytes;
  std::size_t hidden_bytes;
  bool is_output;
};

struct BandedTensors {
  Bands bands{};
  std::mutex mutex;
  std::vector<Banded> made;
};

BandedTensors& banded() {
  static auto& state = *new BandedTensors();
  return state;
}

std::optional<Banded> find_banded(const c10::StorageImpl* storage) {
  const std::lock_guard lock(banded().mutex);
  for (const Banded& one : banded().made) {
    if (one.storage._unsafe_get_target() == storage && one.data == storage->data_ptr().get() &&
        one.shown_bytes == storage->nbytes())
      return one;
  }
  return std::nullopt;
}

void copy_whole(c10::StorageImpl* storage, std::vector<unsigned char>& bytes, bool to_device) {
  const auto size = static_cast<std::int64_t>(bytes.size());
  copy_storage({storage, bytes.data(), to_device, static_cast<int>(at::kByte), 1, &size});
}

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
  storage.set_nbytes(bytes.size());
  hide_band(storage, bands.after_bytes, true);
  tensor.unsafeGetTensorImpl()->set_storage_offset(static_cast<std::int64_t>(bands.before_bytes / tensor.itemsize()));
}

void make_banded(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard without(kBandKey);
  op.callBoxed(stack);
  const at::Tensor& made = stack->back().toTensor();
  if (made.device().type() == options_for(0).device().type() && made.layout() == at::kStrided && made.has_storage() &&
      made.numel() != 0 && !made.is_quantized())
    put_between_bands(made);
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
  return true;
}

}  // namespace

void hide_band(const c10::Storage& storage, std::size_t band_bytes, bool is_output) {
  storage.set_nbytes(storage.nbytes() - band_bytes);
  const std::lock_guard lock(banded().mutex);
  std::vector<Banded>& made = banded().made;
  made.erase(std::remove_if(made.begin(), made.end(), [](const Banded& one) { return one.storage.expired(); }),
             made.end());
  made.push_back({storage.getWeakStorageImpl(), storage.data_ptr().get(), storage.nbytes(), band_bytes, is_output});
}

std::size_t bytes_with_input_band(const c10::Storage& storage) {
  const std::optional<Banded> known = find_banded(storage.unsafeGetStorageImpl());
  return storage.nbytes() + (known && !known->is_output ? known->hidden_bytes : 0);
}

void set_bands(const Bands& bands) {
  static const bool registered = shielded(register_bands);
  const std::lock_guard lock(banded().mutex);
  banded().bands = registered ? bands : Bands{};
  banded().made = std::vector<Banded>();
}

c10::DispatchKeySet keys_for_bands() {
  return banded().bands.after_bytes == 0 ? c10::DispatchKeySet() : c10::DispatchKeySet(kBandKey);
}

bool read_bands(void* device_storage, BandState* state) {
  return shielded([&] {
    auto* storage = static_cast<c10::StorageImpl*>(device_storage);
    const Bands bands = banded().bands;
    const std::optional<Banded> known = find_banded(storage);
    *state = {};
    if (!known || !known->is_output) return true;
    const std::size_t size_bytes = known->shown_bytes - bands.before_bytes;
    std::vector<unsigned char> bytes(known->shown_bytes + known->hidden_bytes);
    copy_whole(storage, bytes, false);

    const auto is_written = [&](unsigned char byte) { return byte != bands.band_fill; };
    const auto start = bytes.begin() + static_cast<std::ptrdiff_t>(bands.before_bytes);
    auto written = std::find_if(start + static_cast<std::ptrdiff_t>(size_bytes), bytes.end(), is_written);
    // A kernel may count on a new tensor having no offset. It then writes from the very start of the band.
    const auto before = std::find_if(bytes.begin(), start, is_written);
    if (written == bytes.end() && before != start && before - bytes.begin() >= start - before) written = before;
    *state = {true, written != bytes.end(), written - start, size_bytes};
    return true;
  });
}

}  // namespace memprobe::adapter
