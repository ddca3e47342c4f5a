#include "supervisor/detectors/valgrind/valgrind_log.h"

#include <pugixml.hpp>

#include "common/base/numbers.h"
#include "common/base/text.h"

namespace memprobe {
namespace {

std::uint64_t number_in(std::string word) {
  std::erase(word, ',');
  return static_cast<std::uint64_t>(read_integer(word).value_or(0));
}

RawStack addresses_of(const pugi::xml_node& stack) {
  RawStack raw;
  for (const pugi::xml_node& frame : stack.children("frame")) {
    if (raw.depth < raw.frames.size()) raw.frames[raw.depth++] = number_in(frame.child_value("ip"));
  }
  return raw;
}

bool is_in_worker(const pugi::xml_node& frame) {
  return std::string_view(frame.child_value("obj")).ends_with("/memprobe-worker");
}

/// "Address 0x4e63ecc is 4 bytes after a block of size 1,024 alloc'd", and then the stacks of the block. Other
/// descriptions, such as those of valgrind's own arena, give the address alone.
void read_place(const pugi::xml_node& description, FaultRecord& record) {
  const Words words = split(description.child_value(), ' ');
  if (words.size() < 2 || words[0] != "Address") return;
  record.has_address = true;
  record.address = number_in(words[1]);
  if (words.size() != 12 || words[7] != "block") return;
  BlockRecord& block = record.block;
  const std::uint64_t distance = number_in(words[3]);
  block.size_bytes = number_in(words[10]);
  block.address = words[5] == "before" ? record.address + distance : record.address - distance;
  if (words[5] == "after") block.address -= block.size_bytes;
  block.serial = block.address;
  block.freed = words[11] == "free'd";
  pugi::xml_node stack = description.next_sibling("stack");
  if (block.freed) {
    block.freed_at = addresses_of(stack);
    stack = stack.next_sibling("stack");
  }
  block.allocated_at = addresses_of(stack);
  // Only tensor storage is allocated by the worker, which is the first caller outside valgrind's malloc.
  block.tensor = is_in_worker(stack.find_child([](const pugi::xml_node& frame) {
    return std::string_view(frame.child_value("obj")).find("/vgpreload_") == std::string_view::npos;
  }));
  // A wide access that starts inside the block is at fault from the block's end on.
  if (record.kind == FaultKind::access && words[5] == "inside" && !block.freed)
    record.address = block.address + block.size_bytes;
}

bool is_in_libtorch(const pugi::xml_node& frame) {
  const std::string_view object = frame.child_value("obj");
  return object.ends_with("/libtorch_cpu.so") || object.ends_with("/libc10.so");
}

/// An empty std::optional has an unset value, and LibTorch's optimised code may test that before it tests the flag.
/// valgrind sees it whenever another library passes one, as every call of `at::empty` does.
bool is_test_of_empty_optional(const pugi::xml_node& error) {
  const pugi::xml_node origin = error.child("auxwhat");
  return std::string_view(error.child_value("kind")) == "UninitCondition" &&
         is_in_libtorch(error.child("stack").child("frame")) &&
         std::string_view(origin.child_value()).ends_with("a stack allocation") &&
         !is_in_libtorch(origin.next_sibling("stack").child("frame"));
}

/// A request that glibc answers with a block, a null pointer or an error, such as `realloc(p, 0)`.
bool is_odd_request(const pugi::xml_node& error) {
  return matches_any("ReallocSizeZero InvalidSize InvalidAlignment InvalidSizeAndAlignment FishyValue",
                     error.child_value("kind"));
}

std::optional<FaultRecord> fault_of(const pugi::xml_node& error) {
  const std::string_view kind = error.child_value("kind");
  const bool unaddressable =
      std::string_view(error.child_value("what")).find("unaddressable") != std::string_view::npos;
  FaultRecord record{.kind = FaultKind::access, .stack = addresses_of(error.child("stack"))};
  if (kind == "InvalidRead" || kind == "InvalidJump" || (kind == "SyscallParam" && unaddressable)) {
    record.access = Access::read;
  } else if (kind == "InvalidWrite") {
    record.access = Access::write;
  } else if (kind == "InvalidFree" || kind == "MismatchedFree") {
    record.kind = kind == "InvalidFree" ? FaultKind::invalid_free : FaultKind::mismatched_free;
  } else if (kind.starts_with("MismatchedAllocateDeallocate")) {
    record.kind = FaultKind::missized_free;
  } else if (kind.starts_with("Uninit") || kind == "SyscallParam") {
    return FaultRecord{.kind = FaultKind::unset_use, .stack = record.stack};
  } else if (kind == "Overlap") {
    record.kind = FaultKind::overlap;
  } else {
    return std::nullopt;
  }
  read_place(error.child("auxwhat"), record);
  return record;
}

}  // namespace

ValgrindLog parse_valgrind_log(std::string_view text) {
  constexpr std::string_view kClose = "</error>";
  ValgrindLog log;
  for (auto start = text.find("<error>"); start != std::string_view::npos; start = text.find("<error>")) {
    text.remove_prefix(start);
    const std::string_view piece = text.substr(0, std::min(text.find(kClose), text.size()) + kClose.size());
    text.remove_prefix(piece.size());
    pugi::xml_document document;
    const bool whole = document.load_buffer(piece.data(), piece.size(), pugi::parse_default, pugi::encoding_utf8);
    const pugi::xml_node error = document.child("error");
    if (whole && (is_test_of_empty_optional(error) || is_odd_request(error))) continue;
    const auto fault = whole ? fault_of(error) : std::nullopt;
    if (!fault) {
      if (log.unexplained.empty())
        log.unexplained =
            abbreviate(whole && !error.child("what").text().empty() ? error.child_value("what") : piece, 300);
    } else if (fault->access == Access::read && is_in_worker(error.child("stack").child("frame"))) {
      log.saw_proof = true;
    } else {
      log.faults.push_back(*fault);
    }
  }
  return log;
}

}  // namespace memprobe
