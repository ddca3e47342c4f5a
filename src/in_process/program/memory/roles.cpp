#include "in_process/program/memory/roles.h"

#include <bit>
#include <cassert>
#include <cstring>
#include <utility>

#include "in_process/guard/signals.h"
#include "in_process/program/holders/torch_objects.h"
#include "in_process/program/memory/counting.h"
#include "in_process/program/memory/device_tensors.h"
#include "in_process/program/memory/peak.h"
#include "in_process/program/memory/time_share.h"
#include "in_process/program/runtime/libraries.h"
#include "in_process/program/runtime/python.h"
#include "in_process/program/runtime/python_stacks.h"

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
#define STRIDED_BYTES "_ZN2at6detail20computeStorageNbytesEN3c108ArrayRefIlEES3_mm"
#define CONTIGUOUS_BYTES "_ZN2at6detail30computeStorageNbytesContiguousEN3c108ArrayRefIlEEmm"
// NOLINTEND(cppcoreguidelines-macro-usage)

namespace memprobe::guard {

/// As `at::TensorBase` is laid out. A SavedVariable starts with one.
struct TensorHandle {
  const void* impl;

  ~TensorHandle() {}  // NOLINT(modernize-use-equals-default): like the real one, it must be returned through memory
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
constinit thread_local TensorShape next_shape;
constinit std::atomic<bool> saw_gradient = false;
constinit std::atomic<bool> saw_activation = false;
constinit std::atomic<std::uint64_t> events_since_gradient = 0;
constinit std::atomic<bool> state_is_wanted = false;

/// For a call that came through a library's symbol table, so another library has the function.
template <auto kOurs>
auto real(std::string_view name) {
  static constinit std::atomic<std::uintptr_t> address = 0;
  for (int tries = 0; address == 0 && tries < 2; ++tries) {
    if (tries != 0) refresh_libraries();  // a program that was built for gprof keeps our hook to itself
    for (const LibraryInfo& library : known_libraries()) {
      if (address == 0 && library.role != LibraryRole::memprobe && library.presence == Presence::loaded &&
          library.image.defines(name))
        address = library.image.function(name).begin;
    }
  }
  assert(address != 0);
  return reinterpret_cast<decltype(kOurs)>(address.load(std::memory_order_relaxed));
}

/// A walk needs to know of these too.
bool observes_graphs() { return counts_bytes() && under_test; }

bool observes_roles() { return finds_peak() && under_test; }

const void* block_of(const void* impl) {
  std::uintptr_t block = 0;
  if (impl != nullptr) faults([&] { block = block_of_tensor(address_of(impl)); });
  return bytes_at(block);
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
    const void* block = impl != nullptr ? block_of(impl) : nullptr;
    awaited->looks_left = block != nullptr ? 0 : awaited->looks_left - 1;
    give_role(block, Role::gradients);
  }
}

/// An optimizer has state only once there are gradients, or soon will. State outlives the peak, so it can be named
/// late.
void ask_if_possible() {
  constexpr std::uint64_t kLeastEventsBetweenSearches = 4096;
  static constinit std::atomic<pid_t> under_way_in = 0;  // a flag would stay set in a forked child
  static constinit TimeShare share(200);
  static constinit std::uint64_t next_search = 0;
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  if (!can_ask_python() || under_way_in.exchange(own_pid) == own_pid) return;
  const auto ask = [](bool searches) {
    state_is_wanted = false;
    ask_python("note_optimizer_state", searches ? 1 : 0, {}, [] { above_peak_is_ours = in_allocator = true; });
  };
  if (events_since_gradient >= next_search) {
    next_search = 4 * events_since_gradient + kLeastEventsBetweenSearches;
    ask(true);
  } else {
    share.run_if_due([&] { ask(false); }, CLOCK_MONOTONIC);
  }
  under_way_in = 0;
}

void expect_tensor(Sizes sizes, std::int8_t scalar_type) {
  if (!observes_roles() || sizes.count > next_shape.sizes.size()) return;
  next_shape = {scalar_type, static_cast<std::uint8_t>(sizes.count)};
  std::copy_n(sizes.data, sizes.count, next_shape.sizes.begin());
}

/// The shape must not pass to a later tensor, as it would from one that takes no memory.
template <typename Make>
TensorHandle with_shape(Sizes sizes, std::int8_t scalar_type, Make make) {
  const ScopedValue forgets(next_shape.scalar_type, std::int8_t{-1});
  expect_tensor(sizes, scalar_type);
  TensorHandle made = make();
  finish_device_tensor();
  return made;
}

}  // namespace

TensorShape take_tensor_shape() { return std::exchange(next_shape, {}); }

void settle_roles() {
  if (!saw_gradient.load(std::memory_order_relaxed) || in_allocator) return;
  look_at_awaited_gradient();
  if (std::has_single_bit(++events_since_gradient)) state_is_wanted = true;
  if (state_is_wanted.load(std::memory_order_relaxed)) ask_if_possible();
}

/// It asks again a little later, as the tensor that is being made may become state too.
void ask_for_optimizer_state() {
  if (!saw_gradient) return;
  ask_if_possible();
  state_is_wanted = true;
}

bool has_seen(Role role) { return role == Role::gradients ? saw_gradient : saw_activation; }

void forget_roles_after_fork() { saw_gradient = state_is_wanted = false; }

#pragma GCC visibility push(default)

/// For optimizers.py.
extern "C" void memprobe_note_role(int role, const void* impl) { give_role(block_of(impl), static_cast<Role>(role)); }

void set_requires_grad(void* impl, bool requires_grad) asm(SET_REQUIRES_GRAD);
TensorHandle* mutable_grad(void* impl) asm(MUTABLE_GRAD);
void set_data(const TensorHandle* tensor, const TensorHandle* data) asm(SET_DATA);
void save_for_backward(void* saved, const TensorHandle* tensor, bool is_output, bool is_inplace) asm(SAVE);
void release_saved(TensorHandle* saved) asm(RELEASE_SAVED);
TensorHandle unpack(const TensorHandle* saved, void* node) asm(UNPACK);
TensorHandle older_unpack(const TensorHandle* saved, void* node) asm(OLDER_UNPACK);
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
    give_role(block_of(impl), Role::parameters);
  real<set_requires_grad>(SET_REQUIRES_GRAD)(impl, requires_grad);
}

TensorHandle* mutable_grad(void* impl) {
  constexpr int kLooksAtAGradient = 4;
  TensorHandle* place = real<mutable_grad>(MUTABLE_GRAD)(impl);
  if (!observes_roles()) return place;
  look_at_awaited_gradient();
  saw_gradient = true;
  // One that is small, or lies in a file, has no known role.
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
    if (role ? *role <= Role::optimizer : is_called_from("_apply", "/nn/modules/module.py"))
      give_role(block_of(data->impl), role.value_or(Role::parameters));
  }
  real<set_data>(SET_DATA)(tensor, data);
}

void save_for_backward(void* saved, const TensorHandle* tensor, bool is_output, bool is_inplace) {
  if (observes_graphs()) {
    saw_activation.store(true, std::memory_order_relaxed);
    count_saved(block_of(tensor->impl), 1);
  }
  real<save_for_backward>(SAVE)(saved, tensor, is_output, is_inplace);
}

void release_saved(TensorHandle* saved) {
  if (observes_graphs()) count_saved(block_of(saved->impl), -1);
  real<release_saved>(RELEASE_SAVED)(saved);
}

TensorHandle unpack(const TensorHandle* saved, void* node) {
  if (observes_roles()) count_used_by_backward(block_of(saved->impl));
  return real<unpack>(UNPACK)(saved, node);
}

TensorHandle older_unpack(const TensorHandle* saved, void* node) {
  if (observes_roles()) count_used_by_backward(block_of(saved->impl));
  return real<older_unpack>(OLDER_UNPACK)(saved, node);
}

TensorHandle make_empty(Sizes sizes, void* allocator, std::uint64_t keys, std::int8_t type, std::uintptr_t format) {
  return with_shape(sizes, type, [&] { return real<make_empty>(EMPTY)(sizes, allocator, keys, type, format); });
}

TensorHandle make_older_empty(Sizes sizes, void* allocator, std::uint64_t keys, std::int8_t type,
                              std::uintptr_t format) {
  return with_shape(sizes, type,
                    [&] { return real<make_older_empty>(OLDER_EMPTY)(sizes, allocator, keys, type, format); });
}

TensorHandle make_strided(Sizes sizes, Sizes strides, void* allocator, std::uint64_t keys, std::int8_t type) {
  return with_shape(sizes, type,
                    [&] { return real<make_strided>(EMPTY_STRIDED)(sizes, strides, allocator, keys, type); });
}

std::size_t strided_bytes(Sizes sizes, Sizes strides, std::size_t item_bytes, std::size_t offset) {
  return next_storage_bytes = real<strided_bytes>(STRIDED_BYTES)(sizes, strides, item_bytes, offset);
}

std::size_t contiguous_bytes(Sizes sizes, std::size_t item_bytes, std::size_t offset) {
  return next_storage_bytes = real<contiguous_bytes>(CONTIGUOUS_BYTES)(sizes, item_bytes, offset);
}

#pragma GCC visibility pop

}  // namespace memprobe::guard
