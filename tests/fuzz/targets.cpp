#include "targets.h"

#include <sys/mman.h>

#include <stdexcept>

#include "byte_image.h"
#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/function_names.h"
#include "common/base/numbers.h"
#include "common/base/plan_text.h"
#include "common/tensor/batch_literal.h"
#include "common/tensor/bind.h"
#include "common/tensor/npy.h"
#include "common/tensor/safetensors.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "common/tensor/tensor_literal.h"
#include "supervisor/cli/command_line.h"
#include "supervisor/detectors/compute_sanitizer/sanitizer_log.h"
#include "supervisor/detectors/valgrind/valgrind_log.h"
#include "supervisor/fleet/comparison.h"
#include "supervisor/fleet/saved_report.h"
#include "supervisor/heap/image/core_image.h"
#include "supervisor/program/counts/counts_message.h"
#include "supervisor/program/program_stacks.h"
#include "supervisor/report/comparison_formats.h"
#include "supervisor/verdict/diagnose.h"
#include "supervisor/verdict/holders/heap_rows.h"
#include "supervisor/verdict/secrets.h"

namespace memprobe::fuzz {
namespace {

void require(bool holds, const std::string& what) {
  if (!holds) throw std::logic_error(what);
}

/// None when the parser refuses the input in the proper way.
template <typename Parse, typename... Input>
auto accepted(Parse parse, const Input&... input) -> std::optional<decltype(parse(input...))> {
  try {
    return parse(input...);
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

/// What was accepted must print as a text that is accepted too, and that prints the same.
template <typename Parse, typename Print, typename Text>
void round_trip(Parse parse, Print print, const Text& text) {
  const auto parsed = accepted(parse, text);
  if (!parsed) return;
  const Text printed = print(*parsed);
  require(print(parse(printed)) == printed, "it reads back as something else");
}

/// A command line cannot hold a NUL, so that byte parts the words.
Words words_of(const std::string& bytes) {
  Words words(1);
  for (const char c : bytes) c == 0 ? void(words.emplace_back()) : words.back().push_back(c);
  return words;
}

/// Into storage of the exact size, so that a sanitizer sees a spec that should have been refused.
void fill_if_small(const TensorSpec& spec, std::string_view file = {}) {
  if (storage_bytes(spec) > 65'536) return;
  for (const TensorSpec& piece : is_sparse(spec.layout) ? sparse_pieces(spec, 0) : std::vector{spec}) {
    std::vector<std::byte> storage(storage_bytes(piece));
    fill_dense(piece, 0, std::as_bytes(std::span(file)), storage.data());
  }
}

void numbers(const std::string& text) {
  round_trip(
      parse_size, [](std::int64_t bytes) { return format_size(static_cast<std::uint64_t>(bytes)); }, text);
  round_trip(parse_shape, format_shape, text);
  accepted(parse_shapes, text);
  accepted([&] { return parse_list(text, parse_size); });
  if (const auto number = read_number(text)) {
    const std::string printed = format_number(*number);
    require(format_number(read_number(printed).value()) == printed, "it reads back as another number");
  }
}

void tensor(const std::string& text) {
  round_trip(parse_tensor, format_tensor, text);
  if (const auto spec = accepted(parse_tensor, text)) fill_if_small(*spec);
}

/// The first word is a type, and the others are the arguments of an operator that takes it.
void call(const std::string& bytes) {
  static const Words types{"Tensor",       "Tensor?[]", "int[]",      "int[][]", "SymInt?",     "float[]?",
                           "bool[]",       "Scalar[]",  "str?",       "str[]",   "ScalarType?", "Layout",
                           "MemoryFormat", "Device",    "Generator?", "Storage", "complex"};
  Words words = words_of(bytes);
  if (std::find(types.begin(), types.end(), words[0]) == types.end()) return;
  const Schema schema{"any::op",
                      "",
                      {{"first", words[0], words[0] == "int[]" ? 2 : 0},
                       {"reduction", "int", 0, true},
                       {"out", "Tensor", 0, true, true, true}},
                      {{"", "Tensor"}, {"", "Tensor[]"}}};
  words.erase(words.begin());
  round_trip([&](const Words& given) { return bind_call(schema, given, {Call{schema}}); },
             [](const Call& bound) {
               const Words printed = format_calls({bound});
               return Words(printed.begin() + 1, printed.end());
             },
             words);
  accepted(canonical_operator_name, bytes);
}

template <SavedTensors (*kParse)(std::string_view)>
void tensor_file(const std::string& bytes) {
  const SavedTensors tensors = accepted(kParse, bytes).value_or(SavedTensors());
  for (const auto& [key, saved] : tensors) {
    for (const std::string& choice : {key, key.empty() ? "strided" : key + ":strided"}) {
      if (const auto spec = accepted(pick_saved_tensor, tensors, choice, bytes.size())) fill_if_small(*spec, bytes);
    }
  }
}

void plan(const std::string& bytes) {
  for (const PlanLine& line : accepted(parse_plan, bytes, std::string("plan")).value_or(std::vector<PlanLine>())) {
    const std::string printed = "memprobe " + shell_command(line.words);

    require(parse_plan(printed, "plan").at(0).words == line.words, "it reads back as other words: " + printed);
  }
}

void reports(const std::string& bytes) {
  const UniqueFd file(memfd_create("reports", 0));
  require(write_all(file.get(), bytes), "cannot write");
  const std::string path = "/proc/self/fd/" + std::to_string(file.get());
  for (const std::string& baseline : {std::string(), path}) {
    if (const auto comparison = accepted(compare_reports, Words{path}, CompareOptions{baseline}))
      require(!(format_comparison_text(*comparison) + format_comparison_json(*comparison)).empty(), "it says nothing");
  }
}

void valgrind_log(const std::string& text) {
  for (const FaultRecord& record : parse_valgrind_log(text).faults)
    require(!diagnose(Fault{record}, {}).message.empty(), "a fault has no message");
}

void heap(const std::string& bytes) {
  for (const auto& [site, found] : ByteImage(bytes).look().sites) holder_of(found.holdings);
  for (const HeapHolder& row : listed_holders(ByteImage(bytes).whole_look().heap.value_or(Heap()).holders))
    require(row.amount.bytes >= 0, "a holder has less than nothing");
}

void core(const std::string& bytes) {
  const UniqueFd file(memfd_create("core", MFD_CLOEXEC));
  require(file && write_all(file.get(), bytes), "no file could be made");
  try {
    const heap::CoreImage image("/proc/self/fd/" + std::to_string(file.get()));
    std::array<std::byte, 1> start{};
    for (const heap::Region& region : image.regions()) {
      for (const heap::Extent part : image.touched_parts(region))
        require(image.read(part.begin, start), "a dumped page cannot be read");
    }
  } catch (const CannotCheck&) {
    return;
  }
}

void secrets(const std::string& bytes) {
  const Words command = words_of(bytes);
  require(without_secrets(command).size() == command.size(), "a word is missing");
}

}  // namespace

const std::map<std::string, std::function<void(const std::string&)>>& targets() {
  using Bytes = const std::string&;
  static const std::map<std::string, std::function<void(Bytes)>> all{
      {"numbers", numbers},
      {"tensor", tensor},
      {"call", call},
      {"batch", [](Bytes text) { round_trip(parse_batch, format_batch, text); }},
      {"npy", tensor_file<parse_npy>},
      {"safetensors", tensor_file<parse_safetensors>},
      {"plan", plan},
      {"command-line", [](Bytes bytes) { accepted(parse_command_line, words_of(bytes)); }},
      {"reports", reports},
      {"saved-report", [](Bytes bytes) { accepted(parse_saved_report, bytes); }},
      {"function-name", [](Bytes text) { shorten_function(text, text.size() % 2 == 0); }},
      {"python-stack", [](std::string_view message) { read_python_stack(message); }},
      {"counts", [](Bytes message) { read_counts(message); }},
      {"heap", heap},
      {"core", core},
      {"secrets", secrets},
      {"sanitizer-log", [](Bytes text) { parse_sanitizer_log(text, {}); }},
      {"valgrind-log", valgrind_log},
  };
  return all;
}

}  // namespace memprobe::fuzz
