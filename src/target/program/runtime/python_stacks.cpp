#include "target/program/runtime/python_stacks.h"

#include <cstring>

#include "target/guard/address_table.h"
#include "target/program/runtime/process.h"
#include "target/program/runtime/python.h"

namespace memprobe::guard {
namespace {

constexpr std::int64_t kTimeShare = 100;  // one part in this many
constexpr std::int64_t kSavedNanoseconds = 20'000'000;

pthread_mutex_t stacks_mutex = PTHREAD_MUTEX_INITIALIZER;
constinit AddressTable<std::uint32_t> keys_by_hash;
constinit std::array<char, std::size_t{32} << 20U> texts{};  ///< a key is an offset into this
constinit std::size_t texts_end = 1;
/// The time from which stacks may be read again.
constinit std::array<std::atomic<std::int64_t>, 3> next_turn{};

std::uint32_t read_stack() {
  static PythonStackText text;
  dump_python_stacks(Threads::current, text);
  const std::size_t size = std::strlen(text.data()) + 1;
  const std::uint64_t hash = hash_text(0, text.data()) | 1U;
  if (const std::uint32_t* known = keys_by_hash.find(hash)) return *known;
  const auto key = static_cast<std::uint32_t>(texts_end);
  if (size > texts.size() - texts_end || !keys_by_hash.insert(hash, key)) return 0;
  std::memcpy(&texts[key], text.data(), size);
  texts_end += size;
  return key;
}

}  // namespace

std::uint32_t remember_python_stack(StackPurpose purpose) {
  std::atomic<std::int64_t>& turn = next_turn[static_cast<std::size_t>(purpose)];
  const std::int64_t started = now_nanoseconds();
  if (started < turn || !is_python_thread() || pthread_mutex_trylock(&stacks_mutex) != 0) return 0;
  const std::uint32_t key = read_stack();
  // A thread that was descheduled meanwhile has not used that time.
  const std::int64_t spent = std::min(now_nanoseconds() - started, kSavedNanoseconds / 20);
  turn = std::max(turn.load(), started - kTimeShare * kSavedNanoseconds) + kTimeShare * spent;
  pthread_mutex_unlock(&stacks_mutex);
  return key;
}

std::uint32_t python_stack_now() {
  if (!is_python_thread()) return 0;
  const Lock lock(stacks_mutex);
  return read_stack();
}

const char* remembered_python_stack(std::uint32_t key) { return &texts[key]; }

pthread_mutex_t& python_stacks_mutex() { return stacks_mutex; }

}  // namespace memprobe::guard
