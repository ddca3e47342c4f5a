#pragma once

// Compiles a function, with all that it calls, once for each width of vector; the loader picks this CPU's.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define MEMPROBE_VECTORISED [[gnu::flatten, gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define MEMPROBE_VECTORISED
#endif
