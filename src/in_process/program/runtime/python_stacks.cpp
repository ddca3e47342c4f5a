#include "in_process/program/runtime/python_stacks.h"

#include <optional>
#include <utility>

#include "in_process/guard/address_table.h"
#include "in_process/guard/signals.h"
#include "in_process/program/runtime/notebook_cells.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python.h"
#include "in_process/program/runtime/python_frames.h"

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
    if (const std::uint32_t* known = numbers_.find(key | 1U)) return *known;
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

pthread_mutex_t stacks_mutex = PTHREAD_MUTEX_INITIALIZER;
constinit std::array<char, std::size_t{16} << 20U> frame_texts{};
constinit std::size_t frame_texts_used = 0;
constinit Interned<PythonFrame, std::size_t{1} << 17U> known_frames;
constinit Interned<StackNode, std::size_t{1} << 19U> known_stacks;
/// By the keys of python_frames.h, of which many may stand for one line.
constinit AddressTable<std::uint32_t> numbers_by_key;

template <typename Find>
std::uint32_t number_for(std::uint64_t key, Find find) {
  if (const std::uint32_t* known = numbers_by_key.find(key | 1U)) return *known;
  const std::uint32_t number = find();
  if (numbers_by_key.size() < kMaxKeys) numbers_by_key.insert(key | 1U, number);
  return number;
}

std::string_view keep_text(std::string_view text) {
  char* kept = &frame_texts[std::exchange(frame_texts_used, frame_texts_used + text.size())];
  return {kept, std::ranges::copy(text, kept).out};
}

std::uint32_t intern_frame(const PythonFrames& frames) {
  static PythonFrameText text;
  frames.decode(text);
  const std::uint64_t key =
      hash_text(mix(hash_text(0, text.file.data()), static_cast<unsigned>(text.line)), text.function.data());
  return known_frames.intern(key, []() -> std::optional<PythonFrame> {
    if (frame_texts.size() - frame_texts_used < sizeof text) return std::nullopt;
    return PythonFrame{keep_text(text.file.data()), keep_text(text.function.data()), text.line};
  });
}

std::uint32_t intern_stack(const void* thread) {
  static std::array<std::uint32_t, kMaxPythonFrames> numbers;
  std::size_t depth = 0;
  const bool faulted = faults([&] {
    for (PythonFrames frames(thread); frames.advance();)
      numbers[depth++] = number_for(frames.key(), [&] { return intern_frame(frames); });
  });
  std::uint32_t stack = 0;
  while (!faulted && depth != 0) {
    const StackNode node{numbers[--depth], stack};
    if (node.frame == 0) return 0;
    stack = known_stacks.intern(mix(mix(1, node.frame), node.caller), [&] { return std::optional(node); });
    if (stack == 0) break;
  }
  return stack;
}

template <typename Sink>
void send_frame(const PythonFrame& frame, Sink& connection) {
  const CellLine in_cell = line_of_cell(frame.file, frame.line);
  const std::string_view source = in_cell.source.data();
  const PythonFrameRecord record{frame.line, in_cell.cell, static_cast<std::uint16_t>(frame.file.size()),
                                 static_cast<std::uint16_t>(frame.function.size()),
                                 static_cast<std::uint32_t>(source.size())};
  connection.send(&record, sizeof record);
  connection.send(frame.file.data(), frame.file.size());
  connection.send(frame.function.data(), frame.function.size());
  connection.send(source.data(), source.size());
}

template <typename Sink>
void send_frames_of(const void* thread, Sink& sink) {
  static PythonFrameText text;
  faults([&] {
    for (PythonFrames frames(thread); frames.advance();) {
      frames.decode(text);
      send_frame({text.file.data(), text.function.data(), text.line}, sink);
    }
  });
  send_frame({.line = kEndOfPythonStack}, sink);
}

}  // namespace

std::uint32_t current_python_stack() { return python_stack_of(python_thread()); }

std::uint32_t python_stack_of(const void* thread) {
  const std::uint64_t key = python_stack_key(thread);
  if (key == 0) return 0;
  const Lock lock(stacks_mutex);
  return number_for(key, [&] { return intern_stack(thread); });
}

const PythonFrame& innermost_frame(std::uint32_t stack) { return known_frames[known_stacks[stack].frame]; }

std::uint32_t caller_of(std::uint32_t stack) { return known_stacks[stack].caller; }

void send_python_stack(std::uint32_t stack, Connection& connection) {
  for (; stack != 0; stack = caller_of(stack)) send_frame(innermost_frame(stack), connection);
  send_frame({.line = kEndOfPythonStack}, connection);
}

void send_python_stack(const void* thread, Connection& connection) { send_frames_of(thread, connection); }

void write_python_stack(const void* thread, std::span<char> into) {
  struct {
    std::span<char> room;

    void send(const void* bytes, std::size_t size) {
      size = std::min(size, room.size());
      std::copy_n(static_cast<const char*>(bytes), size, room.begin());
      room = room.subspan(size);
    }
  } sink{into};
  send_frames_of(thread, sink);
}

pthread_mutex_t& python_stacks_mutex() { return stacks_mutex; }

}  // namespace memprobe::guard
