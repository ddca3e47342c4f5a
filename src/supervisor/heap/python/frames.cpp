#include "supervisor/heap/python/frames.h"

#include <algorithm>
#include <map>

namespace memprobe::heap {
namespace {

constexpr std::size_t kMostThreads = 65'536;
constexpr std::size_t kMostFrames = 16'384;
constexpr std::uint64_t kMostStackSlots = 4096;

Reference reference_in_slot(PythonObjects& python, Address slot) {
  const std::uint64_t word = python.field(slot, 0);
  if ((word & kStackTagBits) == kStackTagBits) return {};
  const Address target = word & ~kStackTagBits;
  return {target, python.kind_of(target), word == target ? Link::plain : Link::borrowed};
}

std::vector<Address> names_in(PythonObjects& python, Address code) {
  std::vector<Address> names;
  for (const int tuple : {python.layout.co_varnames, python.layout.co_cellvars, python.layout.co_freevars}) {
    if (tuple != kNone) std::ranges::copy(python.copy_items_of(python.field(code, tuple)), std::back_inserter(names));
  }
  return names;
}

Address first_slot_of(const PythonObjects& python, Address frame) {
  return frame + static_cast<unsigned>(python.layout.f_localsplus);
}

/// All the slots of its stack.
Extent stack_in(PythonObjects& python, Address frame) {
  const Address code = python.code_of(frame);
  const std::uint64_t slots = python.field<std::uint32_t>(code, python.layout.co_stacksize);
  return {first_slot_of(python, frame) + 8 * names_in(python, code).size(), 8 * std::min(slots, kMostStackSlots)};
}

/// The oldest first.
std::vector<Address> list_threads(PythonObjects& python) {
  const PythonLayout& layout = python.layout;
  Address thread = python.place.thread;
  for (std::size_t count = 0; count < kMostThreads && may_be_pointer(python.field(thread, layout.ts_next)); ++count)
    thread = python.field(thread, layout.ts_next);
  std::vector<Address> threads;
  while (may_be_pointer(thread) && threads.size() < kMostThreads && std::ranges::count(threads, thread) == 0) {
    threads.push_back(thread);
    thread = python.field(thread, layout.ts_prev);
  }
  return threads;
}

/// The outermost first. None if the chain is broken, as when it changed while it was read.
std::optional<std::vector<Address>> chain_of(PythonObjects& python, Address thread) {
  std::vector<Address> chain;
  Address frame = python.innermost_frame(thread);
  for (std::size_t count = 0; frame != 0; ++count, frame = python.field(frame, python.layout.f_previous)) {
    if (count == kMostFrames || !may_be_pointer(frame)) return std::nullopt;
    if (python.is_interpreters_own(frame)) continue;
    if (python.kind_of(python.code_of(frame)) != ObjectKind::code) return std::nullopt;
    chain.push_back(frame);
  }
  std::ranges::reverse(chain);
  return chain;
}

RunningFrame copy_frame(PythonObjects& python, Address frame) {
  RunningFrame copy{frame, python.code_of(frame), python.field(frame, python.layout.f_globals),
                    python.running_offset(frame), variables_of(python, frame)};
  const Extent stack = stack_in(python, frame);
  for (Address slot = stack.begin; slot < stack.end(); slot += 8)
    copy.stack.push_back(reference_in_slot(python, slot).target);
  return copy;
}

}  // namespace

std::vector<FrameVariable> variables_of(PythonObjects& python, Address frame) {
  constexpr unsigned char kCellOrFree = 0xc0;
  const PythonLayout& layout = python.layout;
  const Address code = python.code_of(frame);
  if (python.kind_of(code) != ObjectKind::code) return {};
  const std::vector<Address> names = names_in(python, code);
  const std::string kinds =
      layout.co_localspluskinds == kNone ? "" : python.bytes_of(python.field(code, layout.co_localspluskinds));
  const std::uint64_t plain_names = python.length_of(python.field(code, layout.co_varnames));
  std::vector<FrameVariable> variables;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const Reference value = reference_in_slot(python, first_slot_of(python, frame) + 8 * i);
    const bool is_shared = i < kinds.size() ? (kinds[i] & kCellOrFree) != 0 : i >= plain_names;
    if (value.kind != ObjectKind::none) variables.push_back({names[i], value, is_shared});
  }
  return variables;
}

/// Its top is a pointer, or in some versions a number of slots.
std::vector<Reference> stack_of_resting_frame(PythonObjects& python, Address frame) {
  const PythonLayout& layout = python.layout;
  const Extent stack = stack_in(python, frame);
  Address top = python.field(frame, layout.f_stack_top);
  if (layout.minor_version >= 10 && layout.minor_version <= 13)
    top = (layout.minor_version == 10 ? stack.begin : first_slot_of(python, frame)) + 8 * (top & UINT32_MAX);
  std::vector<Reference> values;
  for (Address slot = stack.begin; slot < top && top <= stack.end(); slot += 8) {
    if (const Reference value = reference_in_slot(python, slot); value.kind != ObjectKind::none)
      values.push_back(value);
  }
  return values;
}

/// A chain that changes while it is read may also end too soon, so its outermost frame must be seen twice.
RunningThreads read_threads(PythonObjects& python) {
  constexpr int kMostReadings = 32;
  struct Reading {
    std::optional<Address> outermost;
    bool is_confirmed = false;
    std::vector<RunningFrame> frames;
  };
  std::map<Address, Reading> readings;
  std::vector<Address> threads;
  const auto is_confirmed = [&](Address thread) { return readings[thread].is_confirmed; };
  for (int count = 0; count == 0 || (count < kMostReadings && !std::ranges::all_of(threads, is_confirmed)); ++count) {
    if (count != 0) python.memory.forget_all();
    threads = list_threads(python);
    for (const Address thread : threads) {
      const auto chain = is_confirmed(thread) ? std::nullopt : chain_of(python, thread);
      if (!chain) continue;
      Reading& reading = readings[thread];
      const Address outermost = chain->empty() ? 0 : chain->front();
      reading = {outermost, reading.outermost == outermost};
      for (const Address frame : *chain) reading.frames.push_back(copy_frame(python, frame));
    }
  }
  RunningThreads running;
  for (const Address thread : threads) {
    std::ranges::move(readings[thread].frames, std::back_inserter(running.frames));
    const Address handled = python.field(python.field(thread, python.layout.exc_info), python.layout.exc_value);
    if (python.kind_of(handled) == ObjectKind::exception) running.handled_exceptions.push_back(handled);
  }
  return running;
}

}  // namespace memprobe::heap
