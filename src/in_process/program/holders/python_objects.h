#pragma once

// Reads Python's objects. All of it needs the GIL, and belongs inside `faults`.

#include <string_view>

#include "in_process/guard/address_space.h"
#include "in_process/program/holders/objects.h"
#include "in_process/program/runtime/python.h"

namespace memprobe::guard {

/// None of these runs bytecode.
struct ObjectApi {
  std::uintptr_t (*modules)();
  int (*next_entry)(std::uintptr_t, std::ptrdiff_t*, std::uintptr_t*, std::uintptr_t*);
  std::uintptr_t* (*dict_place)(std::uintptr_t);  ///< it makes the dict, where the attributes lie in the object
  long long (*number_in)(std::uintptr_t, int*);
  PyObject* (*build)(const char*, ...);
};

inline constinit ObjectApi object_api{};

/// Says whether this Python's objects can be read. It takes the loader's lock, so it is for start-up.
bool learn_python_objects();
/// A type may be gone by the next walk.
void forget_python_types();

/// Between these no collection starts, and none comes sooner for the objects that are made meanwhile.
void pause_collector();
void resume_collector();

/// It takes any address.
bool is_python_object(std::uintptr_t address);

ObjectKind kind_of_object(std::uintptr_t object);
std::string_view type_name_of(std::uintptr_t object);
bool is_of_class_statement(std::uintptr_t object);
bool is_iterator(std::uintptr_t object);
/// For an object of a type that the collector knows.
bool is_tracked(std::uintptr_t object);
std::uint32_t reference_count_of(std::uintptr_t object);

/// The object with what lies before it; and the bytes of its fixed fields.
AddressRange extent_of(std::uintptr_t object);
std::size_t fixed_bytes_of(std::uintptr_t object);

void visit_python_references(std::uintptr_t object, ObjectKind kind, ReferenceVisitor visit);
/// All that the collector would look at.
void visit_tracked_objects(ReferenceVisitor visit);

/// The name of the slot or C field that holds the value, or nothing.
std::string_view member_holding(std::uintptr_t object, std::uintptr_t value);

/// Of a dict; 0 if it has no such value.
std::uintptr_t key_holding(std::uintptr_t dict, std::uintptr_t value);

struct ArrayData {
  std::uintptr_t data;
  std::uintptr_t base;
  std::int64_t bytes;
  bool holds_objects;
};

ArrayData data_of_array(std::uintptr_t array);

}  // namespace memprobe::guard
