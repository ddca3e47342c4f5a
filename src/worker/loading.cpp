#include "worker/loading.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>

#include "core/errors.h"
#include "core/text.h"
#include "worker/asan_heap.h"
#include "worker/valgrind_heap.h"

namespace memprobe {
namespace {

void* open_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL);
  if (library == nullptr) throw CannotCheck(std::string("cannot load a library: ") + dlerror());
  return library;
}

std::map<std::string, std::uint64_t> kernel_digests(const adapter::Api& api) {
  Words names;
  api.list_operators([](void* found, const char* name) { static_cast<Words*>(found)->emplace_back(name); }, &names);
  std::map<std::string, std::uint64_t> digests;
  for (const std::string& name : names) digests[name] = api.kernel_digest(name.c_str());
  return digests;
}

void load_extension(const Extension& extension, Loaded& loaded) {
  const bool guarded = extension.from_user && loaded.guard != nullptr;
  const bool instrumented = extension.instrumented && loaded.setup.watch == HeapWatch::asan;
  std::map<std::string, std::uint64_t> before;
  if (instrumented) before = kernel_digests(*loaded.adapter);
  if (guarded) loaded.guard->guard_loading(true);
  open_library(extension.path);
  if (guarded) loaded.guard->guard_loading(false);
  if (!instrumented) return;
  for (const auto& [name, digest] : kernel_digests(*loaded.adapter)) {
    if (before[name] != digest) loaded.instrumented_operators.insert(name);
  }
}

}  // namespace

void Loaded::require_watched(const Program& program) const {
  const auto is_instrumented = [&](const Call& call) { return instrumented_operators.contains(call.schema.name); };
  if (setup.watch != HeapWatch::asan || std::any_of(program.calls.begin(), program.calls.end(), is_instrumented))
    return;
  throw CannotCheck(program.calls.at(0).schema.name +
                    " does not come from a library built with -fsanitize=address, so ASan cannot see its accesses");
}

Loaded load(const WorkerSetup& setup) {
  Loaded loaded{.setup = setup};
  if (setup.watch == HeapWatch::guard) {
    loaded.guard = static_cast<const GuardApi*>(dlsym(RTLD_DEFAULT, kGuardSymbol));
    if (loaded.guard == nullptr) throw CannotCheck("the guard heap was not preloaded");
    loaded.heap = &loaded.guard->heap;
  }
  if (setup.watch == HeapWatch::valgrind) loaded.heap = &start_valgrind_heap();
  if (setup.watch == HeapWatch::asan) loaded.heap = &start_asan_heap();
  for (const std::string& path : setup.libraries) open_library(path);
  if (setup.adapter.empty()) return loaded;
  loaded.adapter = static_cast<const adapter::Api*>(dlsym(open_library(setup.adapter), adapter::kSymbol));
  if (loaded.adapter == nullptr) throw CannotCheck(setup.adapter + " is not a memprobe adapter");
  for (const Extension& extension : setup.extensions) load_extension(extension, loaded);
  if (loaded.heap != nullptr) loaded.adapter->use_allocator(loaded.heap->allocate_tensor);
  return loaded;
}

}  // namespace memprobe
