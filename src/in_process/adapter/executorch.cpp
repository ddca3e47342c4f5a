#include <executorch/extension/data_loader/file_data_loader.h>
#include <executorch/extension/data_loader/mmap_data_loader.h>
#include <executorch/runtime/platform/runtime.h>

#include <deque>
#include <memory>

#include "memprobe/loader.h"

namespace {

using executorch::extension::FileDataLoader;
using executorch::extension::MmapDataLoader;
using executorch::runtime::DataLoader;

struct OpenLoader {
  std::unique_ptr<DataLoader> loader;
  std::deque<executorch::runtime::FreeableBuffer> segments;
};

template <typename Loader>
void* keep(executorch::runtime::Result<Loader> opened, unsigned* error) {
  *error = static_cast<unsigned>(opened.error());
  return opened.ok() ? new OpenLoader{std::make_unique<Loader>(std::move(opened.get())), {}} : nullptr;
}

void* open_loader(const char* path, bool mapped, std::size_t alignment_bytes, unsigned* error) {
  executorch::runtime::runtime_init();
  return mapped ? keep(MmapDataLoader::from(path, MmapDataLoader::MlockConfig::NoMlock), error)
                : keep(FileDataLoader::from(path, alignment_bytes), error);
}

const void* load_segment(void* loader, std::size_t offset_bytes, std::size_t size_bytes, unsigned* error) {
  OpenLoader& open = *static_cast<OpenLoader*>(loader);
  auto segment =
      open.loader->load(offset_bytes, size_bytes, DataLoader::SegmentInfo(DataLoader::SegmentInfo::Type::Constant));
  *error = static_cast<unsigned>(segment.error());
  return segment.ok() ? open.segments.emplace_back(std::move(segment.get())).data() : nullptr;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const memprobe::LoaderApi memprobe_loader_api{
    open_loader, load_segment, [](void* loader) { delete static_cast<OpenLoader*>(loader); }};
