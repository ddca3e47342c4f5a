// The library that `run --device cuda` preloads. In each process that takes device memory, it shows compute-sanitizer
// a planted fault. The supervisor then looks for that in the log.

#include <cerrno>
#include <cstdio>

#include "in_process/kernels/launch.h"
#include "in_process/program/device/hooks.h"
#include "in_process/program/runtime/environment.h"
#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/state_file.h"

namespace memprobe::guard {
namespace {

constinit std::atomic<bool> sanitizer_proven = false;
constinit std::atomic<bool> torch_named = false;

void fail_proof(const char* what, int error) {
  if (program->failed_proofs++ == 0)
    std::snprintf(program->proof_failure.data(), program->proof_failure.size(), "%s (CUDA error %d)", what, error);
}

/// The variable is set here too, for a process whose parent cleared its environment.
[[gnu::constructor]] void start_under_sanitizer() {
  const SavedErrno saved_errno;
  next();
  settings = map_settings();
  program = map_state(settings);
  if (program != nullptr) setenv(kNoCachingVariable, "1", 1);
}

}  // namespace

void on_device_allocation(const void* caller) {
  if (Dl_info found{};
      !torch_named && dladdr(caller, &found) != 0 && std::strstr(found.dli_fname, "libc10") != nullptr) {
    torch_named = true;
    if (program->torch_library[0] == 0) set_text(program->torch_library, found.dli_fname);
  }
  if (sanitizer_proven.exchange(true)) return;
  void* kernel = nullptr;
  int error = kernels::load_proof(settings->options.tool, program->watched_processes++, kernel);
  if (error == 0) error = kernels::run_proof(kernel);
  if (error != 0) return fail_proof("the kernel that proves it could not be run", error);
  if (const int left = kernels::call_driver("cuCtxSynchronize"))
    fail_proof("the context did not survive the planted fault", left);
}

/// Some versions of PyTorch keep a cache for scratch space whatever the variable says. That is not the program's doing.
void on_cached_device_tensor(const void* /*block*/, std::int64_t bytes, DeviceUse use) {
  if (bytes > 0 && use.is_cuda() && !torch_caching_is_off()) ++program->cached_device_tensors;
}

// Nothing is counted here.
void on_device_refusal(std::int64_t /*bytes*/, DeviceUse /*use*/) {}
void on_pinned_block(const void* /*block*/, std::size_t /*bytes*/) {}
void on_registered_block(const void* /*block*/) {}
void on_resized_device_storage() {}
void on_unpinned_block(const void* /*block*/) {}

/// Without its cache, LibTorch aborts at the first tensor that it frees after a device-side assert. Only memcheck's log
/// would tell that from a crash.
// NOLINTNEXTLINE(readability-identifier-naming): the runtime's name
extern "C" [[gnu::visibility("default")]] int cudaFree(void* block) {
  constexpr int kNoDevice = 100;
  constexpr int kAssertFailed = 710;
  const auto release = reinterpret_cast<int (*)(void*)>(runtime_function(__func__, __builtin_return_address(0)));
  const int error = release == nullptr ? kNoDevice : release(block);
  if (error == kAssertFailed && program != nullptr) ++program->device_asserts;
  return error;
}

}  // namespace memprobe::guard
