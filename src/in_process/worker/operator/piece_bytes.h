#pragma once

// Compares the bytes of tensors between runs.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "in_process/worker/context.h"

namespace memprobe {

/// What is known to have been written: an operator may leave the rest of its output's storage unset.
enum class Written { elements, storage };

/// The pieces, with those on the GPU copied to the host so that their bytes can be read.
std::vector<Piece> fetched(const Context& context, std::vector<Piece> pieces, Written written = Written::elements);

/// What guard bands hold. It is NaN in every float type, so that a kernel which reads it gives a wrong result.
inline constexpr std::byte kBandFill{0xff};

/// Takes the guard bands off a fetched input, and says where they were written. An input that the operator gave another
/// size or storage has none.
std::optional<BufferDamage> strip_bands(Piece& piece, const Piece& before_call, std::size_t band_bytes);

/// A hash of the piece's shape and its whole storage, gaps included.
std::uint64_t storage_digest(const Piece& piece);
/// A hash of the piece's shape and its elements.
std::uint64_t element_digest(const Piece& piece);

/// Where `changed` differs from `original`, a piece of the same form.
BufferDamage locate_change(const Piece& changed, const Piece& original);

/// A copy of a piece's elements that outlives it.
struct Snapshot {
  Piece form;  ///< its pointers serve only to compute offsets
  std::string bytes;
  int step = -1;  ///< of a chain
};
Snapshot take_snapshot(const Piece& piece);

/// The elements that differ between a run on zeroed memory and one on memory filled with `fill`. With `only_unwritten`,
/// just those that hold the fill itself in both.
std::optional<BufferDamage> locate_unset(const Snapshot& zeroed, const Snapshot& filled, unsigned char fill,
                                         bool only_unwritten);

}  // namespace memprobe
