#include <bit>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "supervisor/probes/align/align.h"
#include "supervisor/process/installation.h"
#include "supervisor/process/process.h"

namespace memprobe {
namespace {

constexpr std::int64_t kMaxSamples = 10'000'000;

std::int64_t parse_alignment(std::string_view text) {
  const std::int64_t alignment = parse_size(text);
  if (!std::has_single_bit(static_cast<std::uint64_t>(alignment)))
    throw UsageError(quote(text) + " is not a power of two, such as 16 or 4KiB");
  return alignment;
}

Words malloc_names() { return {"jemalloc", "tcmalloc", "mimalloc"}; }

std::string parse_malloc(Text text) {
  const Words names = malloc_names();
  if (const auto index = find_choice(text, names)) return names[*index];
  std::error_code ignored;
  if (text.find('/') != std::string::npos || fs::exists(text, ignored)) return absolute_path(text);
  throw UsageError(quote(text) + " is not jemalloc, tcmalloc, mimalloc or the path of a shared library");
}

void set_file(Text text, AlignOptions& align) {
  try {
    align.file_bytes = file_size_bytes(open_regular_file(text));
    align.file = absolute_path(text);
  } catch (const CannotCheck& error) {
    throw UsageError(error.what());
  }
}

}  // namespace

Subcommand align_command(AlignOptions& align) {
  return {"Check that allocators return blocks as aligned as you assume",
          "Examples:\n  memprobe align --size 2 --alignment 16 --malloc jemalloc\n  memprobe align --allocator "
          "executorch --size 1..8 --malloc jemalloc\n  memprobe align --file model.pte "
          "--offset 4096 --size 64KiB",
          {{"--size", "LIST", "Block sizes, such as 2,4,1KiB or 1..64 (default 2, or the rest of --file)",
            [&](Text text) { append(align.sizes, parse_list(text, parse_size)); }},
           {"--alignment", "LIST", "Powers of two; a range doubles (default alignof(max_align_t), or 256 on a GPU)",
            [&](Text text) {
              append(align.alignments, parse_list(text, parse_alignment, [](std::int64_t value) { return 2 * value; }));
            }},
           {"--allocator", "LIST",
            join(allocator_names(), ", ") + " (default: all of the device's but torch and executorch)",
            [&](Text text) { append_each(align.allocators, text, parse_allocator); }, allocator_names()},
           {"--executorch", "PATH",
            "For --allocator executorch: a venv, a Python or the package's folder (default: what python3 finds)",
            [&](Text text) {
              align.executorch = text.find('/') == std::string::npos && find_program(text) ? text : absolute_path(text);
            }},
           {"--loader", "LIST",
            "For --allocator executorch: file for FileDataLoader, mmap for MmapDataLoader (default: both)",
            [&](Text text) {
              append_each(align.loaders, text,
                          [](Text name) { return static_cast<Loader>(parse_choice(name, loader_names())); });
            },
            loader_names()},
           {"--malloc", "NAME|PATH", "Run under jemalloc, tcmalloc, mimalloc or the allocator in that library",
            [&](Text text) { align.malloc = parse_malloc(text); }, malloc_names()},
           {"--samples", "N", "Blocks alive at once in each case (default 1000)",
            [&](Text text) { align.samples = parse_integer(text, 1, kMaxSamples); }},
           {"--file", "PATH", "Load a segment of this file into each block, and check its bytes too",
            [&](Text text) { set_file(text, align); }},
           {"--offset", "SIZE", "Where in --file the segment starts (default 0)",
            [&](Text text) { align.offset_bytes = parse_size(text); }}}};
}

}  // namespace memprobe
