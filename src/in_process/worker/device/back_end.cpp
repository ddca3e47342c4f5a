#include "in_process/worker/device/back_end.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>

#include "common/base/errors.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"

namespace memprobe {
namespace {

struct LibraryCode {
  std::string path;
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
};

std::vector<LibraryCode> loaded_code() {
  std::vector<LibraryCode> all;
  const auto add = [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
    for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      const std::uintptr_t begin = library->dlpi_addr + segment.p_vaddr;
      if (segment.p_type == PT_LOAD && (segment.p_flags & PF_X) != 0)
        static_cast<decltype(all)*>(found)->push_back({library->dlpi_name, begin, begin + segment.p_memsz});
    }
    return 0;
  };
  dl_iterate_phdr(add, &all);
  return all;
}

bool links_libtorch(const LibraryCode& code) {
  void* library = code.path.empty() ? nullptr : dlopen(code.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return library != nullptr && dlsym(library, "_ZN3c1015GetCPUAllocatorEv") != nullptr;
}

}  // namespace

BackEnd::BackEnd(const LibTorch& torch, const std::string& name, int index) : torch_(torch), index_(index) {
  if (!torch.api().use_back_end(name.c_str()))
    throw CannotCheck(name + " does not start: " + torch.last_failure().message);
}

void BackEnd::transfer(const adapter::Transfer& what) const {
  if (!torch_.api().transfer(what))
    throw CannotCheck("the back end could not copy a tensor: " + torch_.last_failure().message);
}

void BackEnd::copy_to_device(DeviceBlock to, std::span<const std::byte> from) {
  const std::int64_t size = std::ssize(from);
  if (size != 0)
    transfer({to.storage, const_cast<std::byte*>(from.data()), true, static_cast<int>(Dtype::u8), 1, &size});
}

void BackEnd::copy_to_host(std::span<std::byte> to, DeviceBlock from) {
  const std::int64_t size = std::ssize(to);
  if (size != 0) transfer({from.storage, to.data(), false, static_cast<int>(Dtype::u8), 1, &size});
}

std::optional<std::string> BackEnd::synchronize() {
  return torch_.api().synchronize() ? std::nullopt : std::optional(torch_.last_failure().message);
}

void BackEnd::read_elements(std::span<std::byte> storage, const Piece& piece) {
  const TensorView& view = piece.view;
  const bool is_whole = view.data == piece.storage && view.strides == geometry_of({.shape = view.sizes}).strides &&
                        element_count(view.sizes) != 0;
  // A copy of booleans might hide a byte that is neither 0 nor 1.
  if (!is_whole || !is_known(view.dtype) || info(view.dtype).category > Category::integer)
    return copy_to_host(storage, piece.block());
  transfer({piece.device_storage, storage.data(), false, static_cast<int>(view.dtype),
            static_cast<int>(view.sizes.size()), view.sizes.data()});
}

void BackEnd::prove_copies() {
  std::vector<std::byte> memory(4096);
  const Handle tensor = torch_.allocate(memory.size(), index_).first;
  if (round_trip(*this, torch_.pieces(tensor, "").at(0).block(), memory))
    throw CannotCheck(Obstacle::detector_failed,
                      "bytes change on their way to the device and back, so no result can be judged; memprobe pin "
                      "shows which");
}

void BackEnd::set_bands(const adapter::Bands& bands) { torch_.api().set_bands(bands_ = bands); }

adapter::BandState BackEnd::bands_of(const Piece& piece) const {
  adapter::BandState state{};
  if (!torch_.api().read_bands(piece.device_storage, &state))
    throw CannotCheck("the back end could not copy a tensor: " + torch_.last_failure().message);
  return state;
}

Words BackEnd::take_fallbacks() {
  Words names;
  torch_.api().take_fallbacks([](void* found, const char* name) { static_cast<Words*>(found)->emplace_back(name); },
                              &names);
  return names;
}

void guard_only_users_of_libtorch(const GuardApi& guard) {
  static auto& users = *new std::vector<LibraryCode>();  // blocks are allocated until the process ends
  std::ranges::copy_if(loaded_code(), std::back_inserter(users), links_libtorch);
  guard.guard_only([](const void* caller) {
    return std::ranges::any_of(users, [address = reinterpret_cast<std::uintptr_t>(caller)](const LibraryCode& code) {
      return code.begin <= address && address < code.end;
    });
  });
}

}  // namespace memprobe
