#include "in_process/guard/proof.h"

#include "common/base/cxx_runtime.h"

namespace memprobe {
namespace {

/// Looked up by name, since the program that holds this code may have a private C++ runtime.
struct RuntimeFunctions {
  void* allocate;
  void* release;
};

BlockSource source_of(const char* name, RuntimeFunctions& functions) {
  return {
      name,
      [](void* context, std::size_t size_bytes) {
        return reinterpret_cast<void* (*)(std::size_t)>(static_cast<RuntimeFunctions*>(context)->allocate)(size_bytes);
      },
      [](void* context, void* block) {
        reinterpret_cast<void (*)(void*)>(static_cast<RuntimeFunctions*>(context)->release)(block);
      },
      &functions};
}

}  // namespace

std::array<BlockSource, 2> runtime_sources() {
  static constinit std::array<RuntimeFunctions, 2> functions{};
  if (functions[0].allocate == nullptr)
    functions = {
        {{runtime_symbol("malloc"), runtime_symbol("free")}, {runtime_symbol("_Znwm"), runtime_symbol("_ZdlPv")}}};
  return {source_of("malloc", functions[0]), source_of("operator new", functions[1])};
}

const char* plant_faults(bool (*catches_read)(const void*), const BlockSource& source, Placement placement,
                         void (*while_allocating)(bool on)) {
  if (while_allocating != nullptr) while_allocating(true);
  auto* block = static_cast<char*>(source.allocate(source.context, kProofBlockBytes));
  if (while_allocating != nullptr) while_allocating(false);
  if (block == nullptr) return "it gave no block";
  const std::ptrdiff_t outside = placement == Placement::against_next_page ? std::ptrdiff_t{kProofBlockBytes} : -1;
  const bool caught_outside = !catches_read(block) && catches_read(block + outside);
  source.release(source.context, block);
  if (!caught_outside) return "it missed a read outside a block";
  return catches_read(block) ? nullptr : "it missed a read of a freed block";
}

ProofFailure prove_heap(const HeapApi& heap, bool (*catches_read)(const void*), const BlockSource* tensors) {
  const auto [from_malloc, from_new] = runtime_sources();
  ProofFailure missed;
  for (const Placement placement : {Placement::against_next_page, Placement::against_previous_page}) {
    if (!heap.begin_run({.placement = placement}))
      return {"it could not reserve 64 MiB of address space; raise ulimit -v"};
    for (const BlockSource* source : {&from_malloc, &from_new, tensors}) {
      if (source == nullptr || missed.what != nullptr) continue;
      // A tensor comes with small blocks of LibTorch's own, which are not under test.
      if (const char* what =
              plant_faults(catches_read, *source, placement, source == tensors ? nullptr : heap.operator_runs))
        missed = {what, source->name};
    }
    heap.end_run();
  }
  return missed;
}

}  // namespace memprobe
