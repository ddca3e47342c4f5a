#include "in_process/worker/loading.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "common/base/errors.h"
#include "common/base/text.h"
#include "in_process/worker/libtorch.h"

namespace memprobe {
namespace {

/// Whether the loader misses a symbol or a library that belongs to PyTorch.
bool misses_part_of_torch(const std::string& complaint) {
  const auto symbol = complaint.find("undefined symbol: ");
  if (symbol == std::string::npos) return complaint.starts_with("libtorch") || complaint.starts_with("libc10");
  const Words marks{"3c10", "N2at", "NK2at", "5torch", "6caffe2", "aoti_torch_", " torch_"};
  return std::any_of(marks.begin(), marks.end(),
                     [&](const std::string& mark) { return complaint.find(mark, symbol) != std::string::npos; });
}

std::map<std::string, std::uint64_t> kernel_digests(const LibTorch& torch) {
  std::map<std::string, std::uint64_t> digests;
  for (const std::string& name : torch.operator_names())
    digests[name] = stable_hash(torch.api().kernels_of(name.c_str()));
  return digests;
}

/// Python opens an extension with all its symbols resolved at once, and offers them to no other library. So where the
/// extension and LibTorch both define a function, the extension calls its own.
class ExtensionLoader {
 public:
  explicit ExtensionLoader(Loaded& loaded) : loaded_(loaded), setup_(loaded.setup), torch_(*loaded.adapter) {}

  void load_all() {
    std::vector<const Extension*> unlinked;
    for (const Extension& extension : setup_.extensions) {
      if (!load(extension, RTLD_LOCAL).empty()) unlinked.push_back(&extension);
    }
    if (unlinked.empty()) return;
    // A library that does not link what it uses needs that to be global. The others are bound by now, and stay so.
    for (const Library& library : setup_.libraries) make_global(library.path);
    for (const Extension& extension : setup_.extensions) make_global(extension.path);
    for (const Extension* extension : unlinked) {
      if (const std::string complaint = load(*extension, RTLD_GLOBAL); !complaint.empty())
        refuse(*extension, complaint);
    }
  }

 private:
  static void make_global(const std::string& path) { dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL); }

  /// Returns the loader's complaint, if it has one.
  std::string load(const Extension& extension, int scope) {
    const bool guarded = extension.from_user && loaded_.heap.guard != nullptr;
    const bool instrumented = extension.instrumented && loaded_.heap.needs_instrumentation;
    auto digests = instrumented ? kernel_digests(torch_) : std::map<std::string, std::uint64_t>();
    const Words names = extension.from_user ? torch_.operator_names() : Words();
    if (guarded) loaded_.heap.guard->guard_loading(true);
    const bool opened = dlopen(extension.path.c_str(), RTLD_NOW | scope) != nullptr;
    if (guarded) loaded_.heap.guard->guard_loading(false);
    if (!opened) return dlerror();
    if (extension.from_user) note_new_operators({names.begin(), names.end()});
    if (!instrumented) return "";
    for (const auto& [name, digest] : kernel_digests(torch_)) {
      if (digests[name] != digest) loaded_.instrumented_operators.insert(name);
    }
    return "";
  }

  void note_new_operators(const std::unordered_set<std::string_view>& before) {
    for (const std::string& name : torch_.operator_names()) {
      if (!before.contains(name)) loaded_.user_operators.push_back(name);
    }
  }

  [[noreturn]] void refuse(const Extension& extension, const std::string& complaint) const {
    const Obstacle obstacle = extension.from_user ? Obstacle::failed : Obstacle::broken_torch;
    if (!misses_part_of_torch(complaint))
      throw CannotCheck(obstacle, "cannot load " + quote(extension.path) + ": " + complaint);
    throw CannotCheck(obstacle, quote(extension.path) + " was built for another PyTorch than " + setup_.torch_version +
                                    ", or for another C++ ABI; build it again, or give --torch the one that it was "
                                    "built for. The loader says: " +
                                    complaint);
  }

  Loaded& loaded_;
  const WorkerSetup& setup_;
  LibTorch torch_;
};

}  // namespace

Words Loaded::idle_libraries() const {
  if (!user_operators.empty()) return {};
  Words idle;
  for (const Extension& extension : setup.extensions) {
    if (extension.from_user && extension.registers_kernels) return {};
    if (extension.from_user) idle.push_back(extension.path);
  }
  return idle;
}

std::vector<ListedOperator> Loaded::list_operators() const {
  const LibTorch torch(*adapter);
  const std::unordered_set<std::string_view> own(user_operators.begin(), user_operators.end());
  Words names = torch.operator_names();
  std::sort(names.begin(), names.end());
  std::vector<ListedOperator> listed;
  for (const std::string& name : names) {
    if (auto schema = torch.describe(name).schema)
      listed.push_back({std::move(*schema), torch.backends_of(name), own.contains(name)});
  }
  return listed;
}

void Loaded::require_watched(const Program& program) const {
  const auto is_instrumented = [&](const Call& call) { return instrumented_operators.contains(call.schema.name); };
  if (!heap.needs_instrumentation || std::any_of(program.calls.begin(), program.calls.end(), is_instrumented)) return;
  throw CannotCheck(Obstacle::detector_failed,
                    program.calls.at(0).schema.name +
                        " does not come from a library built with -fsanitize=address, so ASan cannot see its accesses");
}

Loaded load(const WorkerSetup& setup) {
  Loaded loaded{setup, start_heap(setup.watch)};
  for (const Library& library : setup.libraries) {
    if (dlopen(library.path.c_str(), RTLD_LAZY | (library.global ? RTLD_GLOBAL : RTLD_LOCAL)) == nullptr)
      throw CannotCheck(Obstacle::broken_torch, "torch " + setup.torch_version + " is broken: " + quote(library.path) +
                                                    " does not load: " + dlerror());
  }
  if (setup.adapter.empty()) return loaded;
  void* adapter = dlopen(setup.adapter.c_str(), RTLD_LAZY);
  if (adapter == nullptr) throw CannotCheck(std::string("cannot load the adapter: ") + dlerror());
  loaded.adapter = static_cast<const adapter::Api*>(dlsym(adapter, adapter::kSymbol));
  if (loaded.adapter == nullptr) throw CannotCheck(setup.adapter + " is not a memprobe adapter");
  ExtensionLoader(loaded).load_all();
  if (loaded.heap.api != nullptr) loaded.adapter->use_allocator(loaded.heap.api->allocate_tensor);
  return loaded;
}

}  // namespace memprobe
