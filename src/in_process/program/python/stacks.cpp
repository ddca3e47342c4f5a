#include "in_process/program/python/stacks.h"

#include <optional>
#include <utility>

#include "in_process/guard/address_table.h"
#include "in_process/guard/signals.h"
#include "in_process/program/python/frames.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// A program may make new code without end. Beyond this many keys, a stack is decoded each time.
constexpr std::size_t kMaxKeys = (std::size_t{1} << 19U) - 1;

struct StackNode {
  std::uint32_t frame;
  std::uint32_t caller;
};

/// Items never move, and the first stands for none.
template <typename Item, std::size_t kCapacity>
class Interned {
 public:
  const Item& operator[](std::uint32_t number) const { return items_[number]; }

  /// `make` is called for a new key, and may give nothing.
  template <typename Make>
  std::uint32_t intern(std::uint64_t key, Make make) {
    if (const std::uint32_t* number = numbers_.find(key | 1U)) return *number;
    const std::optional<Item> item = count_ + 1 < kCapacity ? make() : std::nullopt;
    if (!item || !numbers_.insert(key | 1U, count_ + 1)) return 0;
    items_[++count_] = *item;
    return count_;
  }

 private:
  AddressTable<std::uint32_t> numbers_;
  std::uint32_t count_ = 0;
  std::array<Item, kCapacity> items_{};
};

/// These only grow, and are written under the lock. What has a number is complete, and is read without it.
constinit struct {
  Interned<PythonFrame, std::size_t{1} << 17U> frames;
  Interned<StackNode, std::size_t{1} << 19U> stacks;
} interned{};

struct StackInterner {
  /// By the keys of frames.h, of which many may stand for one line.
  AddressTable<std::uint32_t> numbers_by_key;
  std::array<char, std::size_t{16} << 20U> texts;
  std::size_t texts_used;
  // Scratch, for which a thread's stack may have no room.
  PythonFrameText text;
  std::array<std::uint32_t, kMaxPythonFrames> frame_numbers;

  template <typename Find>
  std::uint32_t number_for(std::uint64_t key, Find find) {
    if (const std::uint32_t* number = numbers_by_key.find(key | 1U)) return *number;
    const std::uint32_t number = find();
    if (numbers_by_key.size() < kMaxKeys) numbers_by_key.insert(key | 1U, number);
    return number;
  }

  std::string_view keep(std::string_view part) {
    char* kept = &texts[std::exchange(texts_used, texts_used + part.size())];
    return {kept, std::ranges::copy(part, kept).out};
  }

  std::uint32_t intern_frame(const PythonFrames& frames) {
    frames.decode(text);
    const std::uint64_t key =
        hash_text(mix(hash_text(0, text.file.data()), static_cast<unsigned>(text.line)), text.function.data());
    return interned.frames.intern(key, [&]() -> std::optional<PythonFrame> {
      if (texts.size() - texts_used < sizeof text) return std::nullopt;
      return PythonFrame{keep(text.file.data()), keep(text.function.data()), text.line};
    });
  }

  std::uint32_t intern_stack(const void* thread) {
    std::size_t depth = 0;
    const bool faulted = faults([&] {
      for (PythonFrames frames(thread); frames.advance();)
        frame_numbers[depth++] = number_for(frames.key(), [&] { return intern_frame(frames); });
    });
    std::uint32_t stack = faulted ? 0 : waiting_python_stack;
    while (!faulted && depth != 0) {
      const StackNode node{frame_numbers[--depth], stack};
      if (node.frame == 0) return 0;
      stack = interned.stacks.intern(mix(mix(1, node.frame), node.caller), [&] { return std::optional(node); });
      if (stack == 0) break;
    }
    return stack;
  }
};

constinit Guarded<StackInterner> interner;

}  // namespace

constinit thread_local std::uint32_t waiting_python_stack = 0;

std::uint32_t current_python_stack() {
  const void* thread = python_thread();
  std::uint32_t stack = waiting_python_stack;
  if (const std::uint64_t own_key = python_stack_key(thread)) {
    const std::uint64_t key = stack == 0 ? own_key : mix(own_key, stack);
    interner.with([&](StackInterner& own) { stack = own.number_for(key, [&] { return own.intern_stack(thread); }); });
  }
  return stack;
}

const PythonFrame& innermost_frame(std::uint32_t stack) { return interned.frames[interned.stacks[stack].frame]; }

std::uint32_t caller_of(std::uint32_t stack) { return interned.stacks[stack].caller; }

BoundedMutex& python_stacks_mutex() { return interner.mutex(); }

}  // namespace memprobe::guard
