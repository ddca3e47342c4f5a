// The CUDA driver is loaded at run time, so one build serves machines with and without one.

#include <cuda.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <map>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/text.h"
#include "in_process/kernels/launch.h"
#include "in_process/worker/cuda/gpu.h"

// Calls a function by the name and type that cuda.h gives it, which for many is a macro for a versioned one.
#define MEMPROBE_STRING(name) #name
#define MEMPROBE_CU(name, ...) call(static_cast<decltype(&name)>(nullptr), MEMPROBE_STRING(name), __VA_ARGS__)

namespace memprobe {
namespace {

constexpr std::size_t kPitchedRows = 2;

void* driver_library() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  static const bool is_simulated = library != nullptr && dlsym(library, "memprobe_simulation_options") != nullptr;
  if (is_simulated) throw CannotCheck(Obstacle::no_gpu, "no CUDA driver: libcuda.so.1 is the simulated GPU of fit");
  if (library != nullptr) return library;
  const char* why = dlerror();
  throw CannotCheck(Obstacle::no_gpu,
                    fmt::format("no CUDA driver: {}; install NVIDIA's driver, or start the container with its GPUs",
                                why == nullptr ? "libcuda.so.1 does not load" : why));
}

struct Outcome {
  CUresult code;
  const char* function;

  [[nodiscard]] bool ok() const { return code == CUDA_SUCCESS; }
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::optional<std::string> error() const { return ok() ? std::nullopt : std::optional(text()); }
  void check() const {
    if (!ok()) throw CannotCheck(text());
  }
};

/// A function that an older driver lacks counts as unsupported.
template <typename... Parameters, typename... Arguments>
Outcome call(CUresult (* /*type*/)(Parameters...), const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<CUresult (*)(Parameters...)>(dlsym(driver_library(), name));
  return {function == nullptr ? CUDA_ERROR_NOT_SUPPORTED : function(arguments...), name};
}

std::string Outcome::text() const {
  const char* name = nullptr;
  const bool named = MEMPROBE_CU(cuGetErrorName, code, &name).ok() && name != nullptr;
  const std::string_view plain(function);
  return fmt::format("{} gave {} ({})", plain.substr(0, plain.find("_v")), named ? name : "an error",
                     static_cast<int>(code));
}

int initialise() {
  const Outcome started = MEMPROBE_CU(cuInit, 0U);
  if (started.code == CUDA_ERROR_STUB_LIBRARY) {
    throw CannotCheck(Obstacle::no_gpu,
                      "no CUDA driver: libcuda.so.1 is the CUDA Toolkit's stub, not a driver; take its stubs folder "
                      "out of LD_LIBRARY_PATH, and "
                      "install NVIDIA's driver");
  }
  if (!started.ok() && started.code != CUDA_ERROR_NO_DEVICE)
    throw CannotCheck("the CUDA driver does not start: " + started.text());
  int count = 0;
  if (started.ok()) MEMPROBE_CU(cuDeviceGetCount, &count).check();
  if (count > 0) return count;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  throw CannotCheck(Obstacle::no_gpu, std::string("no CUDA device: the driver sees no GPU") +
                                          (visible == nullptr ? "" : " with CUDA_VISIBLE_DEVICES=" + quote(visible)));
}

CUdevice device_at(int index) {
  CUdevice device = 0;
  MEMPROBE_CU(cuDeviceGet, &device, index).check();
  return device;
}

GpuInfo describe_gpu(int index) {
  const CUdevice device = device_at(index);
  std::array<char, 256> name{};
  MEMPROBE_CU(cuDeviceGetName, name.data(), static_cast<int>(name.size()) - 1, device).check();
  CUuuid id{};
  if (!MEMPROBE_CU(cuDeviceGetUuid, &id, device).ok())
    call(static_cast<decltype(&cuDeviceGetUuid)>(nullptr), "cuDeviceGetUuid", &id, device).check();
  GpuInfo info{index, name.data(), "GPU"};
  for (std::size_t i = 0; i < sizeof id.bytes; ++i) {
    info.uuid +=
        fmt::format("{}{:02x}", i % 2 == 0 && i <= 10 && i != 2 ? "-" : "", static_cast<unsigned char>(id.bytes[i]));
  }
  std::size_t total = 0;
  if (MEMPROBE_CU(cuDeviceTotalMem, &total, device).ok()) info.memory_bytes = total;
  return info;
}

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int index) : index_(index) {
    initialise();
    CUcontext context = nullptr;
    MEMPROBE_CU(cuDevicePrimaryCtxRetain, &context, device_at(index)).check();
    MEMPROBE_CU(cuCtxSetCurrent, context).check();
  }

  [[nodiscard]] int index() const override { return index_; }

  GpuBlock allocate(Allocator allocator, std::size_t size_bytes) override {
    CUdeviceptr address = 0;
    std::size_t pitch = 0;
    void* host = nullptr;
    const Outcome outcome = [&] {
      switch (allocator) {
        case Allocator::pitched: return MEMPROBE_CU(cuMemAllocPitch, &address, &pitch, size_bytes, kPitchedRows, 4U);
        case Allocator::stream_ordered: return MEMPROBE_CU(cuMemAllocAsync, &address, size_bytes, nullptr);
        case Allocator::page_locked: return MEMPROBE_CU(cuMemHostAlloc, &host, size_bytes, 0U);
        default: return MEMPROBE_CU(cuMemAlloc, &address, size_bytes);
      }
    }();
    if (!outcome.ok()) return {.refusal = outcome.text(), .unsupported = outcome.code == CUDA_ERROR_NOT_SUPPORTED};
    return {host != nullptr ? reinterpret_cast<std::uintptr_t>(host) : address, pitch};
  }

  void release(Allocator allocator, std::uint64_t address) override {
    if (allocator == Allocator::page_locked)
      return MEMPROBE_CU(cuMemFreeHost, reinterpret_cast<void*>(address)).check();
    if (allocator == Allocator::stream_ordered) return MEMPROBE_CU(cuMemFreeAsync, address, nullptr).check();
    MEMPROBE_CU(cuMemFree, address).check();
  }

  std::optional<std::string> register_host(std::span<std::byte> memory) override {
    return MEMPROBE_CU(cuMemHostRegister, memory.data(), memory.size(), 0U).error();
  }

  void unregister_host(std::byte* memory) override { MEMPROBE_CU(cuMemHostUnregister, memory).check(); }

  bool is_page_locked(const void* address) override {
    unsigned type = 0;
    const Outcome outcome = MEMPROBE_CU(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                        reinterpret_cast<CUdeviceptr>(address));
    if (outcome.code == CUDA_ERROR_INVALID_VALUE) return false;  // the driver does not know the address
    outcome.check();
    return type == CU_MEMORYTYPE_HOST;
  }

  /// A copy from pageable memory may return once the bytes are staged, hence the wait.
  void copy_to_device(DeviceBlock to, std::span<const std::byte> from) override {
    if (!from.empty()) MEMPROBE_CU(cuMemcpyHtoD, to.address, from.data(), from.size()).check();
    if (const auto error = synchronize()) throw CannotCheck(*error);
  }

  void copy_to_host(std::span<std::byte> to, DeviceBlock from) override {
    if (!to.empty()) MEMPROBE_CU(cuMemcpyDtoH, to.data(), from.address, to.size()).check();
  }

  std::optional<std::string> synchronize() override {
    return call(static_cast<CUresult (*)()>(nullptr), "cuCtxSynchronize").error();
  }

  std::int64_t used_bytes() override {
    std::size_t free = 0;
    std::size_t total = 0;
    MEMPROBE_CU(cuMemGetInfo, &free, &total).check();
    return static_cast<std::int64_t>(total - free);
  }

  void run_proof_kernel(const ProofRequest& request) override {
    void*& kernel = proof_kernels_[{request.tool, request.serial}];
    int error = kernel == nullptr ? kernels::load_proof(request.tool, request.serial, kernel) : 0;
    if (error == 0) error = kernels::run_proof(kernel);
    Outcome{static_cast<CUresult>(error), "the kernel that proves it"}.check();
  }

 private:
  int index_;
  std::map<std::pair<SanitizerTool, std::uint64_t>, void*> proof_kernels_;
};

}  // namespace

GpuList list_gpus() {
  const int count = initialise();
  int version = 0;
  MEMPROBE_CU(cuDriverGetVersion, &version).check();
  GpuList list;
  for (int index = 0; index < count; ++index) {
    GpuInfo& gpu = list.gpus.emplace_back(describe_gpu(index));
    gpu.driver_cuda = fmt::format("{}.{}", version / 1000, version % 1000 / 10);
    gpu.driver = trim(read_file("/sys/module/nvidia/version").value_or("CUDA " + gpu.driver_cuda));
  }
  return list;
}

std::unique_ptr<Gpu> open_gpu(int index) { return std::make_unique<CudaGpu>(index); }

}  // namespace memprobe
