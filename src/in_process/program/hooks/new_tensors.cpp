// Every tensor is made through these constructors of LibTorch's. Many back ends tell nobody of their allocations, so
// their storages are counted here. It also sees tensors on memory that LibTorch did not allocate.

#include "common/layouts/torch_layout.h"
#include "in_process/guard/signals.h"
#include "in_process/program/counting/device_storages.h"
#include "in_process/program/hooks/autograd.h"
#include "in_process/program/hooks/real_function.h"
#include "in_process/program/python/first_time.h"
#include "in_process/program/runtime/process.h"

// NOLINTBEGIN(cppcoreguidelines-macro-usage): an asm label must be a literal
#define WITH_STORAGE(form) "_ZN3c1010TensorImpl" form "EONS_7StorageENS_14DispatchKeySetEN6caffe28TypeMetaE"
#define WITHOUT_STORAGE "_ZN3c1010TensorImplC2ENS_14DispatchKeySetEN6caffe28TypeMetaESt8optionalINS_6DeviceEE"
#define BUMP_VERSION "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
// NOLINTEND(cppcoreguidelines-macro-usage)

namespace memprobe::guard {
namespace {

std::uint16_t device_of_storage(std::uintptr_t storage) {
  return kOwnMemory.read<std::uint16_t>(torch_layout::first_field_of(kOwnMemory, storage) +
                                        torch_layout::kDeviceAfterData);
}

/// A tensor on `meta` has no data, and neither has one that only wraps another.
void note_new_tensor(const std::uintptr_t* storage, std::uint16_t scalar_type) {
  if (!under_test || *storage == 0) return;
  const std::uintptr_t data = torch_layout::content_of(kOwnMemory, *storage);
  const std::uint16_t place = device_of_storage(*storage);
  const auto device = static_cast<std::uint8_t>(place);
  if (counts_bytes() && device != 0) settle_roles();
  if (counts_bytes()) count_storage(*storage, place);
  if (data == 0) return;
  if (counts_bytes()) program->note_device(device);
  // The guard heap places a block of bytes to the byte, which is no fault of the program's.
  const std::uint64_t remainder = data % torch_layout::alignment_of_element(scalar_type);
  if (remainder != 0 && device == 0 && !program_heap.may_hold(bytes_at(data)))
    note_first_time(program->misalignment, {scalar_type, static_cast<std::uint8_t>(remainder)});
}

}  // namespace

#pragma GCC visibility push(default)

void construct_tensor(void* impl, std::uintptr_t* storage, std::uint64_t keys,
                      std::uintptr_t type) asm(WITH_STORAGE("C1"));
void construct_base(void* impl, std::uintptr_t* storage, std::uint64_t keys,
                    std::uintptr_t type) asm(WITH_STORAGE("C2"));
void construct_opaque(void* impl, std::uint64_t keys, std::uintptr_t type, std::uintptr_t device) asm(WITHOUT_STORAGE);

void bump_version(const std::uintptr_t* tensor) asm(BUMP_VERSION);

/// It follows each operator that has changed a tensor, as `resize_` and `out=` may do to its storage.
void bump_version(const std::uintptr_t* tensor) {
  if (levels.has_silent_device.load(kRelaxed) && under_test) {
    if (const std::uintptr_t storage = torch_layout::content_of(kOwnMemory, *tensor))
      count_storage(storage, device_of_storage(storage));
  }
  real_function<bump_version>(BUMP_VERSION)(tensor);
}

void construct_tensor(void* impl, std::uintptr_t* storage, std::uint64_t keys, std::uintptr_t type) {
  note_new_tensor(storage, static_cast<std::uint16_t>(type));
  real_function<construct_tensor>(WITH_STORAGE("C1"))(impl, storage, keys, type);
}

void construct_base(void* impl, std::uintptr_t* storage, std::uint64_t keys, std::uintptr_t type) {
  note_new_tensor(storage, static_cast<std::uint16_t>(type));
  real_function<construct_base>(WITH_STORAGE("C2"))(impl, storage, keys, type);
}

/// XLA's tensors have no storage. The optional has its type in the lowest byte, and in the third whether it is there.
void construct_opaque(void* impl, std::uint64_t keys, std::uintptr_t type, std::uintptr_t device) {
  constexpr std::uint8_t kXla = 9;
  if (counts_bytes() && (device >> 16U & 0xffU) != 0 && (device & 0xffU) == kXla) program->note_device(kXla);
  real_function<construct_opaque>(WITHOUT_STORAGE)(impl, keys, type, device);
}

#pragma GCC visibility pop

}  // namespace memprobe::guard
