#include "supervisor/probes/fit/fit.h"

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/numbers.h"
#include "supervisor/probes/run/run.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

constexpr std::int64_t kAllSteps = INT32_MAX;

std::string writable_path(const std::string& text) {
  std::error_code error;
  const fs::path path = fs::canonical(text, error);
  if (error) throw UsageError(quote(text) + " must exist: " + error.message());
  return path;
}

Words words_of(const FitOptions& options, const std::string& card) {
  Words words{"--gpu", card};
  if (options.gpus != 1) words.insert(words.end(), {"--gpus", std::to_string(options.gpus)});
  if (options.steps != 0)
    words.insert(words.end(), {"--steps", options.steps == kAllSteps ? "all" : std::to_string(options.steps)});
  for (const std::string& path : options.writable) words.insert(words.end(), {"--allow-write", path});
  if (options.has_network) words.emplace_back("--allow-network");
  return words;
}

}  // namespace

Subcommand fit_command(FitOptions& options) {
  const auto take_command = [&](const Words& command) {
    if (options.lists_cards) return;
    if (command.empty() || options.cards.empty())
      throw UsageError(
          "fit needs a card and a command, such as: memprobe fit --gpu h100 -- python train.py. --gpu list shows the "
          "cards");
    options.command = command;
  };
  const auto add_cards = [&](Text text) {
    options.lists_cards = options.lists_cards || lowercase(text) == "list";
    if (!options.lists_cards) append_each(options.cards, text, parse_card);
  };
  return {
      .description = "Tell whether a job fits on a GPU, without having one",
      .epilogue =
          "-- COMMAND... is a job that uses a CUDA build of PyTorch. It runs on a simulated card, and nothing that it "
          "writes "
          "lasts. For an argument {} or X={}, the largest whole number that fits is searched.\n\nExamples:\n  "
          "memprobe fit --gpu rtx-3090,h100 -- python finetune.py\n  memprobe fit --gpu a100-40gb -- python "
          "finetune.py --batch-size {}\n  "
          "memprobe fit --gpu h100 --gpus 8 -- torchrun --nproc-per-node 8 train.py\n  memprobe fit --gpu list",
      .options = {{"--gpu", "CARD,...",
                   "The cards to try, such as h100, or a size such as 48GiB; list prints the known ones", add_cards},
                  {"--gpus", "N", "Run the job as the first of N ranks, each with such a card (default 1)",
                   [&](Text text) { options.gpus = static_cast<int>(parse_integer(text, 1, kMostSimulatedGpus)); }},
                  {"--steps", "N",
                   "End the job after N steps of its optimizer, or never with all (default: once its peak has settled)",
                   [&](Text text) {
                     options.steps = lowercase(text) == "all" ? kAllSteps : parse_integer(text, 1, kAllSteps);
                   }},
                  {"--allow-write", "PATH", "Keep what the job writes to this file or folder; may repeat",
                   [&](Text text) { append(options.writable, {writable_path(text)}); }},
                  {"--allow-network", "", "Let the job reach other hosts, such as a hub or a tracker",
                   [&](Text) { options.has_network = true; }}},
      .take_command = take_command,
      .reply = [&] { return options.lists_cards ? describe_cards() : ""; }};
}

std::vector<Case> plan_fit(const FitOptions& options, const Catalog& /*catalog*/, const Settings& settings) {
  const std::string allocator =
      environment_variable("PYTORCH_ALLOC_CONF") + environment_variable("PYTORCH_CUDA_ALLOC_CONF");
  std::vector<Case> cases;
  for (const auto& [name, card] : options.cards) {
    CaseLabel label = label_of_command(options.command);
    label.card = name;
    label.words = words_of(options, name);
    label.params.update({{"gpu", name}, {"gpus", options.gpus}, {"memory_bytes", card.memory_bytes}});
    if (options.gpus != 1) label.name = "gpus=" + std::to_string(options.gpus) + "," + label.name;
    ProgramRequest request{
        options.command, {.peak = true, .on_gpu = true}, settings.timeout_seconds, settings.data_on_stdout};
    request.options.simulation = {.card = card, .gpus = options.gpus, .steps = options.steps};
    request.device = "cuda";
    request.fit = {name, options.writable, options.has_network, std::ranges::any_of(options.command, is_searched_word),
                   allocator.find("expandable_segments:True") != std::string::npos};
    cases.push_back({.label = std::move(label), .work = std::move(request), .rules = {.lists_every_fault = true}});
  }
  return cases;
}

}  // namespace memprobe
