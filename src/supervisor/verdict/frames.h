#pragma once

// Whose code a frame is.

#include <string>

#include "common/base/text.h"
#include "memprobe/finding.h"

namespace memprobe {

/// Whether the frame is plumbing between the caller and a kernel: the dispatcher, its wrappers, autograd's
/// fall-through.
bool is_dispatcher_frame(const Frame& frame);

/// Whether the frame is the C or C++ library's, or an allocator's, rather than the code that called it.
bool is_library_frame(const Frame& frame);

bool is_interpreter_frame(const Frame& frame);
bool is_numpy_frame(const Frame& frame);
bool is_mkl_frame(const Frame& frame);

/// Whether the frame is none of those, and not LibTorch's either: code that does one job, and owns its faults.
bool is_extension_frame(const Frame& frame);

/// Whether it is also not code that LibTorch's headers or Rust put into the user's program, nor a library that LibTorch
/// calls.
bool is_users_native_frame(const Frame& frame);

/// The frame that asked for the memory, or null.
const Frame* allocating_frame(const Stack& stack);
bool is_from_extension(const Stack& allocated_at);

bool is_users_python_frame(const Frame& frame);

/// `train.py:12`, with the file named as given, or `Cell In[3], line 2`.
std::string line_of(const Frame& frame, const std::string& file);

/// That, for the innermost frame that is the user's own; else nothing.
std::string users_line(const Stack& python_stack);

/// The innermost two functions that do the work. It looks past the BLAS routines, loops and lambdas that they ran in,
/// which change with the dtype, the size and the CPU.
Words kernel_of(const Stack& stack);

}  // namespace memprobe
