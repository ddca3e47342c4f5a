#pragma once

// The interface of the preloaded guard heap. A program that carries it finds it with dlsym(kGuardSymbol).

#include <cstddef>
#include <cstdint>

#include "memprobe/fault.h"

namespace memprobe {

enum class Placement : std::uint8_t { against_next_page, against_previous_page };

/// Which malloc blocks give up their alignment, to end on the last byte of a page.
enum class Squeeze : std::uint8_t { none, plain_blocks, aligned_blocks_too };

/// Bytes to put beside aligned tensors in place of the canary. Output that changes with them was computed from them.
struct PaddingMark {
  unsigned char byte = 0;  ///< 0 marks nothing
  int tensor = -1;         ///< which of the run's tensors that have padding, counted from 0; -1 for all
};

struct GuardRun {
  Placement placement = Placement::against_next_page;
  unsigned char fill = 0;
  bool trace = false;
  std::size_t tensor_alignment_bytes = 1;
  std::uint64_t max_live_bytes = UINT64_MAX;
  Squeeze squeeze = Squeeze::none;
  std::uint64_t spared_serial = 0;  ///< under ASan, a tensor that gets room for its overrun
  PaddingMark mark;
};

struct GuardStats {
  std::uint64_t guarded_blocks = 0;
  std::uint64_t canary_blocks = 0;
  std::uint64_t reused_slots = 0;  ///< freed blocks whose addresses were handed out again within the run
  std::uint64_t surviving_blocks = 0;
  std::uint64_t surviving_squeezed_blocks = 0;
  Squeeze slack_needs = Squeeze::none;  ///< to leave none after any guarded block
  int padded_tensors = 0;
  BlockRecord marked_tensor;  ///< the last one that got the run's `mark`
};

/// A live block in the ledger.
struct LedgerBlock {
  std::uint64_t size_bytes = 0;
  std::uint64_t caller = 0;
  const RawStack* stack = nullptr;  ///< set when it was allocated while tracing; equal stacks share one object
  const char* argument = nullptr;
  bool tensor = false;
  std::uint64_t address = 0;
};

/// What running an operator needs of whichever heap watches it: the guard heap, valgrind's or ASan's.
struct HeapApi {
  /// From here to `end_run`, tensor storage is watched. False when no address space could be reserved.
  bool (*begin_run)(const GuardRun&);
  bool (*in_run)();
  /// Within a run, tells when the operator starts and ends. In between, the malloc family and `operator new` are
  /// watched too, on every thread.
  void (*operator_runs)(bool on);
  /// Checks the canaries of the blocks still alive, and ends the quarantine of the freed ones.
  GuardStats (*end_run)();

  /// Tensor storage, released with free(). Outside a run it is the platform's, aligned as LibTorch aligns it.
  void* (*allocate_tensor)(std::size_t size_bytes);
  /// Names the blocks that this thread allocates from now on. The text must outlive them; null ends the naming.
  void (*set_argument)(const char* name);
  /// The size of the last allocation that was refused, or 0. `begin_run` and `begin_ledger` reset it.
  std::uint64_t (*refused_bytes)();
  /// What a fault record would call the block that starts there, or 0.
  std::uint64_t (*serial_of)(const void* block);
};

/// One way to get a block and to give it back.
struct BlockSource {
  const char* name = nullptr;
  void* (*allocate)(void* context, std::size_t size_bytes) = nullptr;
  void (*release)(void* context, void* block) = nullptr;
  void* context = nullptr;
};

/// How a detector failed its proof.
struct ProofFailure {
  const char* what = nullptr;    ///< null when it caught every planted fault
  const char* source = nullptr;  ///< of the block, if there was one
};

struct GuardApi {
  HeapApi heap;
  /// Installs the fault handler. It sends each fault to the socket as a FaultRecord, and waits for one byte in answer.
  void (*report_faults_to)(int socket);
  /// Plants faults in blocks from malloc, `operator new` and `tensors`, which may be null. They are not reported.
  ProofFailure (*prove)(const BlockSource* tensors);
  /// While on, the tables that newly loaded libraries allocate for themselves are guarded.
  void (*guard_loading)(bool on);
  /// From here on, only the malloc blocks of these callers are guarded.
  void (*guard_only)(bool (*is_guarded)(const void* caller));

  /// From here on, for the rest of the process, every allocation and free is counted.
  void (*begin_ledger)(std::uint64_t max_live_bytes);
  void (*trace_ledger)(bool on);
  std::int64_t (*live_bytes)();
  /// Address space that the ledger itself takes up.
  std::uint64_t (*ledger_overhead_bytes)();
  /// What `visit` allocates is not counted.
  void (*visit_ledger)(void (*visit)(void* context, const LedgerBlock&), void* context);
  /// The malloc that serves the blocks which are not guarded.
  const void* (*platform_malloc)();
};

inline constexpr const char* kGuardSymbol = "memprobe_guard_api";

}  // namespace memprobe
