#include <fmt/format.h>

#include <bit>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "common/tensor/batch_literal.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "supervisor/cli/options.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

using Text = const std::string&;

constexpr std::int64_t kMaxSamples = 10'000'000;
constexpr std::int64_t kMaxBoxes = 1'000'000;

/// An option may repeat, and a value that does adds no case.
template <typename T>
void append(std::vector<T>& list, const std::vector<T>& values) {
  const auto earlier = static_cast<std::ptrdiff_t>(list.size());
  for (const T& value : values) {
    const auto searched_end = std::is_integral_v<T> ? list.begin() + earlier : list.end();  // parse_list has no repeats
    if (std::find(list.begin(), searched_end, value) == searched_end) list.push_back(value);
  }
}

template <typename T, typename Parse>
void append_each(std::vector<T>& list, Text text, Parse parse) {
  for (const std::string& item : split(text, ',')) append(list, {parse(item)});
}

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

Subcommand align_command(AlignOptions& align) {
  return {"align",
          "Check that allocators return blocks as aligned as you assume",
          "Examples:\n  memprobe align --size 2 --alignment 16 --malloc jemalloc\n  memprobe align --file model.pte "
          "--offset 4096 --size 64KiB",
          {{"--size", "LIST", "Block sizes, such as 2,4,1KiB or 1..64 (default 2, or the rest of --file)",
            [&](Text text) { append(align.sizes, parse_list(text, parse_size)); }},
           {"--alignment", "LIST", "Powers of two; a range doubles (default alignof(max_align_t), or 256 on a GPU)",
            [&](Text text) {
              append(align.alignments, parse_list(text, parse_alignment, [](std::int64_t value) { return 2 * value; }));
            }},
           {"--allocator", "LIST", join(allocator_names(), ", ") + " (default: all of the device's but torch)",
            [&](Text text) { append_each(align.allocators, text, parse_allocator); }, allocator_names()},
           {"--malloc", "NAME|PATH", "Run under jemalloc, tcmalloc, mimalloc or the allocator in that library",
            [&](Text text) { align.malloc = parse_malloc(text); }, malloc_names()},
           {"--samples", "N", "Blocks alive at once in each case (default 1000)",
            [&](Text text) { align.samples = parse_integer(text, 1, kMaxSamples); }},
           {"--file", "PATH", "Load a segment of this file into each block, and check its bytes too",
            [&](Text text) { set_file(text, align); }},
           {"--offset", "SIZE", "Where in --file the segment starts (default 0)",
            [&](Text text) { align.offset_bytes = parse_size(text); }}}};
}

Option dtype_option(std::vector<Dtype>& dtypes, const std::string& choices) {
  return {"--dtype", "LIST", choices + " (default f32)", [&](Text text) { append_each(dtypes, text, parse_dtype); },
          dtype_names()};
}

Option layout_option(std::vector<Layout>& layouts, const std::string& whose) {
  return {"--layout", "LIST",
          "Of " + whose + ": contiguous (default), transposed, strided, offset, expanded, channels_last",
          [&](Text text) { append_each(layouts, text, parse_layout); }, layout_names()};
}

Subcommand leak_command(LeakOptions& leak) {
  return {"leak",
          "Call dense + sparse addition, or any operator, again and again, and count what stays allocated",
          "To check another operator, give OP ARG... as for `memprobe op`.\n\nExamples:\n  memprobe leak\n"
          "  memprobe leak aten::mm f32:4x4:csr:nnz16 f32:4x4:csr:nnz16",
          {{"--shape", "LIST", "Of both operands (default 16x16)",
            [&](Text text) { append(leak.shapes, parse_shapes(text)); }},
           {"--nnz", "N", "Entries of the sparse operand (default 8)",
            [&](Text text) { leak.nnz = parse_integer(text, 0, INT32_MAX); }},
           dtype_option(leak.dtypes, "Of both operands"),
           layout_option(leak.layouts, "the dense operand"),
           {"--alpha", "N", "The factor on the sparse operand (default 1)",
            [&](Text text) { leak.alpha = parse_integer(text); }},
           {"--uncoalesced", "", "Give the sparse operand unsorted and repeated indices",
            [&](Text) { leak.uncoalesced = true; }},
           {"--in-place", "", "Add into the dense operand", [&](Text) { leak.in_place = true; }},
           {"--iterations", "N", "Calls to make; more follow while memory grows (default 1000, or as many as take 2 s)",
            [&](Text text) { leak.iterations = parse_integer(text, 1); }},
           {"--tolerance", "SIZE", "Steady growth to accept over --iterations calls (default 0)",
            [&](Text text) { leak.tolerance_bytes = parse_size(text); }}},
          Operands::calls};
}

Subcommand topk_command(TopkOptions& topk) {
  const auto parse_values = [](Text text) { return static_cast<TopkValues>(parse_choice(text, topk_values_names())); };
  return {
      "topk",
      "Run aten::topk under the guard heap, and judge its result",
      "Examples:\n  memprobe topk --shape 256x100000 --k 100\n  memprobe topk --shape 8x64 --k 4 --sweep 1000",
      {{"--shape", "LIST", "Such as 2x3 or 2x3,4x5 (default 8x64)",
        [&](Text text) { append(topk.shapes, parse_shapes(text)); }},
       {"--k", "LIST", "How many to select, such as 100 or 1..8 (default 4)",
        [&](Text text) {
          append(topk.ks, parse_list(text, [](std::string_view item) { return parse_integer(item, 0); }));
        }},
       {"--dim", "N", "The dimension to select along (default -1)", [&](Text text) { topk.dim = parse_integer(text); }},
       dtype_option(topk.dtypes, "f16, bf16, f32, f64, i8, u8, i16, i32, i64, qu8, qi8, qi32"),
       layout_option(topk.layouts, "the input"),
       {"--values", "LIST", "random (default), equal, ascending, descending, nan, inf",
        [&, parse_values](Text text) { append_each(topk.values, text, parse_values); }, topk_values_names()},
       {"--smallest", "", "Select the smallest instead of the largest", [&](Text) { topk.smallest = true; }},
       {"--unsorted", "", "Do not ask for sorted output", [&](Text) { topk.unsorted = true; }}}};
}

std::vector<Shape> parse_image_shapes(Text text) {
  std::vector<Shape> shapes = parse_shapes(text);
  for (const Shape& shape : shapes) {
    if (shape.size() != 4 || shape[2] == 0 || shape[3] == 0)
      throw UsageError(quote(format_shape(shape)) + " is not NxCxHxW with H and W of at least 1");
  }
  return shapes;
}

Shape parse_output_size(Text text) {
  Shape size = parse_shape(text);
  if (size.size() == 1) size.push_back(size[0]);
  if (size.size() != 2 || element_count(size) == 0)
    throw UsageError(quote(text) + " is not HxW with both at least 1, such as 7x7");
  return size;
}

Box parse_box(Text text) {
  refuse_digit_groups(text);
  const Words numbers =
      split(text.size() > 2 && (text[0] == '[' || text[0] == '(') ? text.substr(1, text.size() - 2) : text, ',');
  if (numbers.size() != 5) throw UsageError(quote(text) + " is not five numbers: BATCH,X1,Y1,X2,Y2");
  Box box{};
  std::transform(numbers.begin(), numbers.end(), box.begin(), parse_real);
  return box;
}

Words box_layout_names() {
  return {layout_names().begin(), layout_names().begin() + static_cast<int>(Layout::expanded)};
}

Layout parse_box_layout(Text text) { return static_cast<Layout>(parse_choice(text, box_layout_names())); }

Subcommand roialign_command(RoiAlignOptions& roi) {
  return {"roialign",
          "Run torchvision's roi_align, float or quantized, under the guard heap, and compare it with a reference",
          "Examples:\n  memprobe roialign\n  memprobe roialign --shape 1x1x8x8 --box 1,0,0,4,4",
          {{"--shape", "LIST", "Of the input, NxCxHxW (default 1x3x16x16)",
            [&](Text text) { append(roi.shapes, parse_image_shapes(text)); }},
           {"--rois", "N", "How many seeded boxes (default 8)",
            [&](Text text) { roi.rois = parse_integer(text, 0, kMaxBoxes); }},
           {"--box", "BATCH,X1,Y1,X2,Y2", "A box of your own; may repeat",
            [&](Text text) { roi.boxes.push_back(parse_box(text)); }},
           {"--output-size", "HxW", "Bins for each box (default 3x3)",
            [&](Text text) { roi.output_size = parse_output_size(text); }},
           dtype_option(roi.dtypes, "f16, f32, f64, qu8, qi8, qi32"),
           layout_option(roi.layouts, "the input or gradient"),
           {"--box-layout", "LIST", "Of the boxes: contiguous (default), transposed, strided, offset",
            [&](Text text) { append_each(roi.box_layouts, text, parse_box_layout); }, box_layout_names()},
           {"--spatial-scale", "X", "From box to image coordinates (default 1)",
            [&](Text text) { roi.spatial_scale = parse_positive_real(text); }},
           {"--sampling-ratio", "N", "Samples a bin along each axis; 0 or less adapts to the box (default -1)",
            [&](Text text) { roi.sampling_ratio = parse_integer(text, INT32_MIN, INT32_MAX); }},
           {"--aligned", "", "Shift the boxes by half a pixel", [&](Text) { roi.aligned = true; }},
           {"--backward", "", "Check the gradient instead", [&](Text) { roi.backward = true; }}}};
}

std::int64_t parse_lock_size(std::string_view text) {
  const std::int64_t bytes = parse_size(text);
  if (bytes == 0) throw UsageError("0 bytes lock nothing; write a size such as 1MiB");
  return bytes;
}

std::string parse_pin_function(Text text) {
  const auto colon = text.rfind(':');
  if (colon == std::string::npos || colon == 0 || colon + 1 == text.size())
    throw UsageError(quote(text) + " is not MODULE:FUNCTION or FILE.py:FUNCTION");
  const std::string where = text.substr(0, colon);
  return where.ends_with(".py") ? absolute_path(where) + text.substr(colon) : text;
}

Subcommand pin_command(PinOptions& pin) {
  return {
      "pin",
      "Check that pages can be locked, and that pinning a batch keeps its structure",
      "Containers: tuple, list, dict, namedtuple, ordereddict, defaultdict, dataclass.\nLeaves: tensors such as "
      "f32:2x3, str, bytes, int, none.\n\n"
      "Examples:\n  memprobe pin --size 1MiB\n  memprobe pin --batch 'namedtuple(f32:2x3,dict(ids=i64:4,name=str))'",
      {{"--size", "LIST", "How much to lock, such as 1MiB,1GiB",
        [&](Text text) { append(pin.sizes, parse_list(text, parse_lock_size)); }},
       {"--batch", "SPEC", "A nested batch to send through the pin function; may repeat",
        [&](Text text) { pin.batches.push_back(parse_batch(text)); }},
       {"--pin-fn", "MODULE:FUNCTION", "Or FILE.py:FUNCTION (default: the one that PyTorch's DataLoader uses)",
        [&](Text text) { pin.function = parse_pin_function(text); }}}};
}

void add_requirement(Text text, CheckOptions& check) {
  const std::string what = lowercase(text);
  if (what != "torch" && what != "cuda" && !what.starts_with("cuda:"))
    throw UsageError(quote(text) + " is not one of torch, cuda, cuda:COUNT");
  check.requires_torch = check.requires_torch || what == "torch";
  if (what != "torch")
    check.required_gpus = static_cast<std::size_t>(what == "cuda" ? 1 : parse_integer(what.substr(5), 1));
}

Subcommand check_command(CheckOptions& check) {
  const Words levels{"quick", "standard", "deep"};
  return {"check",
          "Run the built-in suite over all five probes, or plans of your own",
          "PLAN... are text files of memprobe command lines, or - for stdin. Common options hold for each line.\n\n"
          "Examples:\n  memprobe check --level quick\n  memprobe check --require torch --require cuda:8 --format "
          "junit\n  memprobe check --list > site.plan",
          {{"--level", "NAME", "quick, standard (default) or deep",
            [&, levels](Text text) { check.level = static_cast<Level>(parse_choice(text, levels)); }, levels},
           {"--require",
            "LIST",
            "torch, cuda or cuda:COUNT: what is an error to lack, and not a skip",
            [&](Text text) {
              for (const std::string& item : split(text, ',')) add_requirement(item, check);
            },
            {"torch", "cuda"}},
           {"--list", "", "Print the lines as a plan, and run nothing", [&](Text) { check.list = true; }},
           {"--only", "GLOB", "Keep the cases whose probe or id matches; may repeat",
            [&](Text text) { check.only.push_back(text); }}},
          Operands::words};
}

void add_hosts(Text text, CompareOptions& compare) {
  refuse_digit_groups(text);
  if (read_integer(text)) {
    compare.host_count = static_cast<std::size_t>(parse_integer(text, 1));
    return;
  }
  if (text.find('[') != std::string::npos)
    throw UsageError(quote(text) + " has a range in it; `scontrol show hostnames` spells out the names");
  Words names = split(replaced(replaced(text, "\n", ","), " ", ","), ',');
  std::erase(names, "");
  if (names.empty()) throw UsageError(quote(text) + " is not a count or a list of host names");
  append(compare.hosts, names);
}

constexpr const char* kOperatorHelp = R"(OP ARG... [--then OP ARG...]...
  OP is a dispatcher name, such as aten::add.Tensor. Arguments follow its schema, in order or as name=value.
  f32:2x3            a seeded random tensor     i64:4=0,1,2,9   given values     i64:100=0..49  a range
  f32:2x3:transposed a layout                   f32:9x9:sparse:nnz5              qu8:2x3:scale0.1:zero3
  @input.npy         a NumPy file               3 0.5 true none [1,2]            %0 %0.1  an earlier step's output

Examples:
  memprobe op aten::add.Tensor f32:2x3 f32:3 alpha=2
  memprobe op mylib::blur f32:1x3x8x8 3 --load ./libmylib.so --sweep 1000 --repro bug.py)";

}  // namespace

bool runs_cases(const std::string& subcommand) {
  return find_choice(subcommand, {"align", "leak", "topk", "roialign", "pin", "op", "selftest"}).has_value();
}

std::vector<Subcommand> subcommands(Invocation& target) {
  return {align_command(target.align),
          leak_command(target.leak),
          topk_command(target.topk),
          roialign_command(target.roialign),
          pin_command(target.pin),
          {"op", "Run any dispatcher operator under every detector", kOperatorHelp, {}, Operands::calls},
          {"selftest",
           "Prove the detectors on planted faults and their clean twins",
           "Examples:\n  memprobe selftest\n  memprobe selftest --device cuda",
           {{"--quick", "", "Leave out the faults that need Python or a timeout",
             [&](Text) { target.quick_selftest = true; }}}},
          check_command(target.check),
          {"compare",
           "Group hosts whose reports agree, and show the odd ones",
           "REPORT... are files, folders or - for stdin, in JSON or JSON Lines.\n\nExamples:\n  srun --label memprobe "
           "check --json | memprobe compare -\n  memprobe compare today.json --baseline monday.json",
           {{"--baseline", "REPORT", "Show what is new, fixed and missing since this report",
             [&](Text text) { target.compare.baseline = text; }},
            {"--hosts", "N|NAME,...", "How many hosts, or which, must have reported; a missing one is exit code 3",
             [&](Text text) { add_hosts(text, target.compare); }}},
           Operands::words},
          {"prepare",
           "Build the adapter for --torch into this installation, for nodes that have no compiler",
           "Examples:\n  memprobe prepare --torch /opt/venv",
           {}},
          {"manual",
           "Print the man page, or the completions for bash, zsh or fish",
           "Examples:\n  memprobe manual man\n  memprobe manual fish",
           {},
           Operands::words}};
}

}  // namespace memprobe
