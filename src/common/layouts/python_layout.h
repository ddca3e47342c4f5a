#pragma once

// Where each version of CPython keeps its fields, in bytes, on a 64-bit system. tests/e2e/test_layouts.py checks every
// number against the headers of that version.

#include <array>
#include <cstddef>
#include <optional>

namespace memprobe {

/// The offset of a field that a version does not have.
inline constexpr int kNone = -1;

struct PythonLayout {
  int minor_version;
  // Any object. Without a GIL, `ob_refcnt` is the count of its own thread.
  int ob_type, ob_size, ob_refcnt, ob_ref_shared, ob_gc_bits;
  // A type.
  int tp_name, tp_basicsize, tp_itemsize, tp_flags, tp_weaklistoffset, tp_members, tp_base, tp_dict, tp_dictoffset,
      tp_mro, tp_finalize, ht_cached_keys;
  // Built-in objects.
  int list_items, tuple_items, set_used, set_mask, set_table, bytes_data, bytearray_data, func_code, func_globals,
      func_builtins, wr_callback;
  // A string. Its state has the width of a character from `str_kind_bit` on, and then the flags compact and ascii.
  int str_state, str_kind_bit, str_ascii_data, str_compact_data;
  // A dict, its keys and its values. An instance's managed dict lies that far before the instance.
  int ma_keys, ma_values, dk_size, dk_log2_index_bytes, dk_kind, dk_usable, dk_nentries, dk_indices, dv_capacity,
      dv_valid, dv_values, managed_dict_before;
  // Code. From 3.11 on, `co_varnames` is `co_localsplusnames`, which has cells and free variables too.
  int co_filename, co_name, co_firstlineno, co_consts, co_names, co_stacksize, co_linetable, co_varnames, co_cellvars,
      co_freevars, co_localspluskinds, co_code_adaptive, co_tlbc;
  // A thread's state. In two versions `ts_frame` leads to a `_PyCFrame` first.
  int ts_prev, ts_next, ts_interp, ts_frame, cframe_frame, exc_info, exc_value;
  // A frame, which up to 3.10 is an object. Later, a frame object points to one, and a generator contains one.
  int f_code, f_function, f_previous, f_globals, f_locals, f_instruction, f_tlbc_index, f_stack_top, f_owner,
      f_localsplus, fo_back, fo_frame, gi_iframe, gi_frame_state, frame_executing;

  [[nodiscard]] constexpr bool is_free_threaded() const { return ob_ref_shared != kNone; }
  [[nodiscard]] constexpr bool frames_are_objects() const { return fo_frame == kNone; }
  /// `sizeof(PyObject)`.
  [[nodiscard]] constexpr int header_bytes() const { return ob_size; }
};

inline constexpr std::size_t kPythonBuilds = 10;
inline constexpr int kNewestPython = 15;

constexpr PythonLayout python_layout_in(std::size_t column) {
  const auto at = [column](std::array<int, kPythonBuilds> row) { return row.at(column); };
  // clang-format off
  return {
      //                             3.8    3.9   3.10   3.11   3.12   3.13   3.14   3.15  3.13t  3.14t
      .minor_version =       at({    8,     9,    10,    11,    12,    13,    14,    15,    13,    14}),
      .ob_type =             at({    8,     8,     8,     8,     8,     8,     8,     8,    24,    24}),
      .ob_size =             at({   16,    16,    16,    16,    16,    16,    16,    16,    32,    32}),
      .ob_refcnt =           at({    0,     0,     0,     0,     0,     0,     0,     0,    12,    12}),
      .ob_ref_shared =       at({kNone, kNone, kNone, kNone, kNone, kNone, kNone, kNone,    16,    16}),
      .ob_gc_bits =          at({kNone, kNone, kNone, kNone, kNone, kNone, kNone, kNone,    11,    11}),
      .tp_name =             at({   24,    24,    24,    24,    24,    24,    24,    24,    40,    40}),
      .tp_basicsize =        at({   32,    32,    32,    32,    32,    32,    32,    32,    48,    48}),
      .tp_itemsize =         at({   40,    40,    40,    40,    40,    40,    40,    40,    56,    56}),
      .tp_flags =            at({  168,   168,   168,   168,   168,   168,   168,   168,   184,   184}),
      .tp_weaklistoffset =   at({  208,   208,   208,   208,   208,   208,   208,   208,   224,   224}),
      .tp_members =          at({  240,   240,   240,   240,   240,   240,   240,   240,   256,   256}),
      .tp_base =             at({  256,   256,   256,   256,   256,   256,   256,   256,   272,   272}),
      .tp_dict =             at({  264,   264,   264,   264,   264,   264,   264,   264,   280,   280}),
      .tp_dictoffset =       at({  288,   288,   288,   288,   288,   288,   288,   288,   304,   304}),
      .tp_mro =              at({  344,   344,   344,   344,   344,   344,   344,   344,   360,   360}),
      .tp_finalize =         at({  392,   392,   392,   392,   392,   392,   392,   392,   408,   408}),
      .ht_cached_keys =      at({  872,   864,   872,   872,   880,   880,   880,   888,   896,   896}),
      .list_items =          at({   24,    24,    24,    24,    24,    24,    24,    24,    40,    40}),
      .tuple_items =         at({   24,    24,    24,    24,    24,    24,    32,    32,    40,    48}),
      .set_used =            at({   24,    24,    24,    24,    24,    24,    24,    24,    40,    40}),
      .set_mask =            at({   32,    32,    32,    32,    32,    32,    32,    32,    48,    48}),
      .set_table =           at({   40,    40,    40,    40,    40,    40,    40,    40,    56,    56}),
      .bytes_data =          at({   32,    32,    32,    32,    32,    32,    32,    32,    48,    48}),
      .bytearray_data =      at({   40,    40,    40,    40,    40,    40,    40,    40,    56,    56}),
      .func_code =           at({   16,    16,    48,    48,    48,    48,    48,    48,    64,    64}),
      .func_globals =        at({   24,    24,    16,    16,    16,    16,    16,    16,    32,    32}),
      .func_builtins =       at({kNone, kNone,    24,    24,    24,    24,    24,    24,    40,    40}),
      .wr_callback =         at({   24,    24,    24,    24,    24,    24,    24,    24,    40,    40}),
      .str_state =           at({   32,    32,    32,    32,    32,    32,    32,    32,    48,    48}),
      .str_kind_bit =        at({    2,     2,     2,     2,     2,     2,     2,     2,     2,     8}),
      .str_ascii_data =      at({   48,    48,    48,    48,    40,    40,    40,    40,    56,    56}),
      .str_compact_data =    at({   72,    72,    72,    72,    56,    56,    56,    56,    72,    72}),
      .ma_keys =             at({   32,    32,    32,    32,    32,    32,    32,    32,    48,    48}),
      .ma_values =           at({   40,    40,    40,    40,    40,    40,    40,    40,    56,    56}),
      .dk_size =             at({    8,     8,     8, kNone, kNone, kNone, kNone, kNone, kNone, kNone}),
      .dk_log2_index_bytes = at({kNone, kNone, kNone,     9,     9,     9,     9,     9,     9,     9}),
      .dk_kind =             at({kNone, kNone, kNone,    10,    10,    10,    10,    10,    10,    10}),
      .dk_usable =           at({   24,    24,    24,    16,    16,    16,    16,    16,    16,    16}),
      .dk_nentries =         at({   32,    32,    32,    24,    24,    24,    24,    24,    24,    24}),
      .dk_indices =          at({   40,    40,    40,    32,    32,    32,    32,    32,    32,    32}),
      .dv_capacity =         at({kNone, kNone, kNone, kNone, kNone,     0,     0,     0,     0,     0}),
      .dv_valid =            at({kNone, kNone, kNone, kNone, kNone,     3,     3,     3,     3,     3}),
      .dv_values =           at({    0,     0,     0,     0,     0,     8,     8,     8,     8,     8}),
      .managed_dict_before = at({kNone, kNone, kNone,    24,    24,    24,    24,    24,     8,     8}),
      .co_filename =         at({  104,   104,   104,   112,   112,   112,   112,   112,   128,   128}),
      .co_name =             at({  112,   112,   112,   120,   120,   120,   120,   120,   136,   136}),
      .co_firstlineno =      at({   40,    40,    40,    72,    68,    68,    68,    68,    84,    84}),
      .co_consts =           at({   56,    56,    56,    24,    24,    24,    24,    24,    40,    40}),
      .co_names =            at({   64,    64,    64,    32,    32,    32,    32,    32,    48,    48}),
      .co_stacksize =        at({   32,    32,    32,    68,    64,    64,    64,    64,    80,    80}),
      .co_linetable =        at({  120,   120,   120,   136,   136,   136,   136,   136,   152,   152}),
      .co_varnames =         at({   72,    72,    72,    96,    96,    96,    96,    96,   112,   112}),
      .co_cellvars =         at({   88,    88,    88, kNone, kNone, kNone, kNone, kNone, kNone, kNone}),
      .co_freevars =         at({   80,    80,    80, kNone, kNone, kNone, kNone, kNone, kNone, kNone}),
      .co_localspluskinds =  at({kNone, kNone, kNone,   104,   104,   104,   104,   104,   120,   120}),
      .co_code_adaptive =    at({kNone, kNone, kNone,   184,   192,   200,   208,   208,   216,   232}),
      .co_tlbc =             at({kNone, kNone, kNone, kNone, kNone, kNone, kNone, kNone, kNone,   224}),
      .ts_prev =             at({    0,     0,     0,     0,     0,     0,     0,     0,     0,     0}),
      .ts_next =             at({    8,     8,     8,     8,     8,     8,     8,     8,     8,     8}),
      .ts_interp =           at({   16,    16,    16,    16,    16,    16,    16,    16,    16,    16}),
      .ts_frame =            at({   24,    24,    24,    56,    56,    72,    72,    72,    72,    72}),
      .cframe_frame =        at({kNone, kNone, kNone,     8,     0, kNone, kNone, kNone, kNone, kNone}),
      .exc_info =            at({  144,   144,   144,   120,   104,   120,   120,   144,   120,   120}),
      .exc_value =           at({    8,     8,     8,     0,     0,     0,     0,     0,     0,     0}),
      .f_code =              at({   32,    32,    32,    32,     0,     0,     0,     0,     0,     0}),
      .f_function =          at({kNone, kNone, kNone,     0,    16,    16,    16,    16,    16,    16}),
      .f_previous =          at({   24,    24,    24,    48,     8,     8,     8,     8,     8,     8}),
      .f_globals =           at({   48,    48,    48,     8,    24,    24,    24,    24,    24,    24}),
      .f_locals =            at({   56,    56,    56,    24,    40,    40,    40,    40,    40,    40}),
      .f_instruction =       at({  104,   104,    96,    56,    56,    56,    56,    56,    56,    56}),
      .f_tlbc_index =        at({kNone, kNone, kNone, kNone, kNone, kNone, kNone, kNone, kNone,    72}),
      .f_stack_top =         at({   72,    72,    80,    64,    64,    64,    64,    64,    64,    64}),
      .f_owner =             at({kNone, kNone, kNone,    69,    70,    70,    74,    74,    70,    78}),
      .f_localsplus =        at({  360,   360,   352,    72,    72,    72,    80,    80,    72,    80}),
      .fo_back =             at({   24,    24,    24,    16,    16,    16,    16,    16,    32,    32}),
      .fo_frame =            at({kNone, kNone, kNone,    24,    24,    24,    24,    24,    40,    40}),
      .gi_iframe =           at({kNone, kNone, kNone,    80,    72,    72,    72,    72,    88,    88}),
      .gi_frame_state =      at({kNone, kNone, kNone,    75,    67,    67,    67,    67,    83,    83}),
      .frame_executing =     at({kNone, kNone, kNone,     0,     0,     0,     0,     4,     0,     0}),
  };
  // clang-format on
}

constexpr std::optional<PythonLayout> python_layout(int minor_version, bool is_free_threaded) {
  for (std::size_t column = 0; column < kPythonBuilds; ++column) {
    const PythonLayout layout = python_layout_in(column);
    if (layout.minor_version == minor_version && layout.is_free_threaded() == is_free_threaded) return layout;
  }
  return std::nullopt;
}

}  // namespace memprobe
