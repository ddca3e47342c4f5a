// NCCL, for one rank that takes all the others to be like itself.

#include <span>

#include "in_process/simulated_gpu/gpu.h"

namespace memprobe::gpu {
namespace {

constexpr int kNcclSystemError = 2;
constexpr int kNcclInvalidUsage = 5;
/// An allowance, and no measurement: the buffers of the first communicator, and those of each further one.
constexpr std::int64_t kFirstCommunicatorBytes = 512 << 20;
constexpr std::int64_t kFurtherCommunicatorBytes = 256 << 20;
constexpr std::size_t kMostSummedElements = 4096;

enum NcclType : std::uint8_t { kInt32 = 2, kInt64 = 4, kFloat32 = 7, kFloat64 = 8 };

struct Communicator {
  int ranks;
  int rank;
  int gpu;
  std::int64_t bytes;
};

struct UniqueId {
  std::array<char, 128> bytes;
};

std::size_t bytes_of(std::size_t count, int type) {
  constexpr std::array<std::size_t, 12> kSizes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * kSizes.at(static_cast<std::size_t>(type) % kSizes.size());
}

int make_communicator(Communicator** made, int ranks, int rank) {
  static std::atomic<bool> has_one = false;
  const std::int64_t bytes = has_one.exchange(true) ? kFurtherCommunicatorBytes : kFirstCommunicatorBytes;
  memprobe_note_fact(kHasCommunicated);
  if (take_memory(current_gpu(), bytes)) return answer(made, new Communicator{ranks, rank, current_gpu(), bytes});
  memprobe_note_fact(kWasRefused);
  return kNcclSystemError;
}

template <typename Element>
void multiply(void* elements, std::size_t count, int factor) {
  for (Element& one : std::span(static_cast<Element*>(elements), count)) one *= static_cast<Element>(factor);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): these are NVIDIA's names
STAND_IN int ncclGetUniqueId(UniqueId* id) { return answer(id, UniqueId{}); }
STAND_IN int ncclCommInitRank(Communicator** made, int ranks, UniqueId /*id*/, int rank) {
  return make_communicator(made, ranks, rank);
}
STAND_IN int ncclCommInitRankConfig(Communicator** made, int ranks, UniqueId /*id*/, int rank) {
  return make_communicator(made, ranks, rank);
}
STAND_IN int ncclCommCount(const Communicator* group, int* ranks) { return answer(ranks, group->ranks); }
STAND_IN int ncclCommUserRank(const Communicator* group, int* rank) { return answer(rank, group->rank); }
STAND_IN int ncclCommGetAsyncError(const Communicator* /*group*/, int* error) { return answer(error, 0); }

STAND_IN int ncclCommDestroy(const Communicator* group) {
  if (group != nullptr) give_memory_back(group->gpu, group->bytes);
  delete group;
  return kSuccess;
}

STAND_IN int ncclCommAbort(const Communicator* group) { return ncclCommDestroy(group); }

STAND_IN int ncclAllGather(const void* from, char* to, std::size_t count, int type, const Communicator* group) {
  const std::size_t bytes = bytes_of(count, type);
  const auto ranks = static_cast<std::size_t>(group->ranks);
  for (std::size_t rank = 0; rank < ranks && ranks * bytes <= kMostBytesOfValues; ++rank)
    copy(to + rank * bytes, from, bytes);
  return kSuccess;
}

STAND_IN int ncclAllReduce(const void* from, void* to, std::size_t count, int type, int operation,
                           const Communicator* group) {
  constexpr int kSum = 0;
  if (count > kMostSummedElements) return kSuccess;
  copy(to, from, bytes_of(count, type));
  const int factor = operation == kSum ? group->ranks : 1;
  if (type == kInt32) multiply<std::uint32_t>(to, count, factor);
  if (type == kInt64) multiply<std::uint64_t>(to, count, factor);
  if (type == kFloat32) multiply<float>(to, count, factor);
  if (type == kFloat64) multiply<double>(to, count, factor);
  return kSuccess;
}

DOES_NOTHING(ncclGroupStart)
DOES_NOTHING(ncclGroupEnd)
DOES_NOTHING(ncclCommFinalize)
DOES_NOTHING(ncclBcast)
DOES_NOTHING(ncclBroadcast)
DOES_NOTHING(ncclReduce)
DOES_NOTHING(ncclReduceScatter)
DOES_NOTHING(ncclAlltoAll)
DOES_NOTHING(ncclRedOpDestroy)
STAND_IN int ncclRedOpCreatePreMulSum(int* operation) { return answer(operation, 5); }
// Ranks that send to each other do different work, as the stages of a pipeline do.
NOT_SIMULATED(ncclSend, kNcclInvalidUsage)
NOT_SIMULATED(ncclRecv, kNcclInvalidUsage)
NOT_SIMULATED(ncclCommInitAll, kNcclInvalidUsage)
NOT_SIMULATED(ncclCommInitRankScalable, kNcclInvalidUsage)
NOT_SIMULATED(ncclCommSplit, kNcclInvalidUsage)
NOT_SIMULATED(ncclCommShrink, kNcclInvalidUsage)
NOT_SIMULATED(ncclCommRegister, kNcclInvalidUsage)
NOT_SIMULATED(ncclCommWindowRegister, kNcclInvalidUsage)
NOT_SIMULATED(ncclMemAlloc, kNcclInvalidUsage)
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

}  // namespace memprobe::gpu
