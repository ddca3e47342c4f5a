#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "core/text.h"
#include "memprobe/request.h"
#include "runner/library_cache.h"
#include "runner/torch_install.h"

namespace memprobe {

/// One LibTorch and the operator libraries to load with it. Nothing is looked for until a case needs it, and a failure
/// is remembered. Thread-safe. Every function may throw CannotCheck.
class TorchEnvironment {
 public:
  /// An empty `path` stands for the default LibTorch.
  TorchEnvironment(std::string path, Words user_libraries, bool may_install, LibraryCache& cache);

  /// `may_install` allows a download when there is no LibTorch.
  TorchInstall install(bool may_install = true);
  /// Its fields are empty until the LibTorch has been found.
  TorchInstall found();
  /// Throws unless it has CUDA kernels.
  void require_cuda();

  /// From now on, loads the library that memprobe knows for the operator's namespace, if it knows one.
  void include_library_for(const std::string& operator_name, HeapWatch watch);
  [[nodiscard]] bool has_user_libraries() const { return !user_libraries_.empty(); }

  WorkerSetup worker_setup(int threads, HeapWatch watch, std::optional<int> gpu);
  /// The runtime that the instrumented libraries need preloaded.
  std::string asan_runtime();

 private:
  const TorchInstall& find(bool may_install);
  void load();
  [[nodiscard]] Words load_order(bool with_cuda) const;
  void add_library(const std::string& path, bool from_user);
  Words libraries_of_namespace(const std::string& name, HeapWatch watch);

  std::mutex mutex_;
  std::string path_;
  Words user_libraries_;
  bool may_install_;
  std::optional<TorchInstall> install_;
  std::string failure_;
  LibraryCache& cache_;
  std::string adapter_;
  std::vector<Extension> extensions_;
  std::string asan_runtime_;
  std::set<std::string> linked_;  ///< the names of the libraries that the extensions link
  std::string libpython_;
  std::map<bool, Words> load_orders_;  ///< by whether CUDA is wanted
  std::set<std::string> namespaces_;
};

}  // namespace memprobe
