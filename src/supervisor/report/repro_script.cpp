#include "supervisor/report/repro_script.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/tensor/bind.h"

#include "common/base/names.h"

#include "common/tensor/tensor_data.h"
#include "supervisor/report/python_literals.h"
#include "supervisor/report/repro_helpers.h"

namespace memprobe {
namespace {

bool is_python_keyword(const std::string& name) {
  static const Words keywords = split(
      "and as assert async await break class continue def del elif else except finally for from global if import "
      "in is lambda nonlocal not or pass raise return try while with yield None True False",
      ' ');
  return std::find(keywords.begin(), keywords.end(), name) != keywords.end();
}

/// `torch.ops.aten.add.Tensor`
std::string python_operator(const std::string& name) {
  std::string text = "torch.ops";
  for (const std::string& part :
       split(replaced(name, "::", ".") + (name.find('.') == std::string::npos ? ".default" : ""), '.'))
    text = is_python_keyword(part) ? fmt::format("getattr({}, \"{}\")", text, part) : fmt::format("{}.{}", text, part);
  return text;
}

/// What the script does to show the finding, besides making the calls.
enum class Proof { none, growth, two_fills, changed_input, plain_call };

class ScriptWriter {
 public:
  ScriptWriter(const Program& program, std::string device, Proof proof)
      : program_(program), device_(std::move(device)), proof_(proof) {}

  /// The statements of one pass over the program.
  [[nodiscard]] Words statements() const {
    Words lines;
    if (program_.backward) lines.emplace_back("leaves = []");
    for (std::size_t step = 0; step < program_.calls.size(); ++step) add_call(step, lines);
    if (program_.backward) {
      lines.push_back(fmt::format("gradients = backward(result_{}, leaves)", program_.calls.size() - 1));
      if (keeps_outputs()) lines.emplace_back("outputs.append(gradients)");
    }
    return lines;
  }

 private:
  [[nodiscard]] bool keeps_outputs() const { return proof_ == Proof::two_fills || proof_ == Proof::plain_call; }

  /// The tensors of an argument, made contiguous or marked for the backward pass where the program wants that.
  [[nodiscard]] std::string prepared(const Call& call, std::size_t index, const std::string& tensors) const {
    const Words& left_out = program_.without_gradient;
    const bool needs_gradient = program_.backward && may_get_gradient(call, index) &&
                                std::count(left_out.begin(), left_out.end(), call.schema.arguments[index].name) == 0;
    const std::string placed = program_.plain ? fmt::format("plain({})", tensors) : tensors;
    return needs_gradient ? fmt::format("with_gradient({}, leaves)", placed) : placed;
  }

  void add_call(std::size_t step, Words& lines) const {
    const Call& call = program_.calls[step];
    Words arguments;
    for (std::size_t i = 0; i < call.values.size(); ++i) {
      const Parameter& parameter = call.schema.arguments[i];
      const bool by_name = parameter.keyword_only || arguments.size() < i;
      if (call.values[i].kind == Value::Kind::omitted) continue;
      Unwritten unwritten = Unwritten::none;
      if (proof_ == Proof::two_fills) unwritten = is_pure_output(call, i) ? Unwritten::all : Unwritten::gaps;
      std::string text =
          expression(call.values[i], base_type(parameter.type), seed_at(seed_at(program_.seed, step), i), unwritten);
      bool holds_tensors = false;
      for_each_tensor(call.values[i], [&](const TensorSpec&) { holds_tensors = true; });
      if (holds_tensors) {
        text = prepared(call, i, text);
        const std::string variable =
            fmt::format("{}_{}", parameter.name == "result" ? "result_argument" : parameter.name, step);
        lines.push_back(fmt::format("{} = {}", variable, std::exchange(text, variable)));
      }
      if (proof_ == Proof::changed_input && !parameter.written && base_type(parameter.type) == "Tensor")
        lines.push_back(fmt::format("inputs.append(({0}, {1}, state({1})))", python_string(parameter.name), text));
      const bool is_returned = !call.schema.returns.empty() && call.schema.returns[0].written;
      if (keeps_outputs() && parameter.written && !is_returned)
        lines.push_back(fmt::format("outputs.append({})", text));
      if (by_name)
        text = is_python_keyword(parameter.name) ? fmt::format("**{{\"{}\": {}}}", parameter.name, text)
                                                 : fmt::format("{}={}", parameter.name, text);
      arguments.push_back(text);
    }
    lines.push_back(fmt::format("result_{} = {}({})", step, python_operator(call.schema.name), join(arguments, ", ")));
    if (keeps_outputs()) lines.push_back(fmt::format("outputs.append(result_{})", step));
  }

  [[nodiscard]] std::string expression(const Value& value, const std::string& type, std::uint64_t seed,
                                       Unwritten unwritten) const {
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
        return python_tensor(value.tensor, seed, device_, unwritten) + (type == "Storage" ? ".untyped_storage()" : "");
      case Value::Kind::reference: return reference(value);
      case Value::Kind::list: break;
    }
    Words items;
    for (const Value& item : value.items)
      items.push_back(expression(item, type, seed_at(seed, items.size()), unwritten));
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
  Proof proof_;
};

Proof proof_for(const Result& result, bool has_plain) {
  if (result.params.contains("iterations")) return Proof::growth;
  const FindingKind kind = result.findings.at(0).kind;
  if (kind == FindingKind::wrong_result && has_plain) return Proof::plain_call;
  if (kind == FindingKind::uninitialized && result.device == "cpu") return Proof::two_fills;
  return kind == FindingKind::input_modified ? Proof::changed_input : Proof::none;
}

std::string header(const Result& result, Proof proof) {
  // Python takes `coding=` in the first two lines for the file's encoding, so those hold none of the user's text.
  std::string text = "#!/usr/bin/env python3\n# Written by memprobe. It needs only PyTorch.\n";
  for (const Finding& finding : result.findings)
    text += printable(fmt::format("# {}: {}", name_of(finding.kind), finding.message)) + "\n";
  text +=
      printable(fmt::format("# Found with torch {} by: {}", result.torch, abbreviate(result.reproduce, 1000))) + "\n";
  if (proof != Proof::none) return text;
  if (result.device != "cpu" && !result.device.starts_with("cuda"))
    return text + "# A memory fault need not crash a plain run. The command above shows it.\n";
  return text + fmt::format("# A memory fault need not crash a plain run. To see it, run this script under {}.\n",
                            result.device == "cpu" ? "valgrind"
                                                   : "compute-sanitizer,\n# with PYTORCH_NO_CUDA_MEMORY_CACHING=1");
}

std::string imports(const Program& program, const Settings& settings, Proof proof) {
  const Words& libraries = settings.libraries;
  std::string text;
  if (proof == Proof::two_fills || !libraries.empty()) text += "import ctypes\n";
  if (proof == Proof::two_fills || proof == Proof::growth) text += "import os\n";
  if (proof == Proof::two_fills || proof == Proof::changed_input || proof == Proof::plain_call) text += "import sys\n";
  if (proof == Proof::two_fills) text += kWithoutMallocCache;
  text += "\nimport torch\n";
  for (const std::string& module : settings.imports) text += fmt::format("__import__({})\n", python_string(module));
  text += "\n\n";
  if (program.backward || proof == Proof::plain_call) text += kFlatten;
  if (program.backward) text += kBackward;
  if (proof == Proof::plain_call) text += kPlain;
  if (proof == Proof::two_fills || proof == Proof::changed_input) text += kContents;
  if (proof == Proof::changed_input) text += kState;
  if (!libraries.empty()) text += kLoadLibrary;
  for (const std::string& library : libraries) text += fmt::format("load_library({})\n", python_string(library));
  const auto from_torchvision = std::find_if(program.calls.begin(), program.calls.end(), [](const Call& call) {
    return call.schema.name.starts_with("torchvision::") || call.schema.name.starts_with("image::");
  });
  if (from_torchvision == program.calls.end()) return text;
  if (libraries.empty()) return replaced(text, "import torch\n", "import torch\nimport torchvision  # noqa: F401\n");
  // The user's library may be a build of torchvision, and then the installed one must stay out.
  return text +
         fmt::format("try:\n    {}\nexcept (AttributeError, RuntimeError):\n    import torchvision  # noqa: F401\n",
                     python_operator(from_torchvision->schema.name));
}

}  // namespace

std::string format_repro_script(const Work& work, const Result& result, const Settings& settings) {
  const auto* request = std::get_if<OperatorRequest>(&work);
  const Proof proof = proof_for(result, request != nullptr && (request->plain || request->on_cpu));
  const bool against_cpu = request != nullptr && request->on_cpu && !result.findings.at(0).wrong_values.empty();
  const Program& program = *program_of(work);
  const auto statements_of = [&](Program calls, const std::string& device) {
    calls.without_gradient = result.params.value("without_gradient", Words());
    Words lines = ScriptWriter(calls, device, proof).statements();
    lines.insert(lines.begin(), fmt::format("torch.manual_seed({})", program.seed));
    return lines;
  };
  const Words statements = statements_of(program, result.device);
  const std::string start = header(result, proof) + imports(program, settings, proof) +
                            fmt::format("torch.set_num_threads({})\n", settings.threads);
  if (proof == Proof::plain_call) {
    const auto function = [](const char* name, const Words& lines) {
      return fmt::format("\n\ndef {}():\n    outputs = []\n    {}\n    return outputs\n", name, join(lines, "\n    "));
    };
    const Words other = against_cpu ? statements_of(*request->on_cpu, "cpu")
                                    : statements_of(request->plain.value_or(program), result.device);
    return start + function("run", statements) + function("run_plain", other) + "\n\n" +
           (against_cpu ? kCompareWithCpu : kCompareWithPlain);
  }
  if (proof == Proof::growth || proof == Proof::two_fills)
    return start + "\n\ndef run():\n    " + join(statements, "\n    ") + "\n\n\n" +
           (proof == Proof::growth ? kLeakLoop : kTwoFills);
  if (proof == Proof::changed_input) return start + "inputs = []\n" + join(statements, "\n") + "\n" + kChangedInputs;
  return start + join(statements, "\n") + fmt::format("\nprint(result_{})\n", program.calls.size() - 1);
}

}  // namespace memprobe
