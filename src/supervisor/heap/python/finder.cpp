#include "supervisor/heap/python/finder.h"

#include <fmt/format.h>

#include "common/base/numbers.h"
#include "supervisor/heap/image/elf_symbols.h"
#include "supervisor/heap/python/objects.h"

namespace memprobe::heap {
namespace {

// The fields of the runtime and of an interpreter move even between patch releases. So each word at their start is
// tried, and one counts only if what it leads to points back.
constexpr std::int64_t kSearchedRuntimeBytes = 4096;
constexpr std::int64_t kSearchedInterpreterBytes = 16'384;

/// `Py_Version` came after this one. It has the same dicts and strings as the versions before it.
constexpr std::uint32_t kLastMinorWithoutSymbol = 10;

Address thread_of(const PythonObjects& python, Address interpreter) {
  for (std::int64_t offset = 0; may_be_pointer(interpreter) && offset < kSearchedInterpreterBytes; offset += 8) {
    const Address thread = python.field(interpreter, offset);
    const auto is_its_thread = [&](Address one) { return python.field(one, python.layout.ts_interp) == interpreter; };
    const auto is_its_or_none = [&](Address one) { return one == 0 || is_its_thread(one); };
    if (may_be_pointer(thread) && is_its_thread(thread) &&
        is_its_or_none(python.field(thread, python.layout.ts_prev)) &&
        is_its_or_none(python.field(thread, python.layout.ts_next)))
      return thread;
  }
  return 0;
}

Address globals_of_sys_in(PythonObjects& python, Address modules) {
  const Address sys = python.entry_named(modules, "sys");
  return python.kind_of(sys) == ObjectKind::module ? python.globals_of_module(sys) : 0;
}

Address modules_of(PythonObjects& python, Address interpreter) {
  for (std::int64_t offset = 0; offset < kSearchedInterpreterBytes; offset += 8) {
    const Address modules = python.field(interpreter, offset);
    if (modules != 0 && python.entry_named(globals_of_sys_in(python, modules), "modules") == modules) return modules;
  }
  return 0;
}

/// The runtime has the newest interpreter, and in the next word the main one.
PythonPlace place_in(PythonObjects& python, Address runtime) {
  PythonPlace place = python.place;
  for (std::int64_t offset = 0; offset < kSearchedRuntimeBytes; offset += 8) {
    const Address interpreter = python.field(runtime, offset);
    const Address thread = thread_of(python, interpreter);
    const Address modules = thread != 0 ? modules_of(python, interpreter) : 0;
    if (modules == 0 && place.modules != 0) break;
    place.modules = modules;
    place.thread = modules != 0 ? thread : 0;
  }
  return place;
}

std::uint32_t minor_version_in_sys(PythonObjects& python, Address modules) {
  const std::string version = python.text_of(python.entry_named(globals_of_sys_in(python, modules), "version"));
  const Words parts = split(version, '.');
  const std::optional<std::int64_t> minor = parts.size() > 2 && parts[0] == "3" ? read_integer(parts[1]) : std::nullopt;
  if (!minor) throw UnknownLayout("this Python, whose sys.version has been changed");
  return static_cast<std::uint32_t>(*minor);
}

}  // namespace

std::optional<PythonPlace> find_python(const MemoryImage& image) {
  CachedMemory memory(image);
  bool has_other_python = false;
  for (const Region& region : image.regions()) {
    if (!region.file.starts_with('/') || region.file_offset != 0 || region.is_writable) continue;
    const auto symbol = [&](const char* name) { return exported_symbol(memory, region.begin, name); };
    has_other_python = has_other_python || symbol("Py_IsInitialized") != 0 || symbol("PyPy_IsInitialized") != 0;
    const Address runtime = symbol("_PyRuntime");
    if (runtime == 0) continue;
    const Address version = symbol("Py_Version");
    const auto number = version != 0 ? memory.read<std::uint32_t>(version) : 0;
    const std::uint32_t minor = version != 0 ? number >> 16U & UINT8_MAX : kLastMinorWithoutSymbol;
    if (version != 0 && number >> 24U != 3) throw UnknownLayout(fmt::format("Python {}.{}", number >> 24U, minor));
    PythonObjects python(memory, {minor, symbol("_Py_DecRefShared") != 0 ? 1U : 0U});
    PythonPlace place = place_in(python, runtime);
    if (version == 0 && place.modules != 0) place.minor_version = minor_version_in_sys(python, place.modules);
    return place;
  }
  if (has_other_python) throw UnknownLayout("this Python, which is no CPython 3.8 or newer");
  return std::nullopt;
}

}  // namespace memprobe::heap
