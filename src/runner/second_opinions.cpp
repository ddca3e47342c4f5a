#include "runner/second_opinions.h"

#include <sys/utsname.h>

#include "core/errors.h"
#include "runner/library_cache.h"

namespace memprobe {

Words valgrind_command(const std::string& log_folder) {
  if (!find_program("valgrind")) throw CannotCheck("valgrind is not on the PATH; install it, or leave --sanitizer out");

  // VALGRIND_OPTS and .valgrindrc could silence it. The worker's private `operator new` must keep calling malloc, or
  // valgrind would replace only some of its forms. A red zone of 128 bytes keeps an overrun with its own block.
  return {"valgrind",
          "--command-line-only=yes",
          "--tool=memcheck",
          "--quiet",
          "--xml=yes",
          "--xml-file=" + replaced(log_folder, "%", "%%") + "/%p.xml",
          "--leak-check=no",
          "--show-leak-kinds=none",
          "--error-limit=no",
          "--num-callers=40",
          "--read-inline-info=no",
          "--redzone-size=128",
          "--soname-synonyms=somalloc=nouserintercepts",
          "--fair-sched=try",
          "--vgdb=no"};
}

std::string find_asan_runtime(const Words& linked) {
  utsname system{};
  uname(&system);
  Words names{std::string("libclang_rt.asan-") + system.machine + ".so", "libclang_rt.asan.so", "libasan.so"};
  for (const std::string& name : linked) {
    if (name.starts_with("libasan.so") || name.starts_with("libclang_rt.asan")) names = {name};
  }
  for (const std::string& name : names) {
    for (Words command : {compiler_command(), Words{"clang"}}) {
      if (command.empty() || !find_program(command[0])) continue;
      command.push_back("-print-file-name=" + name);
      const fs::path path = trim(run_to_end({.arguments = command}, 60).output);
      std::error_code ignored;
      if (path.is_absolute() && fs::exists(path, ignored)) return path;
    }
  }
  return names.back();  // for the loader to find
}

void add_asan(WorkerSpec& spec, const std::string& runtime) {
  // ASan binds the C++ runtime's functions when it starts, so LibTorch's first library comes along to bring that.
  spec.preloads.insert(spec.preloads.end(), {runtime, spec.setup.libraries.at(0)});
  // LibTorch is not instrumented, so the checks that need every library to be are off.
  std::string options =
      "verify_asan_link_order=0:detect_leaks=0:detect_odr_violation=0:detect_container_overflow=0:"
      "new_delete_type_mismatch=0:allocator_may_return_null=1:symbolize=0:halt_on_error=0:suppress_equal_pcs=0:"
      "detect_stack_use_after_return=1:redzone=128:handle_segv=0:handle_sigbus=0:handle_sigfpe=0:use_sigaltstack=0";
  // While leaks are counted, the quarantine would look like growing mappings.
  if (spec.setup.watch == HeapWatch::guard) options += ":quarantine_size_mb=0:thread_local_quarantine_size_kb=0";
  spec.environment["ASAN_OPTIONS"] = options;
  spec.fixed_addresses = true;
}

}  // namespace memprobe
