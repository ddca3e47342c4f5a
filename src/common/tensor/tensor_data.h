#pragma once

// Turns a TensorSpec and a seed into bytes. The worker and the writer of reproducer scripts both use it.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "memprobe/call.h"
#include "memprobe/tensor.h"

namespace memprobe {

/// The seed of the tensor at `position` among the values of a call or list that has the seed `parent`.
std::uint64_t seed_at(std::uint64_t parent, std::size_t position);

/// How many values a spec can be given: a dimension of stride 0 holds one row, a sparse one `nnz` values.
std::int64_t stored_count(const TensorSpec& spec);

/// Whether the argument is an `out=` tensor without values of its own. It is left unwritten, so that what the operator
/// does not write shows.
bool is_pure_output(const Call& call, std::size_t index);

bool holds_a_reference(const Value& value);
/// Whether a backward pass asks for the gradients of the argument's floating tensors.
bool may_get_gradient(const Call& call, std::size_t index);

/// The bytes of storage that the tensor, or all tensors in the value or calls, take up.
std::uint64_t storage_bytes(const TensorSpec& spec);
std::uint64_t storage_bytes(const std::vector<Call>& calls);

/// Where the last element of a tensor ends in its file. It saturates.
std::uint64_t end_in_file(const TensorSpec& spec);

/// One of `count` parts of a tensor, which threads may fill side by side.
struct Share {
  int index = 0;
  int count = 1;
};

/// Writes the elements of a dense tensor into `storage`, laid out as `geometry_of` says. Gaps are left alone.
/// `file` holds the whole of `spec.file.path` for `Fill::file`.
void fill_dense(const TensorSpec& spec, std::uint64_t seed, std::span<const std::byte> file, std::byte* storage,
                Share share = {});

/// The dense pieces of a sparse tensor: indices and values for COO; row starts, columns and values for CSR.
std::vector<TensorSpec> sparse_pieces(const TensorSpec& spec, std::uint64_t seed);

/// Calls `visit` for each tensor in a value, lists included. It works on const and mutable values.
template <typename ValueType, typename Visit>
void for_each_tensor(ValueType& value, const Visit& visit) {
  if (value.kind == Value::Kind::tensor) visit(value.tensor);
  for (auto& item : value.items) for_each_tensor(item, visit);
}

}  // namespace memprobe
