#include "in_process/worker/operator/input_watch.h"

#include <algorithm>
#include <set>

#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "in_process/worker/operator/piece_bytes.h"

namespace memprobe {
namespace {

void add_once(std::vector<BufferDamage>& list, BufferDamage damage, const std::string& name, int step) {
  damage.name = name;
  damage.step = step;
  if (std::none_of(list.begin(), list.end(), [&](const BufferDamage& known) { return known.name == name; }))
    list.push_back(std::move(damage));
}

std::uint64_t storage_key(const Piece& piece) {
  return piece.gpu_address != 0 ? piece.gpu_address : reinterpret_cast<std::uintptr_t>(piece.storage);
}

/// From the first element to the end of the last, as offsets into the storage.
std::pair<std::int64_t, std::int64_t> byte_range(const Piece& piece) {
  const TensorView& view = piece.view;
  if (piece.opaque) return {};
  const std::int64_t start = view.data - piece.storage;
  return {start, start + static_cast<std::int64_t>(span_of(view.sizes, view.strides) * piece.element_bytes)};
}

bool share_bytes(const Piece& a, const Piece& b) {
  const auto [a_start, a_end] = byte_range(a);
  const auto [b_start, b_end] = byte_range(b);
  return storage_key(a) == storage_key(b) && std::max(a_start, b_start) < std::min(a_end, b_end);
}

}  // namespace

std::optional<Overlap> find_overlap(const Context& context, const Call& call, const std::vector<Handle>& arguments) {
  std::vector<Piece> outputs;
  std::vector<Piece> inputs;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = call.schema.arguments[i];
    if (!holds_a_reference(call.values[i])) continue;
    for (Piece& piece : context.torch->pieces(arguments[i], parameter.name))
      (parameter.written ? outputs : inputs).push_back(std::move(piece));
  }
  for (const Piece& output : outputs) {
    for (const Piece& input : inputs) {
      if (share_bytes(output, input)) return Overlap{output.name, input.name};
    }
  }
  return std::nullopt;
}

InputWatch::InputWatch(const Context& context, const Call& call, const std::vector<Handle>& arguments)
    : context_(context), call_(call), arguments_(arguments), watched_(arguments.size()) {
  if (context.heap.api == nullptr && context.accelerator == nullptr) return;
  std::set<std::uint64_t> writable;  // a view of a written argument may change too
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!call.schema.arguments[i].written) continue;
    for (const Piece& piece : context.torch->pieces(arguments[i], "")) writable.insert(storage_key(piece));
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!call.schema.arguments[i].type.starts_with("Tensor")) continue;
    // Only the inputs that memprobe filled, and that the operator cannot resize, are sure to be written all over.
    if (context.copies_are_watched && (call.schema.arguments[i].written || holds_a_reference(call.values[i]))) continue;
    for (Piece& piece : read(arguments[i], i)) {
      Watched& watched = watched_[i].emplace_back(Watched{piece});
      watched.form.copy.reset();
      strip_bands(piece, watched.form, band_bytes(i));
      if (!piece.opaque && !writable.contains(storage_key(piece))) watched.digest = storage_digest(piece);
    }
  }
}

std::vector<Piece> InputWatch::read(const Handle& value, std::size_t argument) const {
  return fetched(context_, context_.torch->pieces(value, call_.schema.arguments[argument].name), Written::storage);
}

/// An earlier step's output was allocated by LibTorch, without bands.
std::size_t InputWatch::band_bytes(std::size_t argument) const {
  return holds_a_reference(call_.values[argument]) ? 0 : context_.band_bytes;
}

void InputWatch::check(const Execution& execution, int chain_step, OperatorEvidence& evidence) const {
  for (std::size_t i = 0; i < watched_.size(); ++i) {
    std::vector<Piece> now = watched_[i].empty() ? std::vector<Piece>() : read(arguments_[i], i);
    now.resize(watched_[i].size());
    for (std::size_t p = 0; p < now.size(); ++p) {
      const auto& [form, digest] = watched_[i][p];
      const std::size_t bands = now[p].gpu_address == form.gpu_address ? band_bytes(i) : 0;
      if (const auto overrun = strip_bands(now[p], form, bands))
        add_once(evidence.overrun_inputs, *overrun, form.name, chain_step);
      if (!digest || storage_digest(now[p]) == *digest) continue;
      const Handle original = execution.remake_argument(i);
      std::vector<Piece> before = read(original, i);
      before.resize(now.size());
      strip_bands(before[p], form, band_bytes(i));
      add_once(evidence.modified_inputs, locate_change(now[p], before[p]), form.name, chain_step);
    }
  }
}

}  // namespace memprobe
