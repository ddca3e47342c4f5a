#include "in_process/program/counting/device_storages.h"

#include "common/layouts/torch_layout.h"
#include "in_process/guard/signals.h"
#include "in_process/program/counting/samples.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kCellsPerTurn = 16;

/// Enough for a std::string of either C++ ABI. Both start with the address of their text.
struct ReturnedString {
  const char* text;
  std::array<std::uintptr_t, 3> rest;
};

void note_back_end_name() {
  const LibraryInfo* c10 = library_with(LibraryRole::c10);
  for (const char* name : {"_ZN3c1023get_privateuse1_backendB5cxx11Eb", "_ZN3c1023get_privateuse1_backendEb"}) {
    const auto get = reinterpret_cast<ReturnedString (*)(bool)>(c10 != nullptr ? c10->image.function(name).begin : 0);
    if (get == nullptr) continue;
    const RecursionGuard guard;
    const ReturnedString lower_case = get(true);
    set_text(program->back_end_name, lower_case.text);
  }
}

std::atomic<std::uint16_t>& storage_filter_cell(std::uintptr_t storage) {
  return levels.storage_filter[(storage * 0x9e3779b97f4a7c15 >> 32U) % levels.storage_filter.size()];
}

bool is_silent(std::uint16_t device) {
  const unsigned type = device & 0xffU;
  return type > torch_layout::kCudaDevice && type != torch_layout::kMetaDevice &&
         (program->reporting_types.load(kRelaxed) >> (type % 64U) & 1U) == 0;
}

/// One without a context has only borrowed its data.
DeviceStorage read_storage(std::uintptr_t storage, std::uint16_t device) {
  const std::uintptr_t data = torch_layout::first_field_of(kOwnMemory, storage);
  if (!is_silent(device) || kOwnMemory.read<std::uintptr_t>(data + torch_layout::kContextAfterData) == 0)
    return {.device = device};
  return {kOwnMemory.read<std::uintptr_t>(data),
          static_cast<std::int64_t>(torch_layout::size_of_storage(kOwnMemory, storage)), device};
}

NewBlock count_data(const DeviceStorage& storage, std::int64_t sign) {
  if (storage.data == 0 || storage.bytes == 0) return {};
  return count_device_tensor(space_of_device(storage.device), bytes_at(storage.data), sign * storage.bytes);
}

struct StorageChange {
  DeviceStorage before;
  DeviceStorage now;
};

}  // namespace

Space space_of_device(std::uint16_t device) {
  constexpr std::uint16_t kNoIndex = 0xff00;
  if ((device & kNoIndex) == kNoIndex) device &= 0xffU;
  for (Space space = 1; space < kSpaces; ++space) {
    std::uint16_t known = program->space_devices[space].load(kRelaxed);
    if (known == 0 && program->space_devices[space].compare_exchange_strong(known, device)) {
      if ((device & 0xffU) >= torch_layout::kDeviceTypes.size()) note_back_end_name();
      return space;
    }
    if (known == device) return space;
  }
  return kSpaces - 1;
}

void count_storage(std::uintptr_t storage, std::uint16_t device) {
  if (is_silent(device)) levels.has_silent_device.store(true, kRelaxed);
  if (!levels.has_silent_device.load(kRelaxed) || in_allocator) return;
  std::array<StorageChange, kLatestStorages + kCellsPerTurn + 1> changes;
  std::size_t count = 0;
  // A storage leaves the table under this lock, before its block is freed.
  with_counts([&](Counts& counts) {
    AddressTable<DeviceStorage>& table = counts.device_storages;
    const auto look_at = [&](std::uintptr_t one) {
      DeviceStorage* known = one != 0 ? table.find(one) : nullptr;
      if (known == nullptr) return;
      const DeviceStorage now = read_storage(one, known->device);
      if (now != *known) changes[count++] = {std::exchange(*known, now), now};
    };
    for (const std::uintptr_t one : counts.latest_storages) look_at(one);
    for (std::size_t i = 0; i < kCellsPerTurn; ++i) look_at(table.key_at(counts.storage_turns++));
    if (!is_silent(device)) return;
    if (table.find(storage) == nullptr && table.insert(storage, {.device = device})) ++storage_filter_cell(storage);
    counts.latest_storages[counts.storages_seen++ % kLatestStorages] = storage;
    look_at(storage);
  });
  // New data may lie where old data lay.
  for (const StorageChange& change : std::span(changes).first(count)) count_data(change.before, -1);
  for (const StorageChange& change : std::span(changes).first(count)) {
    if (const NewBlock made = count_data(change.now, 1); made.address != 0) after_new_block(made);
  }
}

void count_freed_storage(std::uintptr_t block) {
  if (!levels.has_silent_device.load(kRelaxed) || storage_filter_cell(block).load(kRelaxed) == 0 || in_allocator)
    return;
  const SavedErrno saved_errno;
  DeviceStorage freed{};
  with_counts([&](Counts& counts) {
    const DeviceStorage* known = counts.device_storages.find(block);
    if (known == nullptr) return;
    freed = *known;
    counts.device_storages.erase(block);
    --storage_filter_cell(block);
  });
  count_data(freed, -1);
}

}  // namespace memprobe::guard
