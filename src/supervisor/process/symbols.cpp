#include "supervisor/process/symbols.h"

#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <fmt/format.h>
#include <sys/sysmacros.h>

#define HAVE_DECL_BASENAME 1  // or libiberty declares its own
#include <demangle.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "common/base/files.h"
#include "common/base/function_names.h"
#include "common/base/text.h"

namespace memprobe {
namespace {

using Scopes = std::unique_ptr<Dwarf_Die, decltype(&std::free)>;

std::string text_of(const char* text) { return text == nullptr ? "" : text; }

void set_function(Frame& frame, const char* symbol, bool innermost) {
  const std::unique_ptr<char, decltype(&std::free)> rust(rust_demangle(symbol, 0), std::free);
  frame.function = readable_function(symbol, innermost);
  frame.cxx_name = rust ? std::exchange(frame.function, rust.get()) : "";
}

void set_inlined_function(Frame& frame, Dwarf_Die* scope) {
  Dwarf_Attribute attribute;
  const char* mangled = dwarf_formstring(dwarf_attr_integrate(scope, DW_AT_linkage_name, &attribute));
  frame.function = text_of(dwarf_diename(scope));
  if (mangled != nullptr) set_function(frame, mangled, false);
}

/// Moves the frame's position to where `scope`, an inlined function, was called.
void move_to_call_site(Dwarf_Die* unit, Dwarf_Die* scope, Frame& frame) {
  Dwarf_Attribute attribute;
  Dwarf_Word file = 0;
  Dwarf_Word line = 0;
  Dwarf_Files* files = nullptr;
  dwarf_formudata(dwarf_attr(scope, DW_AT_call_file, &attribute), &file);
  dwarf_formudata(dwarf_attr(scope, DW_AT_call_line, &attribute), &line);
  frame.file =
      dwarf_getsrcfiles(unit, &files, nullptr) == 0 ? text_of(dwarf_filesrc(files, file, nullptr, nullptr)) : "";
  frame.line = static_cast<int>(line);
}

}  // namespace

MemoryMap::MemoryMap(pid_t pid, bool (*wanted)(std::string_view)) {
  std::map<std::string, std::uint64_t> bases;
  for (const std::string& line : split(read_file(fmt::format("/proc/{}/maps", pid)).value_or(""), '\n')) {
    const auto slash = line.find('/');
    if (slash == std::string::npos || (wanted != nullptr && !wanted(std::string_view(line).substr(slash)))) continue;
    Region region{};
    char sharing = 0;
    unsigned major_number = 0;
    unsigned minor_number = 0;
    // NOLINTNEXTLINE(cert-err34-c): the kernel writes these numbers
    if (std::sscanf(line.c_str(), "%" SCNx64 "-%" SCNx64 " %*3c%c %" SCNx64 " %x:%x %" SCNu64, &region.begin,
                    &region.end, &sharing, &region.file_offset, &major_number, &minor_number, &region.inode) != 7)
      continue;
    region.is_shared = sharing == 's';
    region.device = makedev(major_number, minor_number);
    region.path = line.substr(slash);
    if (region.file_offset == 0) bases[region.path] = region.begin;
    region.base = bases[region.path];
    regions_.push_back(std::move(region));
  }
}

MemoryMap::Place MemoryMap::place_of(std::uint64_t address) const {
  const auto region = std::partition_point(regions_.begin(), regions_.end(),
                                           [&](const Region& before) { return before.end <= address; });
  if (region == regions_.end() || address < region->begin) return {"", address};
  return {region->path, address - region->base, address - region->begin + region->file_offset};
}

class Symbolizer::Module {
 public:
  explicit Module(const std::string& path) : name_(std::filesystem::path(path).filename()) {
    static const Dwfl_Callbacks callbacks{dwfl_build_id_find_elf, dwfl_standard_find_debuginfo,
                                          dwfl_offline_section_address, nullptr};
    session_.reset(dwfl_begin(&callbacks));
    module_ = dwfl_report_elf(session_.get(), name_.c_str(), path.c_str(), -1, 0, false);
    dwfl_report_end(session_.get(), nullptr, nullptr);
    // libdw searches the symbols one by one, and LibTorch has half a million.
    for (int i = 0, count = dwfl_module_getsymtab(module_); i < count; ++i) {
      GElf_Sym symbol;
      GElf_Addr address = 0;
      const char* name = dwfl_module_getsym_info(module_, i, &symbol, &address, nullptr, nullptr, nullptr);
      if (name != nullptr && GELF_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_size != 0)
        functions_.push_back({address, address + symbol.st_size, name});
    }
    std::sort(functions_.begin(), functions_.end(),
              [](const Function& a, const Function& b) { return a.begin < b.begin; });
  }

  /// The functions inlined at the address, innermost first, and then the one that holds them.
  const Stack& frames_at(std::uint64_t offset, bool innermost) {
    Stack& frames = known_[{offset, innermost}];
    if (!frames.empty()) return frames;
    Frame frame{.module = name_};
    if (Dwfl_Line* line = dwfl_module_getsrc(module_, offset)) {
      frame.file = text_of(dwfl_lineinfo(line, nullptr, &frame.line, nullptr, nullptr, nullptr));
      add_inlined(offset, frame, frames);
    }
    const auto after = std::partition_point(functions_.begin(), functions_.end(),
                                            [&](const Function& function) { return function.begin <= offset; });
    const bool named = after != functions_.begin() && offset < std::prev(after)->end;
    frame.function = fmt::format("{:#x}", offset);
    if (named) set_function(frame, std::prev(after)->name, innermost && frames.empty());
    frames.push_back(frame);
    return frames;
  }

 private:
  struct Function {
    std::uint64_t begin;
    std::uint64_t end;
    const char* name;
  };

  void add_inlined(std::uint64_t offset, Frame& frame, Stack& frames) const {
    Dwarf_Addr bias = 0;
    Dwarf_Die* unit = dwfl_module_addrdie(module_, offset, &bias);
    Dwarf_Die* found = nullptr;
    if (unit == nullptr || dwarf_getscopes(unit, offset - bias, &found) <= 0) return;
    const Scopes lexical(found, std::free);
    const int count = dwarf_getscopes_die(lexical.get(), &found);
    const Scopes physical(count > 0 ? found : nullptr, std::free);
    for (int i = 0; i < count; ++i) {
      Dwarf_Die* scope = physical.get() + i;
      if (dwarf_tag(scope) != DW_TAG_inlined_subroutine) continue;
      set_inlined_function(frames.emplace_back(frame), scope);
      move_to_call_site(unit, scope, frame);
    }
  }

  std::string name_;
  std::unique_ptr<Dwfl, decltype(&dwfl_end)> session_{nullptr, dwfl_end};
  Dwfl_Module* module_ = nullptr;
  std::vector<Function> functions_;
  std::map<std::pair<std::uint64_t, bool>, Stack> known_;
};

// With debuginfod on, libdw would download debug files in the middle of a run.
Symbolizer::Symbolizer() { unsetenv("DEBUGINFOD_URLS"); }

Symbolizer::~Symbolizer() = default;

Stack Symbolizer::name(std::span<const std::uint64_t> addresses, const MemoryMap& map) {
  Stack stack;
  bool in_memprobe = false;
  for (const std::uint64_t address : addresses) {
    const auto [path, offset, file_offset] = map.place_of(address);
    const std::string file = std::filesystem::path(path).filename();
    const bool in_heap = file.starts_with("libmemprobe-guard") || file == "libmemprobe-values.so" ||
                         file.starts_with("vgpreload_") || file.starts_with("libasan.") ||
                         file.starts_with("libclang_rt.asan");
    if (in_heap || file == "memprobe-worker" || file == "libmemprobe-hosted-worker.so" ||
        file.starts_with("adapter-")) {
      // Below the operator lie its callers; above it, the allocator that it called or the fault handler.
      if (!stack.empty() && !in_heap) break;
      in_memprobe = true;
      continue;
    }
    if (in_memprobe && stack.empty() && file.starts_with("libc.so")) continue;  // main's callers, or exit() itself

    if (path.empty()) {
      stack.push_back({.function = fmt::format("{:#x}", address), .module = "no file"});
      continue;
    }
    auto& module = modules_[path];
    if (!module) module = std::make_unique<Module>(path);
    const Stack& frames = module->frames_at(offset, stack.empty());
    stack.insert(stack.end(), frames.begin(), frames.end());
  }
  return stack;
}

}  // namespace memprobe
