#pragma once

// What a tensor is for. These take any address, and know only the tensors that have a site.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// That of the tensors which a line makes, where PyTorch makes nothing else there.
Role role_at(std::uint32_t python_stack);

std::optional<Role> role_of(std::uintptr_t block);
/// It keeps a role that comes earlier in the list. A mapping may hold many storages, so the end of each counts too.
void give_role(AddressRange storage, Role role);
void give_role(Counts& counts, AddressRange storage, Role role);

/// A tensor is an activation for as long as a graph has saved it more often than released it. A data set is none for
/// the sake of one slice: `is_slice` is asked, with the size of the block.
void count_saved(std::uintptr_t block, bool (*is_slice)(const void* tensor, std::uint64_t bytes), const void* tensor);
void count_released(std::uintptr_t block);

void count_used_by_backward(std::uintptr_t block);

}  // namespace memprobe::guard
