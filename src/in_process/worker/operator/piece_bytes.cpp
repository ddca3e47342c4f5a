#include "in_process/worker/operator/piece_bytes.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string_view>

#include "common/base/random.h"
#include "common/tensor/shape.h"

namespace memprobe {
namespace {

std::string_view as_text(const void* data, std::size_t size_bytes) {
  return {static_cast<const char*>(data), size_bytes};
}

std::uint64_t mixed(std::uint64_t digest, std::string_view bytes) {
  return random_at(digest, XXH3_64bits(bytes.data(), bytes.size()));
}

std::uint64_t mixed(std::uint64_t digest, const Shape& shape) {
  return mixed(digest, as_text(shape.data(), shape.size() * sizeof shape[0]));
}

/// Calls `visit(offset_bytes, size_bytes)` for stretches that cover each stored element once, in memory order.
/// Offsets count from the first element.
template <typename Visit>
void for_each_stretch(const Piece& piece, Visit visit) {
  const TensorView& view = piece.view;
  if (piece.opaque || element_count(view.sizes) == 0) return;
  std::vector<std::size_t> order(view.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](std::size_t d) { return view.strides[d] == 0; });
  std::stable_sort(order.begin(), order.end(),
                   [&](std::size_t a, std::size_t b) { return view.strides[a] > view.strides[b]; });
  Shape sizes;
  Shape strides;
  for (const std::size_t d : order) {
    sizes.push_back(view.sizes[d]);
    strides.push_back(view.strides[d]);
  }
  const auto bytes = static_cast<std::int64_t>(piece.element_bytes);
  for_each_run(sizes, strides, [&](std::int64_t offset, std::int64_t length, std::int64_t stride) {
    if (stride == 1) return visit(offset * bytes, static_cast<std::size_t>(length * bytes));
    for (std::int64_t i = 0; i < length; ++i) visit((offset + i * stride) * bytes, piece.element_bytes);
  });
}

BufferDamage no_damage(const Piece& piece) {
  return {.name = piece.name,
          .size_bytes = piece.storage_bytes,
          .total_elements = static_cast<std::uint64_t>(element_count(piece.view.sizes))};
}

bool all_bytes_are(std::string_view bytes, unsigned char value) {
  return bytes.find_first_not_of(static_cast<char>(value)) == std::string_view::npos;
}

void copy_elements(const Context& context, const Piece& piece, std::span<std::byte> to) {
  constexpr std::uint64_t kCopiesPerHeartbeat = 1024;
  std::uint64_t copies = 0;
  for_each_stretch(piece, [&](std::int64_t offset, std::size_t size) {
    const auto at = static_cast<std::size_t>(piece.view.data - piece.storage + offset);
    if (at + size <= to.size()) context.gpu->copy_to_host(to.subspan(at, size), {piece.gpu_address + at});
    if (++copies % kCopiesPerHeartbeat == 0) context.send(Heartbeat{});
  });
}

}  // namespace

std::vector<Piece> fetched(const Context& context, std::vector<Piece> pieces, Written written) {
  for (Piece& piece : pieces) {
    if (piece.gpu_address == 0) continue;
    piece.opaque = context.accelerator == nullptr;  // an operator on the CPU moved it there
    if (piece.opaque) continue;
    piece.copy = std::make_shared<std::vector<std::byte>>(piece.storage_bytes);
    if (context.copies_are_watched && written == Written::elements) {
      copy_elements(context, piece, *piece.copy);
    } else if (context.back_end != nullptr && written == Written::elements) {
      context.back_end->read_elements(*piece.copy, piece);
    } else {
      context.accelerator->copy_to_host(*piece.copy, piece.block());
    }
    piece.view.data = piece.copy->data() + (piece.view.data - piece.storage);
    piece.storage = piece.copy->data();
  }
  return pieces;
}

std::optional<BufferDamage> strip_bands(Piece& piece, const Piece& before_call, std::size_t band_bytes) {
  const bool same = piece.storage_bytes == before_call.storage_bytes && piece.view.sizes == before_call.view.sizes;
  if (band_bytes == 0 || piece.gpu_address == 0 || !same || piece.storage_bytes <= 2 * band_bytes) return std::nullopt;
  piece.storage += band_bytes;
  piece.storage_bytes -= 2 * band_bytes;
  for (const std::byte* band : {piece.storage + piece.storage_bytes, piece.storage - band_bytes}) {
    const std::byte* written = std::find_if(band, band + band_bytes, [](std::byte byte) { return byte != kBandFill; });
    if (written != band + band_bytes) return BufferDamage{piece.name, piece.storage_bytes, written - piece.storage, 1};
  }
  return std::nullopt;
}

std::uint64_t storage_digest(const Piece& piece) {
  const auto offset = static_cast<std::uint64_t>(piece.view.data - piece.storage);
  return mixed(mixed(mixed(offset, piece.view.sizes), piece.view.strides), as_text(piece.storage, piece.storage_bytes));
}

std::uint64_t element_digest(const Piece& piece) {
  std::uint64_t digest = mixed(0, piece.view.sizes);
  for_each_stretch(piece, [&](std::int64_t offset, std::size_t size) {
    digest = mixed(digest, as_text(piece.view.data + offset, size));
  });
  return digest;
}

BufferDamage locate_change(const Piece& changed, const Piece& original) {
  BufferDamage damage = no_damage(original);
  if (changed.storage_bytes != original.storage_bytes) return damage;
  for (std::size_t at = 0; at < changed.storage_bytes; at += changed.element_bytes) {
    if (std::memcmp(changed.storage + at, original.storage + at, changed.element_bytes) == 0) continue;
    if (damage.elements++ == 0) damage.offset_bytes = static_cast<std::int64_t>(at);
  }
  return damage;
}

Snapshot take_snapshot(const Piece& piece) {
  Snapshot snapshot{piece, {}};
  for_each_stretch(
      piece, [&](std::int64_t offset, std::size_t size) { snapshot.bytes += as_text(piece.view.data + offset, size); });
  return snapshot;
}

std::optional<BufferDamage> locate_unset(const Snapshot& zeroed, const Snapshot& filled, unsigned char fill,
                                         bool only_unwritten) {
  const Piece& form = zeroed.form;
  BufferDamage damage = no_damage(form);
  damage.step = zeroed.step;
  if (form.view.sizes != filled.form.view.sizes || zeroed.bytes.size() != filled.bytes.size()) {
    return only_unwritten ? std::nullopt : std::optional(damage);
  }
  damage.never_written = true;
  std::size_t position = 0;
  for_each_stretch(form, [&](std::int64_t offset, std::size_t size) {
    for (std::size_t at = 0; at < size; at += form.element_bytes, position += form.element_bytes) {
      const auto with_zeros = std::string_view(zeroed.bytes).substr(position, form.element_bytes);
      const auto with_fill = std::string_view(filled.bytes).substr(position, form.element_bytes);
      if (with_zeros == with_fill) continue;
      const bool unwritten = all_bytes_are(with_zeros, 0) && all_bytes_are(with_fill, fill);
      if (only_unwritten && !unwritten) continue;
      damage.never_written = damage.never_written && unwritten;
      if (damage.elements++ == 0)
        damage.offset_bytes = form.view.data - form.storage + offset + static_cast<std::int64_t>(at);
    }
  });
  return damage.elements == 0 ? std::nullopt : std::optional(damage);
}

}  // namespace memprobe
