#pragma once

// What a tensor is for. These take any address, and know only the tensors that have a site.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

std::optional<Role> role_of(std::uintptr_t block);
/// It keeps a role that comes earlier in the list.
void give_role(std::uintptr_t block, Role role);
void give_role(Counts& counts, std::uintptr_t block, Role role);
/// A tensor is an activation for as long as a graph has saved it more often than released it.
void count_saved(std::uintptr_t block, int times);
void count_used_by_backward(std::uintptr_t block);

}  // namespace memprobe::guard
