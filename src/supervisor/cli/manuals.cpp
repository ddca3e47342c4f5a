#include "supervisor/cli/manuals.h"

#include <fmt/format.h>

#include "common/base/names.h"
#include "supervisor/cli/options.h"

namespace memprobe {
namespace {

struct Definition {
  Invocation unused;
  std::vector<Option> common = common_options(unused);
  std::vector<Choice> choices = subcommands(unused);

  [[nodiscard]] std::string command_names() const {
    Words names;
    for (const Choice& choice : choices) names.push_back(choice.command.name);
    return join(names, " ");
  }
};

bool takes_file(const Option& option) {
  const auto mentions = [&](const char* word) { return option.value_name.find(word) != std::string::npos; };
  return mentions("PATH") || mentions("FILE") || mentions("LIB") || mentions("REPORT");
}

std::string substituted(const std::string& text, std::string_view special,
                        const std::function<std::string(char)>& replacement) {
  std::string result;
  for (const char c : text) result += special.find(c) == std::string_view::npos ? std::string(1, c) : replacement(c);
  return result;
}

std::string roff(const std::string& text) {
  return "\\&" + substituted(text, "\\-'", [](char c) { return c == '\\' ? "\\e" : (c == '-' ? "\\-" : "\\(aq"); });
}

/// Filled text, in short input lines.
std::string roff_paragraph(const std::string& text) {
  std::string lines;
  std::string line;
  for (const std::string& word : split(text, ' ')) {
    if (line.size() + word.size() > 60) lines += roff(std::exchange(line, "")) + "\n";
    line += (line.empty() ? "" : " ") + word;
  }
  return lines + roff(line) + "\n";
}

std::string roff_options(const std::vector<Option>& options) {
  std::string text;
  for (const Option& option : options) {
    text += fmt::format(".TP\n\\fB{}\\fR{}\n{}", roff(option.name),
                        option.value_name.empty() ? "" : " \\fI" + roff(option.value_name) + "\\fR",
                        roff_paragraph(option.help));
  }
  return text;
}

std::string man_page(const Definition& definition) {
  std::string page =
      ".\\\" Made by `memprobe manual man`.\n.TH MEMPROBE 1 2027-01-01 \"memprobe " MEMPROBE_VERSION
      "\"\n.SH NAME\nmemprobe \\- find memory faults and leaks in PyTorch, and explain its memory use\n.SH "
      "SYNOPSIS\n.B memprobe\n"
      ".I SUBCOMMAND\n.RI [ OPTION ]...\n.SH DESCRIPTION\n" +
      roff_paragraph(
          "memprobe runs the real allocators and LibTorch kernels, and reports misalignment, leaked bytes and memory "
          "faults.") +
      ".SH COMMON OPTIONS\n" + roff_options(definition.common) + ".SH SUBCOMMANDS\n";
  for (const Choice& choice : definition.choices) {
    const Subcommand& command = choice.command;
    page += ".SS " + command.name + "\n" +
            roff_paragraph(command.description + ". Of the common options, it takes " +
                           join(choice.common_names, ", ") + ".") +
            roff_options(command.options) + ".PP\n.nf\n";
    for (const std::string& line : split(command.epilogue, '\n')) page += roff(line) + "\n";
    page += ".fi\n";
  }
  return page +
         ".SH ENVIRONMENT\n.TP\n.B MEMPROBE_TORCH\nThe default for \\-\\-torch.\n.TP\n.B NO_COLOR\nTurns colour off.\n"
         ".TP\n.BR CXX \", \" XDG_CACHE_HOME\nThe compiler for the LibTorch adapter, and where that is kept.\n.SH EXIT "
         "STATUS\n" +
         roff_paragraph(kExitCodes);
}

std::string bash_values(const std::vector<Option>& options, const std::string& command) {
  std::string text;
  for (const Option& option : options) {
    if (option.value_name.empty()) continue;
    text += fmt::format("    {}:{}) words='{}' files={} ;;\n", command, option.name, join(option.choices, " "),
                        takes_file(option) ? 1 : 0);
  }
  return text;
}

std::string option_names(const std::vector<Option>& options) {
  Words names;
  for (const Option& option : options) names.push_back(option.name);
  return join(names, " ");
}

std::string bash_completion(const Definition& definition) {
  std::string values;
  std::string options;
  for (const Choice& choice : definition.choices) {
    const Subcommand& command = choice.command;
    values += bash_values(command.options, command.name);
    options += fmt::format("    {}:*) words+=' {}' files={} ;;\n", command.name, option_names(command.options),
                           !command.takes_operands() ? 0 : 1);
  }
  return fmt::format(R"(# shellcheck shell=bash
# Made by `memprobe manual bash`.
_memprobe() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} option=${{COMP_WORDS[COMP_CWORD - 1]}} command='' word listed='' files=0
  local commands='{0}' words='--help {1}'
  for word in "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"; do
    [[ -z $command && " $commands " == *" $word "* ]] && command=$word
  done
  [[ $current == = ]] && current=''
  [[ $option == = ]] && option=${{COMP_WORDS[COMP_CWORD - 2]}}
  case $command:$option in
{2}{3}{4}    *) words+=" --version $commands" ;;
  esac
  [[ $current == *,* ]] && listed=${{current%,*}},
  [[ $words == --help* && -n $command && $current != -* ]] && ((files)) && words=''
  mapfile -t COMPREPLY < <(compgen -P "$listed" -W "$words" -- "${{current##*,}}"; ((files)) && compgen -f -- "$current")
  ((files)) && compopt -o filenames 2>/dev/null
  return 0
}}
complete -F _memprobe memprobe
)",
                     definition.command_names(), option_names(definition.common), values,
                     bash_values(definition.common, "*"), options);
}

std::string zsh_text(const std::string& text) {
  return substituted(text, "[]:'\\", [](char c) { return c == '\'' ? "'\\''" : std::string{'\\', c}; });
}

std::string zsh_options(const std::vector<Option>& options) {
  std::string text;
  for (const Option& option : options) {
    std::string action = takes_file(option) ? "_files" : " ";
    if (!option.choices.empty())
      action =
          fmt::format("{}compadd - {}", option.value_name == "LIST" ? "_sequence " : "", join(option.choices, " "));
    const std::string value =
        option.value_name.empty() ? "" : fmt::format(":{}:{}", zsh_text(option.value_name), zsh_text(action));
    text += fmt::format("\n    '*{}{}[{}]{}'", option.name, value.empty() ? "" : "=", zsh_text(option.help), value);
  }
  return text;
}

std::string zsh_completion(const Definition& definition) {
  std::string listing;
  std::string cases;
  for (const Choice& choice : definition.choices) {
    const Subcommand& command = choice.command;
    listing += fmt::format("\n    '{}:{}'", command.name, zsh_text(command.description));
    cases += fmt::format("  {}) own=({}{}) ;;\n", command.name, zsh_options(command.options),
                         !command.takes_operands() ? "" : " '*:file:_files'");
  }
  return fmt::format(R"(#compdef memprobe
# Made by `memprobe manual zsh`.
local state line
local -a own commands=({}) common=('--help[Print help]'{})
_arguments $common '--version[Print the version]' '1:subcommand:{{_describe subcommand commands}}' '*::option:->own'
[[ $state == own ]] || return
case $line[1] in
{}esac
_arguments $common $own
)",
                     listing, zsh_options(definition.common), cases);
}

std::string fish_text(const std::string& text) {
  return "'" + substituted(text, "'\\", [](char c) { return std::string{'\\', c}; }) + "'";
}

std::string fish_options(const std::vector<Option>& options, const std::string& start) {
  std::string text;
  for (const Option& option : options) {
    const std::string value = option.value_name.empty() ? "" : (takes_file(option) ? " -rF" : " -x");
    const std::string choices = option.choices.empty() ? "" : " -a " + fish_text(join(option.choices, " "));
    text += fmt::format("{} -l {}{}{} -d {}\n", start, option.name.substr(2), value, choices, fish_text(option.help));
  }
  return text;
}

std::string fish_completion(const Definition& definition) {
  std::string text = "# Made by `memprobe manual fish`.\ncomplete -c memprobe -f\n" +
                     fish_options(definition.common, "complete -c memprobe");
  for (const Choice& choice : definition.choices) {
    const Subcommand& command = choice.command;
    const std::string inside = fmt::format("complete -c memprobe -n '__fish_seen_subcommand_from {}'", command.name);
    text += fmt::format("complete -c memprobe -n 'not __fish_seen_subcommand_from {}' -a {} -d {}\n",
                        definition.command_names(), command.name, fish_text(command.description));
    text += fish_options(command.options, inside) + (!command.takes_operands() ? "" : inside + " -F\n");
  }
  return text;
}

}  // namespace

std::string generate_manual(const std::string& name) {
  const std::array writers{man_page, bash_completion, zsh_completion, fish_completion};
  const Definition definition;
  return writers.at(parse_choice(name, {"man", "bash", "zsh", "fish"}))(definition);
}

}  // namespace memprobe
