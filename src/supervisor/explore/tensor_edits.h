#pragma once

// Changes to a tensor recipe that keep as much of the rest as still fits.

#include <vector>

#include "memprobe/call.h"

namespace memprobe {

/// Listed values are cut or repeated to fit; `keep_end` cuts at the front instead.
void resize_dimension(TensorSpec& spec, std::size_t dimension, std::int64_t size, bool keep_end = false);
void remove_dimension(TensorSpec& spec, std::size_t dimension);
void insert_dimension(TensorSpec& spec, std::size_t dimension);
void change_dtype(TensorSpec& spec, Dtype dtype);
void change_layout(TensorSpec& spec, Layout layout);

/// A value somewhere in a chain of calls, lists included, with the parameter that it belongs to.
struct Slot {
  const Parameter* parameter;
  Value* value;
  bool in_list;
};
std::vector<Slot> slots_of(std::vector<Call>& calls);
std::vector<TensorSpec*> tensors_of(std::vector<Call>& calls);

/// Gives every dimension of size `from` the size `to`, so that shapes which matched still do.
void resize_everywhere(std::vector<Call>& calls, std::int64_t from, std::int64_t to, bool keep_end = false);

/// Does the same for the integer arguments that repeat a size.
void replace_integers(std::vector<Call>& calls, std::int64_t from, std::int64_t to);

/// Whether every tensor in the calls can be made.
bool can_be_made(std::vector<Call>& calls);

}  // namespace memprobe
