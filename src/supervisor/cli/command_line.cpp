#include "supervisor/cli/command_line.h"

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/names.h"
#include "supervisor/detectors/table.h"

namespace memprobe {
namespace {

void add_option(CLI::App& app, const Option& option, const std::string& group) {
  const auto apply = [&option](const std::string& text) {
    try {
      option.apply(text);
    } catch (const UsageError& error) {
      throw UsageError(option.name + ": " + error.what());
    }
  };
  if (option.value_name.empty()) {
    app.add_flag_callback(
           option.name, [apply] { apply(""); }, option.help)
        ->disable_flag_override()
        ->group(group);
    return;
  }
  const auto apply_each = [apply](const CLI::results_t& texts) {
    std::for_each(texts.begin(), texts.end(), apply);
    return true;
  };
  app.add_option(option.name, apply_each, option.help)
      ->type_name(option.value_name)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->group(group);
}

std::string did_you_mean(const std::string& word, const Words& known) {
  const Words near = near_matches(word, known, 3);
  return near.empty() ? "" : "; did you mean " + join(near, " or ") + "?";
}

/// Sorts the words before CLI11 sees them. CLI11 splits `[0,1]`, drops `[]` and takes `-inf` for an option, so operator
/// arguments go round it, and each option is joined to its value.
class WordSorter {
 public:
  WordSorter(const std::vector<Option>& common, const std::vector<Choice>& choices)
      : common_(common), choices_(choices) {}

  void sort(const Words& words) {
    bool options_ended = false;
    for (auto word = words.begin(); word != words.end(); ++word) {
      if (options_ended || !is_option(*word)) {
        options_ended = options_ended || (command_ != nullptr && command_->take_command);
        take_operand(*word);
      } else if (*word == "--") {
        options_ended = true;
      } else if (*word == "--then" && command_ != nullptr && command_->take_calls) {
        steps_.resize(std::max<std::size_t>(steps_.size(), 1) + 1);
      } else {
        take_option(word, words.end());
      }
    }
    if (asks_for_help_) for_cli11_.emplace_back("--help");
  }

  [[nodiscard]] const Choice* choice() const { return choice_; }
  [[nodiscard]] const Words& for_cli11() const { return for_cli11_; }
  [[nodiscard]] const Words& operands() const { return operands_; }
  [[nodiscard]] Words common_words() const {
    Words words;
    for (const std::string& word : for_cli11_) {
      const std::string name = word.substr(0, word.find('='));
      const bool is_common =
          std::any_of(common_.begin(), common_.end(), [&](const Option& option) { return option.name == name; });
      if (is_common && name != "--format" && name != "--json" && name != "--output") words.push_back(word);
    }
    return words;
  }
  [[nodiscard]] const Steps& steps() const { return steps_; }

 private:
  static bool is_option(const std::string& word) { return word.starts_with("--") || word == "-h" || word == "-V"; }

  void take_option(Words::const_iterator& word, Words::const_iterator end) {
    const auto equals = word->find('=');
    last_option_ = nullptr;
    if (*word == "-h" || *word == "--help" || *word == "-V" || *word == "--version") return for_cli11_.push_back(*word);
    const Option& option = find_option(word->substr(0, equals));
    last_option_ = &option;
    if (option.value_name.empty()) return for_cli11_.push_back(*word);
    const bool follows = equals == std::string::npos && word + 1 != end && !(word + 1)->starts_with("--");
    const std::string value = follows ? *++word : word->substr(std::min(equals, word->size() - 1) + 1);
    if (value.empty())
      throw UsageError(fmt::format("{} needs a value, {}: {}", option.name, option.value_name, option.help));
    for_cli11_.push_back(option.name + "=" + value);
  }

  [[nodiscard]] const Option& find_option(const std::string& name) const {
    Words known;
    for (const auto* options : {command_ != nullptr ? &command_->options : &common_, &common_}) {
      for (const Option& option : *options) {
        if (option.name == name) return option;
        known.push_back(option.name);
      }
    }
    if (command_ == nullptr)
      throw UsageError(fmt::format("{} is not a common option, and a subcommand's own go after it{}", quote(name),
                                   did_you_mean(name, known)));
    throw UsageError(fmt::format("{} has no option {}{}", command_->name, quote(name), did_you_mean(name, known)));
  }

  void take_operand(const std::string& word) {
    if (command_ == nullptr) return take_subcommand(word);
    if (last_option_ != nullptr && last_option_->takes_more)
      return for_cli11_.push_back(last_option_->name + "=" + word);
    if (command_->take_words || command_->take_command) return operands_.push_back(word);
    if (!command_->take_calls)
      throw UsageError(fmt::format("{} takes options only, and {} is none", command_->name, quote(word)));
    if (steps_.empty()) steps_.emplace_back();
    steps_.back().push_back(word);
  }

  void take_subcommand(const std::string& word) {
    if (word == "help") return void(asks_for_help_ = true);
    Words names;
    for (const Choice& choice : choices_) {
      if (choice.command.name == word) {
        choice_ = &choice;
        command_ = &choice.command;
      }
      names.push_back(choice.command.name);
    }
    if (command_ == nullptr)
      throw UsageError(fmt::format("{} is not one of the subcommands {}{}", quote(word), join(names, ", "),
                                   did_you_mean(word, names)));
    for_cli11_.push_back(word);
  }

  const std::vector<Option>& common_;
  const std::vector<Choice>& choices_;
  const Choice* choice_ = nullptr;
  const Subcommand* command_ = nullptr;
  const Option* last_option_ = nullptr;
  bool asks_for_help_ = false;
  Words for_cli11_;
  Words operands_;
  Steps steps_;
};

void take_operands(const WordSorter& sorter, const Subcommand& command) {
  for (const Words& step : sorter.steps()) {
    if (step.empty()) throw UsageError("--then stands between two calls: OP ARG... --then OP ARG...");
  }
  if (command.take_calls) command.take_calls(sorter.steps());
  if (command.take_words) command.take_words(sorter.operands());
  if (command.take_command) command.take_command(sorter.operands());
}

void refuse_for_program(const Invocation& invocation, const std::string& name) {
  const Settings& settings = invocation.settings;
  if (settings.devices.size() != 1)
    throw UsageError(name + " takes one --device: cpu, a type such as cuda, or TYPE:N; make a run for each");
  const Sanitizer own = settings.devices[0] == "cpu" ? Sanitizer::guard : Sanitizer::compute_sanitizer;
  if (settings.sanitizer != Sanitizer::automatic && settings.sanitizer != own)
    throw UsageError(name +
                     " takes no other --sanitizer than the guard heap on the CPU, and compute-sanitizer on a GPU");
}

/// Newer versions of CLI11 would run the lines of an example together.
void set_help_layout(auto& formatter) {
  formatter.column_width(30);
  if constexpr (requires { formatter.enable_footer_formatting(false); }) formatter.enable_footer_formatting(false);
}

/// Refuses the common options that the subcommand has no use for, and fills in the defaults.
void complete(Invocation& invocation, const std::string& name) {
  const ProbeTraits traits = invocation.probe != nullptr ? invocation.probe->traits : ProbeTraits{};
  Settings& settings = invocation.settings;
  for (const auto& [option, given] : {std::pair{"--sweep", settings.sweep != 0},
                                      {"--shrink", settings.shrink},
                                      {"--repro", !invocation.repro.empty()}}) {
    if (given && !traits.sweeps)
      throw UsageError(fmt::format("{} is for {}, not {}", option, probe_names(&ProbeTraits::sweeps), name));
  }
  if (!settings.keep.empty() && settings.sweep == 0 && !settings.shrink && !traits.searches)
    throw UsageError("--keep is for --sweep, --shrink and hunt");
  if (traits.searches && settings.expect)
    throw UsageError("--expect is for one case; " + name + " takes --ignore and --baseline");
  settings.searches = traits.searches;
  if (traits.plants_faults && (settings.expect || !settings.ignore.empty()))
    throw UsageError("--expect and --ignore are not for " + name + ", whose cases have their own expectations");
  if (settings.devices.empty()) settings.devices = {"cpu"};
  check_sanitizer_fits_devices(settings);
  settings.writes_profile = std::ranges::count(invocation.outputs, Format::pprof, &Output::format) != 0;
  if (settings.writes_profile && !traits.runs_program && name != "inspect" && name != "report")
    throw UsageError("the format pprof is for run --peak, run --leaks, fit, inspect and report, not " + name);
  settings.data_on_stdout = std::ranges::any_of(
      invocation.outputs, [](const Output& one) { return one.format != Format::text && one.path.empty(); });
  if (traits.runs_program) return refuse_for_program(invocation, name);
  const std::string inherited = environment_variable("MEMPROBE_TORCH");
  if (settings.torches.empty() && !inherited.empty()) settings.torches = {torch_path(inherited)};
}

void refuse_unused_options(const Words& given, const std::vector<Option>& common, const Choice& choice,
                           const std::vector<Choice>& choices) {
  for (const std::string& word : given) {
    const std::string name = word.substr(0, word.find('='));
    if (std::ranges::count(common, name, &Option::name) == 0 || choice.takes(name)) continue;
    Words takers;
    for (const Choice& one : choices) {
      if (one.takes(name)) takers.push_back(one.command.name);
    }
    throw UsageError(fmt::format("{} is not for {}. It is for {}", name, choice.command.name, join(takers, ", ")));
  }
}

/// CLI11 does not see the operands, so it cannot name them.
class HelpFormatter : public CLI::Formatter {
 public:
  explicit HelpFormatter(const Choice* choice) : choice_(choice) {}

  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    if (choice_ == nullptr) return "Usage: memprobe SUBCOMMAND [OPTIONS]\n       memprobe help SUBCOMMAND\n";
    return std::string(trim(fmt::format("Usage: memprobe {} [OPTIONS] {}", choice_->command.name, choice_->operands))) +
           "\n";
  }

 private:
  const Choice* choice_;
};

std::variant<Invocation, Reply> parse(const Words& words, bool allows_unused_options) {
  Invocation invocation;
  const std::vector<Option> common = common_options(invocation);
  const std::vector<Choice> choices = subcommands(invocation);
  WordSorter sorter(common, choices);
  sorter.sort(words);

  CLI::App app(
      "Finds leaks, out-of-bounds accesses and misaligned allocations in PyTorch, and explains its memory use.",
      "memprobe");
  app.formatter(std::make_shared<HelpFormatter>(sorter.choice()));
  app.set_version_flag("-V,--version", "memprobe " MEMPROBE_VERSION);
  app.footer(std::string(kExamples) + "\n\nExit codes: " + kExitCodes);
  set_help_layout(*app.get_formatter());
  app.require_subcommand(0, 1);
  for (const Option& option : common) add_option(app, option, "");  // the help of each subcommand has them
  for (const Choice& choice : choices) {
    const Subcommand& command = choice.command;
    CLI::App* sub = app.add_subcommand(command.name, command.description)->footer(command.epilogue)->fallthrough();
    if (&choice != sorter.choice()) continue;  // setting up every option would take a millisecond
    for (const Option& option : command.options) add_option(*sub, option, "Options");
    for (const Option& option : common) add_option(*sub, option, choice.takes(option.name) ? "Common options" : "");
  }
  try {
    app.parse(Words(sorter.for_cli11().rbegin(), sorter.for_cli11().rend()));
  } catch (const CLI::CallForHelp&) {
    return Reply{app.help()};
  } catch (const CLI::CallForVersion& version) {
    return Reply{std::string(version.what()) + "\n"};
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  const Choice* choice = sorter.choice();
  if (choice == nullptr) throw UsageError("a subcommand is needed\n\n" + app.help());
  invocation.action = choice->action;
  invocation.probe = choice->probe;
  invocation.planner = choice->planner;
  invocation.take_plan_line = choice->command.take_plan_line;
  invocation.common_words = sorter.common_words();
  choose_formats(invocation);
  take_operands(sorter, choice->command);
  if (const std::string text = choice->command.reply ? choice->command.reply() : ""; !text.empty()) {
    if (sorter.for_cli11().size() > 2) throw UsageError("the list is plain text on stdout, and takes no other option");
    return Reply{text};
  }
  if (!allows_unused_options) refuse_unused_options(sorter.for_cli11(), common, *choice, choices);
  complete(invocation, choice->command.name);
  return invocation;
}

}  // namespace

std::variant<Invocation, Reply> parse_command_line(const Words& words) { return parse(words, false); }

std::variant<Invocation, Reply> parse_plan_line(const Words& words) { return parse(words, true); }

}  // namespace memprobe
