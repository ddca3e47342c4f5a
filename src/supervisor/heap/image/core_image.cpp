#include "supervisor/heap/image/core_image.h"

#include <elf.h>
#include <libelf.h>
#include <sys/procfs.h>
#include <unistd.h>

#include <gelf.h>

#include <cstring>
#include <memory>

#include "common/base/errors.h"

namespace memprobe::heap {
namespace {

/// A dump has this much of the start of each program and library, by which they can be recognised.
constexpr std::size_t kDumpedHeaderBytes = 4096;
constexpr std::size_t kMostOpenFiles = 256;

bool read_at(const UniqueFd& file, std::uint64_t offset, std::span<std::byte> into) {
  return TEMP_FAILURE_RETRY(pread(file.get(), into.data(), into.size(), static_cast<off_t>(offset))) ==
         std::ssize(into);
}

/// Puts them in order, and drops those that only a damaged file has.
template <typename One>
void keep_disjoint(std::vector<One>& extents) {
  std::ranges::stable_sort(extents, {}, &Extent::begin);
  Address end = 0;
  std::erase_if(extents, [&](const Extent& one) {
    if (one.begin < end || one.end() <= one.begin) return true;
    end = one.end();
    return false;
  });
}

}  // namespace

CoreImage::CoreImage(const std::string& path) : core_(open_regular_file(path)) {
  elf_version(EV_CURRENT);
  const std::unique_ptr<Elf, decltype(&elf_end)> elf(elf_begin(core_.get(), ELF_C_READ, nullptr), elf_end);
  GElf_Ehdr header{};
  std::size_t count = 0;
  if (!elf || gelf_getehdr(elf.get(), &header) == nullptr || header.e_type != ET_CORE)
    throw CannotCheck(quote(path) +
                      " is not a core file. If it is compressed, unpack it first, as coredumpctl dump --output does");
  if (header.e_ident[EI_CLASS] != ELFCLASS64) throw CannotCheck(quote(path) + " is not the core of a 64-bit process");
  elf_getphdrnum(elf.get(), &count);
  std::vector<Elf_Data*> notes;
  GElf_Phdr one{};
  for (int i = 0; std::cmp_less(i, count) && gelf_getphdr(elf.get(), i, &one) != nullptr; ++i) {
    if (one.p_type == PT_LOAD) add_segment({one.p_vaddr, one.p_memsz}, one.p_filesz, one.p_offset, one.p_flags);
    if (one.p_type == PT_NOTE)
      notes.push_back(elf_getdata_rawchunk(elf.get(), static_cast<off_t>(one.p_offset), one.p_filesz, ELF_T_NHDR));
  }
  keep_disjoint(dumped_);
  keep_disjoint(regions_);
  for (Elf_Data* data : notes) {
    GElf_Nhdr note{};
    std::size_t name_at = 0;
    std::size_t note_at = 0;
    for (std::size_t at = 0; data != nullptr && (at = gelf_getnote(data, at, &note, &name_at, &note_at)) != 0;)
      take_note(note.n_type, {static_cast<const char*>(data->d_buf) + note_at, note.n_descsz});
  }
  keep_disjoint(regions_);
  if (pid_ == 0) throw CannotCheck(quote(path) + " is cut off or damaged: it lacks the notes on its process");
}

void CoreImage::add_segment(Extent memory, std::uint64_t dumped_bytes, std::uint64_t offset, unsigned flags) {
  const std::uint64_t file_bytes = file_size_bytes(core_);
  const std::uint64_t bytes = std::min({dumped_bytes, memory.size, file_bytes - std::min(offset, file_bytes)});
  missing_bytes_ += dumped_bytes - bytes;
  dumped_.push_back({{memory.begin, bytes}, offset});
  if ((flags & PF_R) != 0) regions_.push_back({memory, Backing::anonymous, (flags & PF_W) != 0});
}

void CoreImage::take_note(unsigned type, std::string_view note) {
  if (type == NT_FILE) return add_files(note);
  prpsinfo_t process{};
  if (type != NT_PRPSINFO || note.size() != sizeof process) return;
  std::memcpy(&process, note.data(), sizeof process);
  pid_ = process.pr_pid;
  command_ = split(trim({process.pr_psargs, strnlen(process.pr_psargs, sizeof process.pr_psargs)}), ' ');
}

/// The note has a count and the size of a page; then a start, an end and a page for each mapping; then their names.
void CoreImage::add_files(std::string_view note) {
  const auto word = [&](std::size_t position) {
    std::uint64_t value = 0;
    if (position < note.size() / sizeof value) std::memcpy(&value, &note[position * sizeof value], sizeof value);
    return value;
  };
  const std::uint64_t count = word(0);
  if (count > note.size() || 8 * (2 + 3 * count) > note.size()) return;
  std::string_view names = note.substr(8 * (2 + 3 * count));
  std::vector<Region> undumped;
  for (std::size_t i = 0; i < count && !names.empty(); ++i) {
    const std::string name(names.substr(0, names.find('\0')));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    const Address begin = word(2 + 3 * i);
    Region region{{begin, word(3 + 3 * i) - begin}, backing_of(name), false, word(4 + 3 * i) * word(1), name};
    const Region* dumped = extent_at(regions_, begin);
    region.is_writable = dumped != nullptr && dumped->is_writable;
    if (dumped == nullptr) undumped.push_back(region);
    if (dumped != nullptr) regions_[static_cast<std::size_t>(dumped - regions_.data())] = region;
  }
  regions_.insert(regions_.end(), undumped.begin(), undumped.end());
  keep_disjoint(regions_);
}

const UniqueFd& CoreImage::file_of(const Region& region) const {
  if (const auto known = files_.find(region.file); known != files_.end()) return known->second;
  if (files_.size() == kMostOpenFiles) files_.clear();
  UniqueFd& file = files_[region.file];
  try {
    if (region.backing == Backing::file) file = open_regular_file(region.file);
  } catch (const CannotCheck&) {
    return file;
  }
  const auto start = std::ranges::find_if(
      regions_, [&](const Region& one) { return one.file_offset == 0 && one.file == region.file; });
  const Segment* dumped = start == regions_.end() || start->is_writable ? nullptr : extent_at(dumped_, start->begin);
  std::array<std::byte, kDumpedHeaderBytes> then{};
  std::array<std::byte, kDumpedHeaderBytes> now{};
  if (dumped != nullptr && read_at(core_, dumped->offset, then) && (!read_at(file, 0, now) || then != now)) file = {};
  return file;
}

Words CoreImage::lost_files() const {
  Words lost;
  for (const Region& region : regions_) {
    std::array<std::byte, SELFMAG> magic{};
    if (region.backing == Backing::file && region.file_offset == 0 && read(region.begin, magic) &&
        std::memcmp(magic.data(), ELFMAG, SELFMAG) == 0 && !file_of(region))
      lost.push_back(region.file);
  }
  return lost;
}

bool CoreImage::read(Address address, std::span<std::byte> into) const {
  while (!into.empty()) {
    const Segment* segment = extent_at(dumped_, address);
    const Region* region = segment == nullptr ? extent_at(regions_, address) : nullptr;
    if (segment == nullptr && (region == nullptr || region->backing != Backing::file)) return false;
    const Extent source = segment != nullptr ? Extent(*segment) : Extent(*region);
    const std::span part = into.first(std::min<std::uint64_t>(into.size(), source.end() - address));
    const std::uint64_t offset = (segment != nullptr ? segment->offset : region->file_offset) + address - source.begin;
    if (!read_at(segment != nullptr ? core_ : file_of(*region), offset, part)) return false;
    address += part.size();
    into = into.subspan(part.size());
  }
  return true;
}

/// The kernel leaves a hole in the file for a page that was never touched.
std::vector<TouchedPages> CoreImage::touched_parts(Extent extent) const {
  std::vector<TouchedPages> parts;
  visit_overlaps(dumped_, extent, [&](const Segment& segment, Extent overlap) {
    const auto first = static_cast<off_t>(segment.offset + overlap.begin - segment.begin);
    const off_t end = first + static_cast<off_t>(overlap.size);
    for (off_t data = lseek(core_.get(), first, SEEK_DATA); data >= first && data < end;) {
      const off_t hole = std::min(lseek(core_.get(), data, SEEK_HOLE), end);
      if (hole <= data) break;
      parts.push_back({{overlap.begin + static_cast<Address>(data - first), static_cast<std::uint64_t>(hole - data)}});
      data = lseek(core_.get(), hole, SEEK_DATA);
    }
  });
  return parts;
}

}  // namespace memprobe::heap
