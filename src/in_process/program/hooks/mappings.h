#pragma once

namespace memprobe::guard {

/// Stands for the C library's `syscall` under `--leaks`, since some libraries map memory through that.
long counted_syscall(long number, long first, long second, long third, long fourth, long fifth, long sixth);

}  // namespace memprobe::guard
