#include "in_process/program/hooks/autograd.h"

#include <utility>

#include "common/layouts/torch_layout.h"
#include "in_process/guard/signals.h"
#include "in_process/program/counting/peak/layers.h"
#include "in_process/program/counting/peak/roles.h"
#include "in_process/program/hooks/device_tensors.h"
#include "in_process/program/hooks/real_function.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/python/stacks.h"

// NOLINTBEGIN(cppcoreguidelines-macro-usage): an asm label must be a literal
#define SET_REQUIRES_GRAD "_ZN3c1010TensorImpl17set_requires_gradEb"
#define MUTABLE_GRAD "_ZN3c1010TensorImpl12mutable_gradEv"
#define SET_DATA "_ZNK2at10TensorBase8set_dataERKS0_"
#define SAVE "_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb"
#define RELEASE_SAVED "_ZN5torch8autograd13SavedVariable10reset_dataEv"
#define UNPACK_WITH(pointer) "_ZNK5torch8autograd13SavedVariable6unpackE" pointer
#define UNPACK UNPACK_WITH("N3c1013intrusive_ptrINS0_4NodeENS2_6detail34intrusive_target_default_null_typeIS4_EEEE")
#define OLDER_UNPACK UNPACK_WITH("St10shared_ptrINS0_4NodeEE")
#define EMPTY_OF(optional) \
  "_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE" optional
#define EMPTY EMPTY_OF("St8optionalINS1_12MemoryFormatEE")
#define OLDER_EMPTY EMPTY_OF("NS1_8optionalINS1_12MemoryFormatEEE")
#define EMPTY_STRIDED \
  "_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE"
#define SET_NODE "_ZN5torch8autograd4impl17set_gradient_edgeERKN2at6TensorENS0_4EdgeE"
#define RUN_NODE                                                                                                     \
  "_ZN5torch8autograd6Engine17evaluate_functionERSt10shared_ptrINS0_9GraphTaskEEPNS0_4NodeERNS0_11InputBufferERKS2_" \
  "INS0_10ReadyQueueEE"
#define RUN_GRAPH "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_"
#define REQUIRES_GRAD "_ZNK3c1010TensorImpl13requires_gradEv"
#define STRIDED_BYTES "_ZN2at6detail20computeStorageNbytesEN3c108ArrayRefIlEES3_mm"
#define CONTIGUOUS_BYTES "_ZN2at6detail30computeStorageNbytesContiguousEN3c108ArrayRefIlEEmm"
// NOLINTEND(cppcoreguidelines-macro-usage)

namespace memprobe::guard {

/// As `at::TensorBase` is laid out. A SavedVariable starts with one.
struct TensorHandle {
  const void* impl;

  ~TensorHandle() {}  // NOLINT(modernize-use-equals-default): like the real one, it must be returned through memory
};

/// As a `std::vector` of them is.
struct TensorList {
  std::array<const void*, 3> pointers;

  ~TensorList() {}  // NOLINT(modernize-use-equals-default): for the same reason
};

/// As `c10::IntArrayRef` is.
struct Sizes {
  const std::int64_t* data;
  std::size_t count;
};

namespace {

/// LibTorch hands out the place of a gradient, and fills that a few allocations later.
struct AwaitedGradient {
  std::atomic<const TensorHandle*> place;
  std::atomic<int> looks_left;
};

constinit thread_local AwaitedGradient awaited_gradient{};
/// A GPU's backward pass has a thread of its own, which allocates nothing after its last gradient.
constinit AwaitedGradient latest_gradient{};

/// A device's nodes run on a thread of autograd's own, while the one that called `backward` waits. If several threads
/// call it at once, the latest stands for all.
constinit std::atomic<std::uint32_t> stack_of_backward_call = 0;
/// By what the thread did first. Nothing is restored after a pass, as an exception would run no destructor here.
enum class InBackward : std::uint8_t { never, as_caller, as_worker };
constinit thread_local InBackward own_part = InBackward::never;

/// The supervisor needs to know of these too, as it looks for holders.
bool observes_graphs() { return counts_bytes() && under_test; }

bool observes_roles() { return finds_peak() && under_test; }

AddressRange storage_of(const void* impl) {
  AddressRange data;
  faults([&] {
    const std::uint64_t storage = torch_layout::content_of(kOwnMemory, address_of(impl));
    const std::uint64_t begin = torch_layout::content_of(kOwnMemory, storage);
    data = {begin, begin + torch_layout::size_of_storage(kOwnMemory, storage)};
  });
  return data;
}

std::uintptr_t block_of(const void* impl) { return storage_of(impl).begin; }

bool requires_grad(const void* impl) { return real_function<requires_grad>(REQUIRES_GRAD)(impl); }

/// A part of a layer's output, such as the keys among queries and values, requires grad.
bool is_slice_of_data(const void* impl, std::uint64_t block_bytes) {
  std::optional<std::uint64_t> bytes;
  faults([&] { bytes = torch_layout::bytes_of_elements(kOwnMemory, address_of(impl)); });
  return bytes && *bytes + system_page_bytes() < block_bytes - block_bytes / 10 && !requires_grad(impl);
}

/// True without Python.
bool is_called_from(std::string_view function, std::string_view file) {
  if (python_thread() == nullptr) return true;
  const RecursionGuard guard;
  const std::uint32_t stack = current_python_stack();
  return stack != 0 && innermost_frame(stack).function == function && innermost_frame(stack).file.ends_with(file);
}

void look_at_awaited_gradient() {
  for (AwaitedGradient* awaited : {&awaited_gradient, &latest_gradient}) {
    if (awaited->looks_left <= 0) continue;
    const void* impl = nullptr;
    faults([&] { impl = awaited->place.load()->impl; });
    const AddressRange storage = storage_of(impl);
    awaited->looks_left = storage.begin != 0 ? 0 : awaited->looks_left - 1;
    give_role(storage, Role::gradients);
  }
}

/// The shape must not pass to a later tensor, as it would from one that takes no memory.
template <typename Make>
TensorHandle with_shape(Sizes sizes, std::int8_t scalar_type, Make make) {
  const ScopedValue forgets(this_thread.next_shape, {});
  if (observes_roles() && sizes.count <= TensorShape().sizes.size()) {
    TensorShape& shape = this_thread.next_shape.emplace(
        TensorShape{true, static_cast<std::uint8_t>(scalar_type), static_cast<std::uint8_t>(sizes.count)});
    std::copy_n(sizes.data, sizes.count, shape.sizes.begin());
  }
  TensorHandle made = make();
  finish_device_tensor();
  return made;
}

}  // namespace

void settle_roles() {
  if (levels.gradients.load(kRelaxed) != 0 && !in_allocator) look_at_awaited_gradient();
}

#pragma GCC visibility push(default)

void set_requires_grad(void* impl, bool requires_grad) asm(SET_REQUIRES_GRAD);
TensorHandle* mutable_grad(void* impl) asm(MUTABLE_GRAD);
void set_data(const TensorHandle* tensor, const TensorHandle* data) asm(SET_DATA);
void save_for_backward(void* saved, const TensorHandle* tensor, bool is_output, bool is_inplace) asm(SAVE);
void release_saved(TensorHandle* saved) asm(RELEASE_SAVED);
TensorHandle unpack(const TensorHandle* saved, void* node) asm(UNPACK);
TensorHandle older_unpack(const TensorHandle* saved, void* node) asm(OLDER_UNPACK);
/// An Edge starts with its node, and is passed by its address.
void set_node(const TensorHandle* tensor, const void* const* edge) asm(SET_NODE);
void run_node(void* engine, void* task, const void* node, void* inputs, const void* queue) asm(RUN_NODE);
TensorList run_graph(void* engine, const void* roots, const void* inputs, bool keeps, bool creates, bool accumulates,
                     const void* outputs) asm(RUN_GRAPH);
TensorHandle make_empty(Sizes sizes, void* allocator, std::uint64_t keys, std::int8_t type,
                        std::uintptr_t format) asm(EMPTY);
TensorHandle make_older_empty(Sizes sizes, void* allocator, std::uint64_t keys, std::int8_t type,
                              std::uintptr_t format) asm(OLDER_EMPTY);
TensorHandle make_strided(Sizes sizes, Sizes strides, void* allocator, std::uint64_t keys,
                          std::int8_t type) asm(EMPTY_STRIDED);
std::size_t strided_bytes(Sizes sizes, Sizes strides, std::size_t item_bytes, std::size_t offset) asm(STRIDED_BYTES);
std::size_t contiguous_bytes(Sizes sizes, std::size_t item_bytes, std::size_t offset) asm(CONTIGUOUS_BYTES);

/// Each Parameter is made through this, a frozen one too.
void set_requires_grad(void* impl, bool requires_grad) {
  if (observes_roles() && (requires_grad || python_thread() != nullptr) &&
      is_called_from("__new__", "/nn/parameter.py"))
    give_role(storage_of(impl), Role::parameters);
  real_function<set_requires_grad>(SET_REQUIRES_GRAD)(impl, requires_grad);
}

TensorHandle* mutable_grad(void* impl) {
  constexpr int kLooksAtAGradient = 4;
  TensorHandle* place = real_function<mutable_grad>(MUTABLE_GRAD)(impl);
  if (observes_graphs()) levels.gradients.fetch_add(1, kRelaxed);
  if (!observes_roles()) return place;
  look_at_awaited_gradient();
  // One that is small has no known role.
  if (role_of(block_of(impl)).value_or(Role::parameters) != Role::parameters) return place;
  for (AwaitedGradient* awaited : {&awaited_gradient, &latest_gradient}) {
    awaited->place = place;
    awaited->looks_left = kLooksAtAGradient;
  }
  return place;
}

/// `model.half()` gives its parameters new data.
void set_data(const TensorHandle* tensor, const TensorHandle* data) {
  if (observes_roles()) {
    const std::optional<Role> role = role_of(block_of(tensor->impl));
    if (role && *role <= Role::optimizer) {
      give_role(storage_of(data->impl), *role);
    } else if (is_called_from("_apply", "/nn/modules/module.py")) {
      give_role(storage_of(data->impl), Role::parameters);
    }
  }
  real_function<set_data>(SET_DATA)(tensor, data);
}

void save_for_backward(void* saved, const TensorHandle* tensor, bool is_output, bool is_inplace) {
  if (observes_graphs()) {
    levels.saw_activation.store(true, kRelaxed);
    count_saved(block_of(tensor->impl), is_slice_of_data, tensor->impl);
  }
  real_function<save_for_backward>(SAVE)(saved, tensor, is_output, is_inplace);
}

/// An operator that works in place comes through here too.
void set_node(const TensorHandle* tensor, const void* const* edge) {
  if (observes_roles()) note_maker_of_node(*edge);
  real_function<set_node>(SET_NODE)(tensor, edge);
}

TensorList run_graph(void* engine, const void* roots, const void* inputs, bool keeps, bool creates, bool accumulates,
                     const void* outputs) {
  if (own_part == InBackward::never) own_part = InBackward::as_caller;
  if (own_part == InBackward::as_caller && observes_graphs()) {
    const RecursionGuard guard;
    stack_of_backward_call.store(current_python_stack(), kRelaxed);
  }
  return real_function<run_graph>(RUN_GRAPH)(engine, roots, inputs, keeps, creates, accumulates, outputs);
}

void run_node(void* engine, void* task, const void* node, void* inputs, const void* queue) {
  if (own_part == InBackward::never) own_part = InBackward::as_worker;
  if (own_part == InBackward::as_worker) waiting_python_stack = stack_of_backward_call.load(kRelaxed);
  std::optional<RunningNode> running;
  if (observes_roles()) running.emplace(node);
  real_function<run_node>(RUN_NODE)(engine, task, node, inputs, queue);
}

void release_saved(TensorHandle* saved) {
  if (observes_graphs()) count_released(block_of(saved->impl));
  real_function<release_saved>(RELEASE_SAVED)(saved);
}

TensorHandle unpack(const TensorHandle* saved, void* node) {
  if (observes_roles()) count_used_by_backward(block_of(saved->impl));
  return real_function<unpack>(UNPACK)(saved, node);
}

TensorHandle older_unpack(const TensorHandle* saved, void* node) {
  if (observes_roles()) count_used_by_backward(block_of(saved->impl));
  return real_function<older_unpack>(OLDER_UNPACK)(saved, node);
}

TensorHandle make_empty(Sizes sizes, void* allocator, std::uint64_t keys, std::int8_t type, std::uintptr_t format) {
  return with_shape(sizes, type,
                    [&] { return real_function<make_empty>(EMPTY)(sizes, allocator, keys, type, format); });
}

TensorHandle make_older_empty(Sizes sizes, void* allocator, std::uint64_t keys, std::int8_t type,
                              std::uintptr_t format) {
  return with_shape(sizes, type,
                    [&] { return real_function<make_older_empty>(OLDER_EMPTY)(sizes, allocator, keys, type, format); });
}

TensorHandle make_strided(Sizes sizes, Sizes strides, void* allocator, std::uint64_t keys, std::int8_t type) {
  return with_shape(sizes, type,
                    [&] { return real_function<make_strided>(EMPTY_STRIDED)(sizes, strides, allocator, keys, type); });
}

std::size_t strided_bytes(Sizes sizes, Sizes strides, std::size_t item_bytes, std::size_t offset) {
  return next_storage_bytes = real_function<strided_bytes>(STRIDED_BYTES)(sizes, strides, item_bytes, offset);
}

std::size_t contiguous_bytes(Sizes sizes, std::size_t item_bytes, std::size_t offset) {
  return next_storage_bytes = real_function<contiguous_bytes>(CONTIGUOUS_BYTES)(sizes, item_bytes, offset);
}

#pragma GCC visibility pop

}  // namespace memprobe::guard
