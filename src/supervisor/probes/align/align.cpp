#include "supervisor/probes/align/align.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/base/numbers.h"

namespace memprobe {
namespace {

constexpr std::uint64_t kFundamental = alignof(std::max_align_t);
constexpr std::uint64_t kDefaultSamples = 1000;
/// One sample proves nothing: the allocators that fail do so for every second block.
constexpr std::uint64_t kLeastSamples = 4;
/// Loaded blocks are really written, so by default they stop at this much in all.
constexpr std::uint64_t kLoadBudgetBytes = 64 * kMiB;

bool is_loader(const AlignRequest& request) { return request.allocator == Allocator::executorch; }

bool takes_alignment(const AlignRequest& request) {
  const Allocator allocator = request.allocator;
  return allocator == Allocator::aligned_alloc || allocator == Allocator::posix_memalign ||
         allocator == Allocator::aligned_new || (is_loader(request) && request.loader == Loader::file);
}

bool maps(const AlignRequest& request) {
  return is_loader(request) ? request.loader == Loader::mmap : request.allocator == Allocator::mmap;
}

std::string source_name(const AlignRequest& request) {
  if (!is_loader(request)) return name_of(request.allocator);
  return maps(request) ? "MmapDataLoader" : "FileDataLoader";
}

/// What CUDA's programming guide promises of every allocation routine.
constexpr std::uint64_t kGpuAlignment = 256;

bool is_gpu_allocator(Allocator allocator) { return allocator >= Allocator::device; }

/// The largest alignment that it is fair to expect without being asked to.
std::uint64_t promised_alignment(const AlignRequest& request, const Settings& settings) {
  if (takes_alignment(request)) return UINT64_MAX;
  if (settings.on_nvidia()) return kGpuAlignment;
  return maps(request) ? settings.page_bytes : kFundamental;
}

void name_loader(const AlignRequest& request, const AlignOptions& options, Case& planned) {
  Words& words = planned.label.words;
  words.insert(words.end(), {"--loader", loader_names().at(static_cast<std::size_t>(request.loader))});
  if (!options.executorch.empty()) words.insert(words.end(), {"--executorch", options.executorch});
  planned.label.params["loader"] = source_name(request);
  planned.launch.executorch = options.executorch;
}

Case make_case(AlignRequest request, const AlignOptions& options, const Settings& settings) {
  const bool loads = !request.file.empty() || is_loader(request);
  const std::uint64_t sample_bytes =
      saturating_add(request.size_bytes, (takes_alignment(request) ? request.alignment_bytes : 0) + 256);
  const std::uint64_t affordable =
      std::min(settings.max_memory_bytes, loads ? kLoadBudgetBytes : UINT64_MAX) / sample_bytes;
  request.samples = options.samples.value_or(std::clamp(affordable, kLeastSamples, kDefaultSamples));

  const std::string& allocator = name_of(request.allocator);
  Case planned{
      .label = {.title = fmt::format("{}, {} aligned to {}", source_name(request), describe_size(request.size_bytes),
                                     request.alignment_bytes),
                .words = {"--allocator", allocator, "--size", format_size(request.size_bytes), "--alignment",
                          format_size(request.alignment_bytes)},
                .params = {{"allocator", allocator},
                           {"size_bytes", request.size_bytes},
                           {"alignment_bytes", request.alignment_bytes}}},
      .work = request,
      .launch = {.memory_bytes = saturating_multiply(sample_bytes, request.samples), .malloc = options.malloc}};
  if (!options.malloc.empty()) {
    planned.label.title += ", under " + options.malloc.substr(options.malloc.rfind('/') + 1);
    planned.label.params["malloc"] = options.malloc;
  }
  if (is_loader(request)) name_loader(request, options, planned);
  if (!request.file.empty()) {
    planned.label.title += fmt::format(", from offset {}", request.offset_bytes);
    planned.label.words.insert(planned.label.words.end(),
                               {"--file", request.file, "--offset", std::to_string(request.offset_bytes)});
    planned.label.params["file"] = request.file;
    planned.label.params["offset_bytes"] = request.offset_bytes;
  }
  if (options.samples)
    planned.label.words.insert(planned.label.words.end(), {"--samples", std::to_string(request.samples)});
  if (!options.samples && !loads && request.samples < kDefaultSamples) {
    planned.label.notes.push_back(fmt::format("fewer than {} samples, to stay within --max-memory", kDefaultSamples));
  }
  const std::uint64_t promised = promised_alignment(request, settings);
  if ((is_loader(request) ? options.loaders.empty() : options.allocators.empty()) &&
      request.alignment_bytes > promised) {
    planned.work = Trouble{Obstacle::not_applicable,
                           fmt::format("takes no alignment and promises at most {}; name it with {} to judge it anyway",
                                       promised, is_loader(request) ? "--loader" : "--allocator")};
  }
  if (request.allocator != Allocator::torch &&
      (settings.on_back_end() || is_gpu_allocator(request.allocator) != settings.on_nvidia())) {
    planned.work = Trouble{Obstacle::not_applicable, fmt::format("this allocator belongs to --device {}",
                                                                 is_gpu_allocator(request.allocator) ? "cuda" : "cpu")};
  } else if (settings.gpu && (loads || !options.malloc.empty())) {
    planned.work = Trouble{Obstacle::not_applicable, "--file and --malloc belong to --device cpu"};
  }
  planned.rules.origin = options.allocators.empty() ? Origin::default_set : Origin::user;
  return planned;
}

std::vector<std::int64_t> sizes_of(const AlignOptions& options) {
  if (options.file.empty()) {
    if (options.offset_bytes) throw UsageError("--offset needs --file");
    return or_default<std::int64_t>(options.sizes, 2);
  }
  const std::uint64_t offset = options.offset_bytes.value_or(0);
  if (offset >= options.file_bytes) {
    throw UsageError(fmt::format("--offset: {} has {}, so nothing lies at offset {}", quote(options.file),
                                 counted(options.file_bytes, "byte"), offset));
  }
  const auto rest = static_cast<std::int64_t>(options.file_bytes - offset);
  for (const std::int64_t size : options.sizes) {
    if (size <= rest) continue;
    throw UsageError(fmt::format("--size: {} from --offset {} reach past the end of {}; at most {} fit",
                                 counted(static_cast<std::uint64_t>(size), "byte"), offset, quote(options.file), rest));
  }
  return or_default(options.sizes, rest);
}

/// A request for each allocator, and for each of ExecuTorch's loaders.
std::vector<AlignRequest> sources_of(const std::vector<Allocator>& allocators, const AlignOptions& options) {
  if ((!options.executorch.empty() || !options.loaders.empty()) &&
      std::ranges::count(allocators, Allocator::executorch) == 0)
    throw UsageError("--executorch and --loader need --allocator executorch");
  const auto loaders = options.loaders.empty() ? std::vector{Loader::file, Loader::mmap} : options.loaders;
  std::vector<AlignRequest> sources;
  for (const Allocator allocator : allocators) {
    for (const Loader loader : allocator == Allocator::executorch ? loaders : std::vector{Loader::file})
      sources.push_back({.allocator = allocator,
                         .file = options.file,
                         .offset_bytes = options.offset_bytes.value_or(0),
                         .loader = loader});
  }
  return sources;
}

std::string what_the_standard_says(const AlignRequest& asked, std::uint64_t seen_alignment) {
  if (is_loader(asked) && !maps(asked))
    return "the loader does not keep its promise: the alignment was part of the call";
  if (takes_alignment(asked)) return "the standard does not allow this: the alignment was part of the call";
  if (asked.allocator == Allocator::torch)
    return "the C standard does not cover LibTorch's allocator, which aims at 64 bytes on the CPU and 256 on CUDA; the "
           "widest dtype needs 16";
  if (is_gpu_allocator(asked.allocator))
    return fmt::format("CUDA {} this: it promises {} bytes",
                       seen_alignment < kGpuAlignment ? "does not allow" : "allows", kGpuAlignment);
  if (maps(asked)) return "the C standard does not cover mmap, and POSIX allows it: a mapping starts on a page";
  if (seen_alignment >= kFundamental)
    return fmt::format("the C standard allows this: it promises no more than {} bytes", kFundamental);
  if (seen_alignment >= std::bit_floor(asked.size_bytes)) {
    return fmt::format("the C standard allows this since C23, as no type that fits in {} needs more (C17 promised {})",
                       counted(asked.size_bytes, "byte"), kFundamental);
  }
  return fmt::format("the C standard does not allow this: a block of this size must be {}-aligned",
                     std::min(std::bit_floor(asked.size_bytes), kFundamental));
}

std::string what_to_do(const AlignRequest& asked, bool on_device) {
  if (on_device && asked.allocator == Allocator::torch)
    return fmt::format("have the allocator round each block's place up to {} bytes", asked.alignment_bytes);
  if (takes_alignment(asked) || is_gpu_allocator(asked.allocator)) {
    return fmt::format("allocate {} more and align by hand, or change the allocator",
                       counted(asked.alignment_bytes - 1, "byte"));
  }
  if (maps(asked) && asked.offset_bytes % asked.alignment_bytes != 0) {
    return fmt::format(
        "pad the file so that the offset is a multiple of {}, or read the segment into a block from aligned_alloc",
        asked.alignment_bytes);
  }
  return fmt::format("call aligned_alloc, posix_memalign or operator new(size, std::align_val_t{{{}}}) instead",
                     asked.alignment_bytes);
}

}  // namespace

std::vector<Case> plan_align(const AlignOptions& options, const Catalog& /*catalog*/, const Settings& settings) {
  using enum Allocator;
  const std::vector<Allocator> c_and_cpp{malloc,        calloc,         realloc,     plain_new,
                                         aligned_alloc, posix_memalign, aligned_new, mmap};
  const bool bare = options.sizes.empty() && options.alignments.empty() && options.allocators.empty() &&
                    !options.samples && options.malloc.empty() && options.file.empty() && !options.offset_bytes;
  const auto sizes = bare ? std::vector<std::int64_t>{2, 24, 4096} : sizes_of(options);
  auto alignments = or_default<std::int64_t>(options.alignments, settings.on_nvidia() ? kGpuAlignment : kFundamental);
  if (bare && !settings.gpu) alignments.push_back(256);
  const std::vector<Allocator> of_driver{device, pitched, stream_ordered, page_locked};
  const auto usual = settings.on_back_end() ? std::vector{torch} : (settings.gpu ? of_driver : c_and_cpp);
  const auto& allocators = options.allocators.empty() ? usual : options.allocators;
  const std::vector<AlignRequest> sources = sources_of(allocators, options);
  limit_cases({sizes.size(), alignments.size(), sources.size()});

  std::vector<Case> cases;
  for (AlignRequest request : sources) {
    for (const std::int64_t size : sizes) {
      for (const std::int64_t alignment : alignments) {
        request.size_bytes = static_cast<std::uint64_t>(size);
        request.alignment_bytes = static_cast<std::uint64_t>(alignment);
        Case planned = make_case(request, options, settings);
        if (!bare || !std::holds_alternative<Trouble>(planned.work)) cases.push_back(std::move(planned));
      }
    }
  }
  return cases;
}

void judge_align(const Work& work, const Observation& observation, Result& result) {
  if (!std::holds_alternative<AlignEvidence>(observation.evidence)) return;
  const auto& asked = std::get<AlignRequest>(work);
  const auto& seen = std::get<AlignEvidence>(observation.evidence);
  const std::string allocator = source_name(asked);
  result.detectors = {"address"};
  if (!asked.file.empty() || is_loader(asked)) result.detectors.emplace_back("file-bytes");
  if (is_loader(asked) && !maps(asked)) result.detectors.emplace_back("block-bounds");
  result.metrics = {{"samples", seen.samples},
                    {"misaligned", seen.misaligned},
                    {"min_alignment_bytes", seen.min_alignment_bytes},
                    {"overrun_bytes", std::max(seen.overrun_bytes, seen.outside_block_bytes)}};
  result.summary = fmt::format("{}, all {}-aligned", counted(seen.samples, "sample"), seen.min_alignment_bytes);
  if (seen.blocks_overlap) {
    result.findings.push_back({.kind = FindingKind::wrong_result,
                               .message = "blocks that are alive together overlap: writing one changed another",
                               .buffer = Buffer{allocator}});
  } else if (seen.gives_handles) {
    result.obstacle = Obstacle::not_on_device;
    result.reason = "the back end's allocator gives handles and not addresses, so their alignment says nothing";
  } else if (seen.refusal.empty()) {
    result.status = Status::pass;
  } else if (asked.size_bytes == 0) {
    result.obstacle = Obstacle::not_applicable;
    result.reason = "gives no block for 0 bytes";
  } else {
    result.obstacle = seen.unsupported ? Obstacle::unsupported : Obstacle::failed;
    result.reason =
        fmt::format("{} failed after {} of {} blocks: {}", allocator, seen.samples, asked.samples, seen.refusal);
  }
  if (seen.misaligned != 0) {
    const std::string advice =
        fmt::format("{}; aligning such a block up would overrun it by {}; {}",
                    what_the_standard_says(asked, seen.min_alignment_bytes), counted(seen.overrun_bytes, "byte"),
                    what_to_do(asked, observation.process.on_gpu));
    result.findings.push_back(
        {.kind = FindingKind::misaligned,
         .message =
             fmt::format("{} of {} samples from {} are not {}-aligned (the worst is {}-aligned); {}", seen.misaligned,
                         seen.samples, allocator, asked.alignment_bytes, seen.min_alignment_bytes, advice),
         .buffer = Buffer{allocator, asked.size_bytes},
         .advice = advice});
  }
  if (seen.outside_block_bytes != 0) {
    result.findings.push_back(
        {.kind = FindingKind::out_of_bounds_write,
         .message = fmt::format(
             "{} put a segment of {} outside the block that it had allocated, by {}. It counts on more alignment than "
             "this malloc gives, and moves the pointer up with no room for that; it should ask for an aligned block",
             allocator, describe_size(asked.size_bytes), counted(seen.outside_block_bytes, "byte")),
         .buffer = Buffer{allocator, asked.size_bytes}});
  }
  if (seen.first_wrong_byte) {
    result.findings.push_back(
        {.kind = FindingKind::wrong_result,
         .message = fmt::format("byte {} of a block from {} differs from the file that was loaded into it",
                                *seen.first_wrong_byte, allocator),
         .buffer = Buffer{allocator, asked.size_bytes, static_cast<std::int64_t>(*seen.first_wrong_byte)}});
  }
}

}  // namespace memprobe
