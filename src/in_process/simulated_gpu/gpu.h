#pragma once

// A stand-in for NVIDIA's runtime, driver, NVML, cuBLAS, cuDNN and NCCL, on which PyTorch's own allocator runs. Its
// memory is address space, and its kernels do nothing. It answers only within a job of `memprobe fit`.

#include <cstring>

#include "in_process/simulated_gpu/nvidia.h"
#include "memprobe/simulation.h"

// NOLINTBEGIN(cppcoreguidelines-macro-usage): they define functions by the hundred
#define STAND_IN extern "C" [[gnu::visibility("default")]]
/// For a call that has no output but what kernels would write.
#define DOES_NOTHING(name) \
  STAND_IN int name() { return 0; }
#define NOT_SIMULATED(name, status) \
  STAND_IN int name() { return not_simulated(#name, status); }
// NOLINTEND(cppcoreguidelines-macro-usage)

namespace memprobe::gpu {

using Handle = void*;

inline constexpr int kDriverVersion = 13'000;
/// No values are kept beyond this size.
inline constexpr std::size_t kMostBytesOfValues = 4 << 20;
/// The driver gives memory in multiples of this.
inline constexpr std::size_t kGranuleBytes = 2 << 20;

// job.cpp

/// All zero outside a job of `fit`.
const SimulationOptions& options();
SimulationState& state();
/// Makes the result `not-simulated`, even if the job catches the error. Returns `status`.
int not_simulated(const char* call, int status = kNotSupported);

// driver.cpp

/// While it is set, the real cuDNN may look for a device and find none.
extern thread_local bool asks_without_device;

// cublas.cpp

/// cuDNN takes these functions from the real library by `dlsym`. Where they fail, it leaves out the engines that do a
/// convolution as a product of matrices, which a real card takes for most filters of 1x1. Says whether that is mended.
bool stand_in_for_cudnns_cublas();

// card.cpp

int visible_gpus();
int& current_gpu();
/// The version of the job's CUDA runtime, as 13000.
int runtime_version();
int attribute(int number);
void describe_card(char* properties, const PropertiesLayout& layout, int gpu);

// memory.cpp

/// Counts bytes against the card, or refuses them.
bool take_memory(int gpu, std::int64_t bytes);
void give_memory_back(int gpu, std::int64_t bytes);
std::int64_t free_memory(int gpu);
/// Null if there are no addresses left.
void* take_addresses(std::size_t bytes);
void give_addresses_back(void* block);
void drop_pages(void* start, std::size_t bytes);
Status allocate(void** block, std::size_t bytes);
Status release(void* block);
void note_pinned(void* block, std::size_t bytes);
/// Returns its size, or 0.
std::size_t forget_pinned(void* block);
PointerAttributes attributes_of(const void* address);
/// The pitches are the distances from one row to the next.
struct Rows {
  std::size_t count = 1;
  std::size_t to_pitch = 0;
  std::size_t from_pitch = 0;
};
/// Moves only what is small. A read of what no kernel has written is `not-simulated`.
Status copy(void* to, const void* from, std::size_t row_bytes, const Rows& rows = {});
Status fill(void* to, int value, std::size_t bytes);

/// Distinct for each call, and never to be followed.
Handle new_handle();
/// A function of the real library that gets this finds zeros, and so refuses it.
Handle library_handle();

template <typename Target, typename Value>
Status answer(Target* target, Value value) {
  *target = static_cast<Target>(value);
  return kSuccess;
}

}  // namespace memprobe::gpu
