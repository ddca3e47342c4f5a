#pragma once

#include "supervisor/heap/python/objects.h"

namespace memprobe::heap {

/// Visits what an object refers to, and the memory that it has beside its own. Of a type that is not known here, each
/// word of the fixed part is tried.
void visit_python_references(PythonObjects& python, Address object, ObjectKind kind, const Visitor& visit);

/// How many entries a container has; 0 for any other object.
std::uint64_t entries_of(const PythonObjects& python, Address object, ObjectKind kind);

/// The most that a deque or an `lru_cache` may have; 0 where there is no bound.
std::uint64_t most_entries_of(const PythonObjects& python, Address object, ObjectKind kind);

/// For an entry of an `lru_cache` that has a bound.
bool is_key_in_cache(const PythonObjects& python, Address entry, Address target);

Elements elements_of_array(const PythonObjects& python, Address array);

/// One that an instance has itself, or 0.
Address attribute_of(PythonObjects& python, Address object, std::string_view name);

/// Visits the objects in that memory which the collector tracks. Their lists change with every allocation, and a
/// free-threaded Python has none, so it goes by what such an object looks like.
void visit_tracked_objects(PythonObjects& python, Extent memory, const std::function<void(Address, ObjectKind)>& visit);

/// Whether a neighbour of such an object in the collector's list points back to it. Without a GIL, whether a thread
/// owns it or none does.
bool is_in_collectors_list(PythonObjects& python, Address object);

}  // namespace memprobe::heap
