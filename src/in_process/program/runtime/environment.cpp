#include "in_process/program/runtime/environment.h"

#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constexpr const char* kTestVariable = "PYTEST_CURRENT_TEST";

/// The last byte of each stays zero, so a reader that meets a change gets some text and no more.
constinit struct {
  std::array<FixedText<32>, kRankVariables.size()> ranks;
  FixedText<1024> test;
  FixedText<8> no_caching;
} copies{};

template <typename Visit>
void for_each_copy(Visit visit) {
  for (std::size_t i = 0; i < kRankVariables.size(); ++i) visit(kRankVariables[i], copies.ranks[i]);
  visit(kTestVariable, copies.test);
  visit(kNoCachingVariable, copies.no_caching);
}

void note_change(std::string_view name, const char* value, bool overwrites = true) {
  for_each_copy([&](std::string_view own, auto& copy) {
    if (name == own && (overwrites || copy[0] == 0)) set_text(copy, value);
  });
}

}  // namespace

void copy_variables() {
  for_each_copy([](const char* name, auto& copy) { set_text(copy, std::getenv(name)); });
}

void read_rank(FixedText<32>& rank) {
  const auto* first = std::ranges::find_if(copies.ranks, [](const FixedText<32>& one) { return one[0] != 0; });
  rank = first != copies.ranks.end() ? *first : FixedText<32>();
}

void read_current_test(FixedText<1024>& test) { test = copies.test; }

bool torch_caching_is_off() { return std::string_view(copies.no_caching.data()) == "1"; }

#pragma GCC visibility push(default)

extern "C" int setenv(const char* name, const char* value, int overwrites) noexcept {
  const int result = next().setenv(name, value, overwrites);
  if (result == 0) note_change(name, value, overwrites != 0);
  return result;
}

extern "C" int unsetenv(const char* name) noexcept {
  const int result = next().unsetenv(name);
  if (result == 0) note_change(name, nullptr);
  return result;
}

extern "C" int putenv(char* entry) noexcept {
  const int result = next().putenv(entry);
  std::string_view value = entry;
  const std::string_view name = take_until(value, "=");
  if (result == 0) note_change(name, value.data());
  return result;
}

#pragma GCC visibility pop

}  // namespace memprobe::guard
