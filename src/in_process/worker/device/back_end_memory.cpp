#include "in_process/worker/device/back_end_memory.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/base/random.h"
#include "common/tensor/elements.h"
#include "common/tensor/shape.h"
#include "in_process/worker/allocators/allocators.h"

namespace memprobe {
namespace {

DeviceBlock block_of(const Context& context, const Handle& tensor) {
  return context.torch->pieces(tensor, "").at(0).block();
}

/// Tensors that are alive together, and whether any two lie closer than their size allows.
struct Neighbours {
  std::vector<Handle> tensors;
  std::vector<std::uint64_t> addresses;
  bool seem_to_overlap = false;

  Neighbours(const Context& context, std::size_t count, std::size_t size_bytes) {
    while (tensors.size() < count) {
      auto [tensor, storage] = context.torch->allocate(size_bytes, context.device());
      tensors.push_back(std::move(tensor));
      addresses.push_back(reinterpret_cast<std::uintptr_t>(storage));
    }
    std::ranges::sort(addresses);
    const auto overlap = [&](std::uint64_t one, std::uint64_t next) { return next - one < size_bytes; };
    seem_to_overlap = std::ranges::adjacent_find(addresses, overlap) != addresses.end();
  }
};

/// OpenCL's buffers, for one, are handles. Those lie closer together than their blocks could, and still each keeps its
/// own bytes.
void look_into_overlap(const Context& context, const Neighbours& blocks, std::size_t size_bytes,
                       AlignEvidence& evidence) {
  if (!blocks.seem_to_overlap) return;
  std::vector<std::byte> bytes(size_bytes);
  const auto mark_of = [](std::size_t i) { return static_cast<std::byte>(i % 251); };
  for (std::size_t i = 0; i < blocks.tensors.size(); ++i) {
    std::ranges::fill(bytes, mark_of(i));
    context.accelerator->copy_to_device(block_of(context, blocks.tensors[i]), bytes);
  }
  for (std::size_t i = 0; i < blocks.tensors.size() && !evidence.blocks_overlap; ++i) {
    context.accelerator->copy_to_host(bytes, block_of(context, blocks.tensors[i]));
    evidence.blocks_overlap = std::ranges::count(bytes, mark_of(i)) != std::ssize(bytes);
  }
  evidence.gives_handles = !evidence.blocks_overlap;
}

/// Whatever the operator throws counts as the back end's lack.
Handle call_or_lack(const LibTorch& torch, const std::string& name, const std::vector<Handle>& arguments) {
  auto outcome = torch.call(name, arguments, [](bool) {});
  if (const auto* thrown = std::get_if<Thrown>(&outcome)) throw CannotCheck(Obstacle::cannot_call, thrown->message);
  return std::move(std::get<Handle>(outcome));
}

bool is_pinned(const LibTorch& torch, const Handle& tensor) {
  std::vector<Handle> arguments;
  arguments.push_back(torch.item(torch.list_of({tensor.get()}), 0));
  arguments.push_back(torch.no_value());
  return *torch.pieces(call_or_lack(torch, "aten::is_pinned", arguments), "").at(0).view.data != std::byte{0};
}

/// One end of a copy.
struct CopyEnd {
  bool on_device = false;
  Dtype dtype = Dtype::u8;
  Shape sizes;
  Shape strides;
  std::int64_t offset = 0;

  [[nodiscard]] std::size_t offset_bytes() const { return static_cast<std::size_t>(offset) * info(dtype).bytes; }

  /// With room after the last element, and of a size that is not awkward itself.
  [[nodiscard]] std::size_t storage_bytes() const {
    constexpr std::size_t kRound = 4096;
    return (offset_bytes() + span_of(sizes, strides) * info(dtype).bytes) / kRound * kRound + 2 * kRound;
  }

  [[nodiscard]] std::string text() const {
    return fmt::format("the {} (offset {}, strides {})", on_device ? "device" : "host", offset, format_shape(strides));
  }
};

Handle make_end(const Context& context, const CopyEnd& end, const std::vector<std::byte>& bytes) {
  void* storage = nullptr;
  Handle tensor = context.torch->own(context.torch->api().make_dense(
      {static_cast<int>(end.dtype), static_cast<int>(end.sizes.size()), end.sizes.data(), end.strides.data(),
       end.offset, bytes.size(), 0, 0, end.on_device ? context.device() : adapter::kHost},
      &storage));
  if (end.on_device) context.accelerator->copy_to_device(block_of(context, tensor), bytes);
  if (!end.on_device) std::ranges::copy(bytes, static_cast<std::byte*>(storage));
  return tensor;
}

void check_copy(const Context& context, const CopyEnd& from, const CopyEnd& to, CopyEvidence& evidence) {
  // Bytes below 0x40 make finite floats, which every copy must keep to the bit.
  constexpr std::byte kUntouched{0x5a};
  std::vector<std::byte> source(from.storage_bytes());
  for (std::size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(random_at(1, i) % 0x3c + 4);
  std::vector<std::byte> expected(to.storage_bytes(), kUntouched);
  std::vector<Handle> arguments;
  arguments.push_back(make_end(context, to, expected));
  arguments.push_back(make_end(context, from, source));
  arguments.push_back(context.torch->no_value());
  call_or_lack(*context.torch, "aten::copy_", arguments);
  if (const auto error = context.accelerator->synchronize()) throw CannotCheck(*error);

  copy_elements({from.dtype, source.data() + from.offset_bytes(), from.sizes, from.strides}, info(from.dtype).bytes,
                expected.data() + to.offset_bytes(), to.strides);
  std::vector<std::byte> arrived(expected.size());
  const Piece target = context.torch->pieces(arguments[0], "").at(0);
  if (to.on_device) context.accelerator->copy_to_host(arrived, target.block());
  if (!to.on_device) std::copy_n(target.storage, arrived.size(), arrived.begin());
  ++evidence.copies;
  const auto wrong = std::ranges::mismatch(expected, arrived).in1;
  if (wrong == expected.end()) return;
  evidence.first_wrong_byte = static_cast<std::uint64_t>(wrong - expected.begin());
  evidence.wrote_beside = *wrong == kUntouched;
  evidence.wrong_copy =
      fmt::format("{} {} from {} to {}", name_of(from.dtype), format_shape(from.sizes), from.text(), to.text());
}

/// The plainest first. Each is on the host, and is tried on either side.
std::vector<CopyEnd> awkward_ends(std::int64_t size_bytes) {
  std::vector<CopyEnd> ends{{false, Dtype::u8, {size_bytes}, {1}}};
  for (const auto& [offset, stride] : {std::pair{0, 1}, {1, 1}, {67, 1}, {0, 2}, {5, 3}}) {
    for (const Dtype dtype : {Dtype::u8, Dtype::f16, Dtype::f32, Dtype::i64}) {
      for (const std::int64_t size : {1, 3, 63, 257, 4097, 65'537})
        ends.push_back({false, dtype, {size}, {stride}, offset});
    }
  }
  ends.push_back({false, Dtype::f32, {33, 7}, {1, 33}});
  ends.push_back({false, Dtype::f32, {33, 7}, {9, 1}, 1});
  ends.push_back({false, Dtype::f32, {2, 3, 5, 7}, {105, 1, 21, 3}});
  return ends;
}

}  // namespace

AlignEvidence sample_back_end_allocator(const Context& context, const AlignRequest& request) {
  // A device that runs on the host takes its blocks from malloc too. Those of this size never lie among the handles.
  constexpr std::size_t kTellingBytes = 33 * kMiB;
  AlignEvidence evidence;
  try {
    look_into_overlap(context, Neighbours(context, 4, kTellingBytes), kTellingBytes, evidence);
  } catch (const CannotCheck& error) {
    if (error.trouble().obstacle != Obstacle::over_budget) throw;
  }
  if (evidence.gives_handles || evidence.blocks_overlap) return evidence;
  const Neighbours samples(context, request.samples, request.size_bytes);
  look_into_overlap(context, samples, request.size_bytes, evidence);
  if (evidence.gives_handles || evidence.blocks_overlap) return evidence;
  for (const std::uint64_t address : samples.addresses) {
    if (address == 0) evidence.refusal = "it gave a null pointer";
    if (address != 0) count_sample(address, request, evidence);
  }
  return evidence;
}

GpuPinEvidence pin_for_back_end(const Context& context, const LockRequest& request) {
  const LibTorch& torch = *context.torch;
  const auto allocate_pinned = [&](std::size_t size_bytes) { return torch.allocate(size_bytes, adapter::kPinnedHost); };
  try {
    allocate_pinned(1);
  } catch (const CannotCheck& error) {
    throw CannotCheck(Obstacle::not_on_device, std::string("the back end has no pinned memory: ") + error.what());
  }
  if (is_pinned(torch, torch.allocate(request.size_bytes).first))
    throw CannotCheck(Obstacle::detector_failed,
                      "the detector is not working: the back end calls ordinary memory pinned");
  const Handle there = torch.allocate(std::min<std::size_t>(request.size_bytes, kTripBytes), context.device()).first;
  try {
    const auto [tensor, storage] = allocate_pinned(request.size_bytes);
    return {.pinned = is_pinned(torch, tensor),
            .first_wrong_byte = round_trip(*context.accelerator, block_of(context, there),
                                           {static_cast<std::byte*>(storage), request.size_bytes})};
  } catch (const CannotCheck& error) {
    if (error.trouble().obstacle == Obstacle::failed) throw;
    return {.refusal = error.what()};
  }
}

CopyEvidence check_copies(const Context& context, const LockRequest& request) {
  CopyEvidence evidence;
  for (const CopyEnd& awkward :
       awkward_ends(static_cast<std::int64_t>(std::min<std::size_t>(request.size_bytes, kTripBytes)))) {
    const CopyEnd plain{false, awkward.dtype, awkward.sizes, geometry_of({.shape = awkward.sizes}).strides};
    const bool is_plain = awkward.offset == 0 && awkward.strides == plain.strides;
    for (unsigned way = 0; way < (is_plain ? 2U : 4U) && evidence.wrong_copy.empty(); ++way) {
      CopyEnd there = way < 2 ? awkward : plain;
      there.on_device = true;
      const CopyEnd& here = way < 2 ? plain : awkward;
      context.send(Heartbeat{});
      try {
        way % 2 == 0 ? check_copy(context, here, there, evidence) : check_copy(context, there, here, evidence);
      } catch (const CannotCheck& error) {
        if (error.trouble().obstacle != Obstacle::cannot_call) throw;
        if (evidence.refused_copies++ == 0) evidence.refusal = error.what();
      }
    }
  }
  return evidence;
}

}  // namespace memprobe
