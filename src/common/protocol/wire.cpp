#include "common/protocol/wire.h"

#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

#include "common/base/errors.h"

namespace memprobe {
namespace {

template <typename T, template <typename...> class Template>
constexpr bool kIs = false;
template <template <typename...> class Template, typename... Arguments>
constexpr bool kIs<Template<Arguments...>, Template> = true;

template <typename T>
constexpr bool kIsPlain = std::is_arithmetic_v<T> || std::is_enum_v<T>;

// Lists the members of a struct. It is a structured binding, so a member that is left out is a compile error.
#define MEMPROBE_MEMBERS(Type, ...)                     \
  template <typename T>                                 \
  requires std::is_same_v<std::remove_const_t<T>, Type> \
  auto members(T& object) {                             \
    auto& [__VA_ARGS__] = object;                       \
    return std::tie(__VA_ARGS__);                       \
  }

MEMPROBE_MEMBERS(Number, real, imag, exact)
MEMPROBE_MEMBERS(TensorFile, path, key, offset, strides, swapped, keeps_strides)
MEMPROBE_MEMBERS(TensorSpec, dtype, shape, layout, fill, values, scale, zero_point, nnz, coalesced, file, strides,
                 offset, on_cpu)
MEMPROBE_MEMBERS(Parameter, name, type, fixed_length, has_default, written, keyword_only)
MEMPROBE_MEMBERS(Schema, name, text, arguments, returns)
MEMPROBE_MEMBERS(Value, kind, number, text, tensor, items, step, output)
MEMPROBE_MEMBERS(Call, schema, values)
MEMPROBE_MEMBERS(Extension, path, from_user, instrumented, registers_kernels)
MEMPROBE_MEMBERS(Library, path, global)
MEMPROBE_MEMBERS(WorkerSetup, libraries, torch_version, adapter, extensions, threads, watch, gpu, guard_bands,
                 copies_are_watched, forks)
MEMPROBE_MEMBERS(AlignRequest, allocator, size, alignment, samples, file, offset, loader)
MEMPROBE_MEMBERS(LockRequest, size, method)
MEMPROBE_MEMBERS(ProofRequest, tool, serial)
MEMPROBE_MEMBERS(DescribeRequest, name)
MEMPROBE_MEMBERS(TopkCheck, k, dim, largest, sorted)
MEMPROBE_MEMBERS(RoiAlignCheck, shape, height, width, scale, ratio, aligned, backward, zero_point, box_scale, box_zero)
MEMPROBE_MEMBERS(OutputIndex, step, output)
MEMPROBE_MEMBERS(Program, calls, seed, max_memory, backward, without_gradient, plain)
MEMPROBE_MEMBERS(OperatorRequest, program, topk, roi_align, may_be_unset, alignment, vary_padding, trace, squeeze,
                 spared, plain, describes_outputs)
MEMPROBE_MEMBERS(LeakRequest, program, iterations, tolerance, budget, limit)
MEMPROBE_MEMBERS(Ready, malloc_library)
MEMPROBE_MEMBERS(Trouble, obstacle, reason)
MEMPROBE_MEMBERS(ChildStarted, pid)
MEMPROBE_MEMBERS(ChildEnded, wait_status)
MEMPROBE_MEMBERS(NamedBlock, serial, name, role, element_bytes, step, size_bytes)
MEMPROBE_MEMBERS(StepStarted, step)
MEMPROBE_MEMBERS(AlignEvidence, samples, misaligned, min_alignment, overrun, first_wrong_byte, refusal, unsupported,
                 outside_block)
MEMPROBE_MEMBERS(GpuInfo, index, name, uuid, memory, driver, driver_cuda)
MEMPROBE_MEMBERS(GpuList, gpus)
MEMPROBE_MEMBERS(GpuPinEvidence, refusal, pinned, still_pinned, first_wrong_byte)
MEMPROBE_MEMBERS(LockEvidence, rounded, locked, resident, still_locked, limit, error)
MEMPROBE_MEMBERS(ListedOperator, schema, backends, from_user)
MEMPROBE_MEMBERS(Description, schema, known_names, user_operators, idle_libraries, operators)
MEMPROBE_MEMBERS(Thrown, message, out_of_memory)
MEMPROBE_MEMBERS(BufferDamage, name, size, offset, elements, total_elements, never_written, step)
MEMPROBE_MEMBERS(Mismatch, buffer, what)
MEMPROBE_MEMBERS(Overlap, output, input)
MEMPROBE_MEMBERS(BatchView, kind, type, type_id, key, content, pinned, attribute, own_pin, children)
MEMPROBE_MEMBERS(BatchEvidence, before, after, thrown, really_pinned)
MEMPROBE_MEMBERS(OperatorEvidence, thrown, device_error, overrun, modified, unset, padding_read, overlap, mismatch,
                 fill_decides, placement_decides, nondeterministic, opaque, guarded, canary, reused, refused, slack,
                 seconds, needs_fresh, without_gradient, not_compared, returned)
MEMPROBE_MEMBERS(Span, low, high)
MEMPROBE_MEMBERS(Series, spans, calls_per_span)
MEMPROBE_MEMBERS(LeakSite, stack, argument, bytes, blocks, tensor)
MEMPROBE_MEMBERS(DeviceLeakEvidence, allocated, cached, driver, ours)
MEMPROBE_MEMBERS(LeakEvidence, device_error, device, calls, throwing, thrown, heap, mapped, descriptors, threads, rss,
                 sites, retained, newest, refused)

template <typename T>
void pack(const T& value, std::string& bytes) {
  if constexpr (kIsPlain<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    pack(value.size(), bytes);
    bytes += value;
  } else if constexpr (kIs<T, std::optional>) {
    pack(value.has_value(), bytes);
    if (value) pack(*value, bytes);
  } else if constexpr (kIs<T, std::variant>) {
    pack(value.index(), bytes);
    std::visit([&](const auto& held) { pack(held, bytes); }, value);
  } else if constexpr (kIs<T, std::vector>) {
    pack(value.size(), bytes);
    for (const auto& item : value) pack(item, bytes);
  } else if constexpr (!std::is_empty_v<T>) {
    std::apply([&](const auto&... member) { (pack(member, bytes), ...); }, members(value));
  }
}

void require_whole(bool whole) {
  if (!whole) throw CannotCheck("a message between memprobe and its worker was damaged");
}

std::string_view take_bytes(std::string_view& bytes, std::size_t count) {
  require_whole(count <= bytes.size());
  return std::exchange(bytes, bytes.substr(count)).substr(0, count);
}

template <typename T>
T unpack(std::string_view& bytes);

template <typename Variant, std::size_t kIndex = 0>
Variant unpack_alternative(std::size_t index, std::string_view& bytes) {
  if constexpr (kIndex + 1 < std::variant_size_v<Variant>) {
    if (index != kIndex) return unpack_alternative<Variant, kIndex + 1>(index, bytes);
  }
  require_whole(index == kIndex);
  return Variant(std::in_place_index<kIndex>, unpack<std::variant_alternative_t<kIndex, Variant>>(bytes));
}

template <typename T>
T unpack(std::string_view& bytes) {
  T value{};
  if constexpr (std::is_same_v<T, bool>) {
    value = take_bytes(bytes, 1)[0] != 0;
  } else if constexpr (kIsPlain<T>) {
    std::memcpy(&value, take_bytes(bytes, sizeof value).data(), sizeof value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = take_bytes(bytes, unpack<std::size_t>(bytes));
  } else if constexpr (kIs<T, std::optional>) {
    if (unpack<bool>(bytes)) value = unpack<typename T::value_type>(bytes);
  } else if constexpr (kIs<T, std::variant>) {
    value = unpack_alternative<T>(unpack<std::size_t>(bytes), bytes);
  } else if constexpr (kIs<T, std::vector>) {
    for (auto left = unpack<std::size_t>(bytes); left != 0; --left)
      value.push_back(unpack<typename T::value_type>(bytes));
  } else if constexpr (!std::is_empty_v<T>) {
    std::apply([&]<typename... Member>(Member&... member) { ((member = unpack<Member>(bytes)), ...); }, members(value));
  }
  return value;
}

template <typename T>
std::string to_bytes(const T& value) {
  std::string bytes;
  pack(value, bytes);
  return bytes;
}

template <typename T>
T from_bytes(std::string_view bytes) {
  T value = unpack<T>(bytes);
  require_whole(bytes.empty());
  return value;
}

}  // namespace

std::string encode(const WorkerSetup& setup) { return to_bytes(setup); }
std::string encode(const Request& request) { return to_bytes(request); }
std::string encode(const Message& message) { return to_bytes(message); }

WorkerSetup decode_setup(std::string_view bytes) { return from_bytes<WorkerSetup>(bytes); }
Request decode_request(std::string_view bytes) { return from_bytes<Request>(bytes); }
Message decode_message(std::string_view bytes) { return from_bytes<Message>(bytes); }

}  // namespace memprobe
