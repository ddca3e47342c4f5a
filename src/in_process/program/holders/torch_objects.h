#pragma once

// Reads LibTorch's tensors, storages and graphs, as its headers lay them out from 1.13 on. Python's own way to them
// would make objects, and run the program's hooks. Each pointer is checked against the class in its table of virtual
// functions before it is followed. All of it belongs inside `faults`.

#include <cstddef>
#include <string_view>

#include "in_process/program/holders/objects.h"

namespace memprobe::guard {

/// The block of a TensorImpl's storage, or 0; and that of a StorageImpl.
std::uintptr_t block_of_tensor(std::uintptr_t tensor);
std::uintptr_t block_of_storage(std::uintptr_t storage);

/// What the elements of a TensorImpl take.
std::int64_t bytes_of_tensor(std::uintptr_t tensor);
/// Of a TensorImpl or a StorageImpl.
std::uint32_t use_count_of(std::uintptr_t object);
/// How far the fields of one of the three kinds reach at least.
std::size_t known_bytes_of(std::uintptr_t object, ObjectKind kind);

/// For those kinds, and for their Python objects.
void visit_torch_references(std::uintptr_t object, ObjectKind kind, ReferenceVisitor visit);
bool is_gradient_of(std::uintptr_t tensor, std::uintptr_t other);

void forget_torch_classes();

}  // namespace memprobe::guard
