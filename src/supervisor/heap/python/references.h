#pragma once

#include "supervisor/heap/python/objects.h"

namespace memprobe::heap {

/// Visits what an object refers to, and the memory that it has beside its own. Of a type that is not known here, each
/// word of the fixed part is tried.
void visit_python_references(PythonObjects& python, Address object, ObjectKind kind, const Visitor& visit);

/// How many entries a container has; 0 for any other object.
std::uint64_t entries_of(const PythonObjects& python, Address object, ObjectKind kind);

/// Visits the objects in that memory which the collector tracks. Their lists change with every allocation, and a
/// free-threaded Python has none, so it goes by what such an object looks like.
void visit_tracked_objects(PythonObjects& python, Extent memory, const std::function<void(Address, ObjectKind)>& visit);

}  // namespace memprobe::heap
