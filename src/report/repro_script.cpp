#include "report/repro_script.h"

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "core/bind.h"
#include "core/dtype.h"
#include "core/elements.h"
#include "core/names.h"
#include "core/shape.h"
#include "core/tensor_data.h"
#include "os/files.h"

namespace memprobe {
namespace {

/// Larger tensors are written as their bytes, which Python reads far faster than a list.
constexpr std::int64_t kMaxListedElements = 4096;

std::string python_string(const std::string& text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string python_real(double value) {
  const std::string text = fmt::format("{}", value);
  if (!std::isfinite(value)) return fmt::format("float(\"{}\")", text);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string python_list(const Shape& numbers) { return fmt::format("[{}]", fmt::join(numbers, ", ")); }

std::string python_dtype(Dtype dtype) { return fmt::format("torch.{}", info(dtype).torch_name); }

std::string listed_elements(Dtype dtype, const std::vector<std::byte>& storage) {
  const auto component_bytes = static_cast<std::int64_t>(info(info(dtype).stored_as).bytes);
  const std::size_t components = storage.size() / static_cast<std::size_t>(component_bytes);
  if (holds_integers(dtype)) {
    Shape integers(components);
    load(dtype, storage.data(), component_bytes, integers);
    return python_list(integers);
  }
  std::vector<double> reals(components);
  load(dtype, storage.data(), component_bytes, reals);
  Words items;
  const bool complex = info(dtype).category == Category::complex;
  for (std::size_t i = 0; i < components; i += complex ? 2 : 1) {
    items.push_back(complex ? fmt::format("complex({}, {})", python_real(reals[i]), python_real(reals[i + 1]))
                            : python_real(reals[i]));
  }
  return "[" + join(items, ", ") + "]";
}

std::string hex_of(const std::vector<std::byte>& bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  text.reserve(2 * bytes.size());
  for (const std::byte byte : bytes) {
    text += kDigits[std::to_integer<std::size_t>(byte >> 4)];
    text += kDigits[std::to_integer<std::size_t>(byte) & 15U];
  }
  return text;
}

std::string dense_tensor(const TensorSpec& spec, std::uint64_t seed, const std::string& device) {
  const Geometry geometry = geometry_of(spec.shape, spec.layout);
  std::vector<std::byte> storage(storage_bytes(spec));
  const Mapping file = spec.fill == Fill::file ? map_file(spec.path) : Mapping();
  fill_dense(spec, seed, file.bytes(), storage.data());
  const bool quantized = info(spec.dtype).category == Category::quantized;
  const std::string dtype = python_dtype(quantized ? info(spec.dtype).stored_as : spec.dtype);
  std::string text =
      geometry.storage_elements <= kMaxListedElements
          ? fmt::format("torch.tensor({}, dtype={})", listed_elements(spec.dtype, storage), dtype)
          : fmt::format("torch.frombuffer(bytearray.fromhex(\"{}\"), dtype={}).clone()", hex_of(storage), dtype);
  if (device != "cpu") text += fmt::format(".to(\"{}\")", device);
  if (quantized)
    text = fmt::format("torch._make_per_tensor_quantized_tensor({}, {}, {})", text, python_real(spec.scale),
                       spec.zero_point);
  if (spec.layout == Layout::contiguous)
    return spec.shape.size() == 1 ? text : fmt::format("{}.reshape({})", text, python_list(spec.shape));
  return fmt::format("{}.as_strided({}, {}, {})", text, python_list(spec.shape), python_list(geometry.strides),
                     geometry.offset);
}

std::string python_tensor(const TensorSpec& spec, std::uint64_t seed, const std::string& device) {
  if (!is_sparse(spec.layout)) return dense_tensor(spec, seed, device);
  Words arguments;
  for (const TensorSpec& piece : sparse_pieces(spec, seed)) arguments.push_back(dense_tensor(piece, seed, device));
  arguments.push_back(python_list(spec.shape));
  if (spec.layout == Layout::csr) return fmt::format("torch.sparse_csr_tensor({})", join(arguments, ", "));
  return fmt::format("torch.sparse_coo_tensor({})._coalesced_({})", join(arguments, ", "),
                     spec.coalesced ? "True" : "False");
}

std::string python_integer(const Value& value, const std::string& type) {
  const std::int64_t integer = value.number.exact.value_or(0);
  if (type == "Generator") return fmt::format("torch.Generator().manual_seed({})", integer);
  if (type == "int" || value.text.empty()) return std::to_string(integer);
  if (type == "ScalarType") return python_dtype(static_cast<Dtype>(integer));
  return value.text == "mkldnn" ? "torch._mkldnn" : "torch." + value.text;
}

class ScriptWriter {
 public:
  ScriptWriter(const Program& program, std::string device) : program_(program), device_(std::move(device)) {}

  /// The statements of one pass over the program.
  [[nodiscard]] Words statements() const {
    Words lines;
    for (std::size_t step = 0; step < program_.calls.size(); ++step) add_call(step, lines);
    return lines;
  }

 private:
  void add_call(std::size_t step, Words& lines) const {
    const Call& call = program_.calls[step];
    Words arguments;
    for (std::size_t i = 0; i < call.values.size(); ++i) {
      const Parameter& parameter = call.schema.arguments[i];
      const bool by_name = parameter.keyword_only || arguments.size() < i;
      if (call.values[i].kind == Value::Kind::omitted) continue;
      std::string text =
          expression(call.values[i], base_type(parameter.type), seed_at(seed_at(program_.seed, step), i));
      if (text.find("torch.tensor(") != std::string::npos || text.find("torch.frombuffer(") != std::string::npos) {
        const std::string variable = fmt::format("{}_{}", parameter.name, step);
        lines.push_back(fmt::format("{} = {}", variable, std::exchange(text, variable)));
      }
      arguments.push_back(by_name ? fmt::format("**{{{}: {}}}", python_string(parameter.name), text) : text);
      if (by_name && parameter.name != "from" && parameter.name != "lambda")
        arguments.back() = parameter.name + "=" + text;
    }
    std::string name =
        call.schema.name.find('.') == std::string::npos ? call.schema.name + ".default" : call.schema.name;
    name.replace(name.find("::"), 2, ".");
    const auto dot = name.rfind('.');
    name = name.substr(dot + 1) == "from" ? fmt::format("getattr(torch.ops.{}, \"from\")", name.substr(0, dot))
                                          : "torch.ops." + name;
    lines.push_back(fmt::format("result_{} = {}({})", step, name, join(arguments, ", ")));
  }

  [[nodiscard]] std::string expression(const Value& value, const std::string& type, std::uint64_t seed) const {
    switch (value.kind) {
      case Value::Kind::omitted:
      case Value::Kind::none: return "None";
      case Value::Kind::boolean: return value.number.real != 0 ? "True" : "False";
      case Value::Kind::integer: return python_integer(value, type);
      case Value::Kind::real: return python_real(value.number.real);
      case Value::Kind::complex:
        return fmt::format("complex({}, {})", python_real(value.number.real), python_real(value.number.imag));
      case Value::Kind::string:
        return type == "Device" ? "torch.device(" + python_string(value.text) + ")" : python_string(value.text);
      case Value::Kind::tensor:
        return python_tensor(value.tensor, seed, device_) + (type == "Storage" ? ".untyped_storage()" : "");
      case Value::Kind::reference: return reference(value);
      case Value::Kind::list: break;
    }
    Words items;
    for (const Value& item : value.items) items.push_back(expression(item, type, seed_at(seed, items.size())));
    return "[" + join(items, ", ") + "]";
  }

  [[nodiscard]] std::string reference(const Value& value) const {
    const auto& returns = program_.calls[static_cast<std::size_t>(value.step)].schema.returns;
    const bool indexed = returns.size() > 1 || (value.output >= 0 && returns[0].type.ends_with("[]"));
    return indexed ? fmt::format("result_{}[{}]", value.step, std::max(value.output, 0))
                   : fmt::format("result_{}", value.step);
  }

  const Program& program_;
  std::string device_;
};

constexpr const char* kLeakLoop = R"(def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")


for call in range(1, 10001):
    try:
        run()
    except RuntimeError as error:  # error paths leak too
        if call == 1:
            print(error)
    if call % 1000 == 0:
        print(f"after {call} calls: {resident_bytes()} bytes resident")
        if torch.cuda.is_initialized():
            print(f"  and {torch.cuda.memory_allocated()} bytes allocated on the GPU")
)";

}  // namespace

std::string format_repro_script(const Program& program, const Result& result, const std::vector<std::string>& libraries,
                                int threads) {
  const bool leak = result.probe == "leak";
  std::string script;
  for (const Finding& finding : result.findings)
    script += printable(fmt::format("# {}: {}", name_of(finding.kind), finding.message)) + "\n";
  script +=
      printable(fmt::format("# Found with torch {} by: {}", result.torch, abbreviate(result.reproduce, 1000))) + "\n";
  script +=
      fmt::format("# A memory fault need not crash a plain run. To see it, run this script under {}.\n",
                  result.device == "cpu" ? "valgrind" : "compute-sanitizer,\n# with PYTORCH_NO_CUDA_MEMORY_CACHING=1");
  script += leak ? "import os\n\nimport torch\n" : "import torch\n";
  const auto uses_torchvision = [](const Call& call) {
    return call.schema.name.starts_with("torchvision::") || call.schema.name.starts_with("image::");
  };
  if (std::any_of(program.calls.begin(), program.calls.end(), uses_torchvision))
    script += "import torchvision  # noqa: F401\n";
  script += "\n";
  for (const std::string& library : libraries)
    script += fmt::format("torch.ops.load_library({})\n", python_string(library));
  script += fmt::format("torch.set_num_threads({})\ntorch.manual_seed({})\n\n", threads, program.seed);
  const Words statements = ScriptWriter(program, result.device).statements();
  if (leak) return script + "\ndef run():\n    " + join(statements, "\n    ") + "\n\n\n" + kLeakLoop;
  return script + join(statements, "\n") + fmt::format("\nprint(result_{})\n", program.calls.size() - 1);
}

}  // namespace memprobe
