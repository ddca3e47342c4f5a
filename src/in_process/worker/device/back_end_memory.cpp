#include "in_process/worker/device/back_end_memory.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/base/random.h"
#include "common/tensor/elements.h"
#include "common/tensor/shape.h"
#include "in_process/worker/cuda/gpu_memory.h"

namespace memprobe {
namespace {

DeviceBlock block_of(const Context& context, const Handle& tensor) {
  return context.torch->pieces(tensor, "").at(0).block();
}

/// OpenCL's buffers, for one, are handles. Those lie closer together than their blocks could, and still each keeps its
/// own bytes.
void tell_addresses_from_handles(const Context& context, AlignEvidence& evidence) {
  constexpr std::size_t kBlocks = 16;
  std::vector<std::byte> bytes(kMiB);
  std::vector<Handle> tensors;
  std::vector<std::uint64_t> addresses;
  for (std::size_t i = 0; i < kBlocks; ++i) {
    const DeviceBlock block =
        block_of(context, tensors.emplace_back(context.torch->allocate(bytes.size(), context.device()).first));
    std::ranges::fill(bytes, static_cast<std::byte>(i));
    context.accelerator->copy_to_device(block, bytes);
    addresses.push_back(block.address);
  }
  std::ranges::sort(addresses);
  const auto overlap = [&](std::uint64_t one, std::uint64_t next) { return next - one < bytes.size(); };
  if (std::ranges::adjacent_find(addresses, overlap) == addresses.end()) return;
  for (std::size_t i = 0; i < kBlocks && !evidence.blocks_overlap; ++i) {
    context.accelerator->copy_to_host(bytes, block_of(context, tensors[i]));
    evidence.blocks_overlap = std::ranges::count(bytes, static_cast<std::byte>(i)) != std::ssize(bytes);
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
  AlignEvidence evidence;
  tell_addresses_from_handles(context, evidence);
  if (evidence.gives_handles || evidence.blocks_overlap) return evidence;
  return sample_gpu_allocator(context, request);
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
