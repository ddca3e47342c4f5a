#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <optional>

#include "cli/command_line.h"
#include "cli/output_file.h"
#include "cli/progress_line.h"
#include "core/errors.h"
#include "core/npy.h"
#include "probes/selftest.h"
#include "report/json.h"
#include "report/repro_script.h"
#include "report/tally.h"
#include "report/text.h"
#include "runner/interrupt.h"
#include "runner/library_cache.h"
#include "runner/session.h"

namespace memprobe {
namespace {

constexpr int kExitUsage = 2;
constexpr int kExitNotChecked = 3;

void tell(const std::string& message) {
  std::string text = "memprobe: ";
  for (std::size_t start = 0; start < message.size();) {
    const std::size_t end = std::min(message.find('\n', start), message.size());
    text += printable(message.substr(start, end - start)) + "\n";
    start = end + 1;
  }
  write_all(STDERR_FILENO, text);
}

TensorSpec read_npy(const std::string& path) {
  try {
    return parse_npy(absolute_path(path), map_file(path).text());
  } catch (const CannotCheck& error) {
    throw UsageError(error.what());
  }
}

std::vector<Case> plan(const Invocation& invocation, const Catalog& catalog, const Settings& settings) {
  const std::string& name = invocation.subcommand;
  if (name == "align") return plan_align(invocation.align, settings);
  if (name == "leak") return plan_leak(invocation.leak, catalog, read_npy, settings);
  if (name == "topk") return plan_topk(invocation.topk, catalog, settings);
  if (name == "roialign") return plan_roialign(invocation.roialign, catalog, settings);
  if (name == "pin") return plan_pin(invocation.pin, settings);
  if (name == "op") return {plan_op(invocation.steps, catalog, read_npy, settings)};
  return plan_selftest({helper_path("libmemprobe-malloc-8.so"), helper_path("libmemprobe-malloc-16.so"),
                        shared_path("selftest/planted_pin.py")},
                       catalog, settings);
}

int prepare(const RunOptions& options) {
  if (options.torches.empty()) throw UsageError("prepare needs --torch PATH");
  for (const std::string& path : options.torches) {
    const TorchInstall torch = find_torch_at(path);
    for (const TorchLibrary library : {TorchLibrary::adapter, TorchLibrary::selftest})
      LibraryCache::install(library, torch);
  }
  return 0;
}

/// A reader that has gone, as `head` does, is no failure.
void print(const std::string& text) {
  if (!write_all(STDOUT_FILENO, text) && errno != EPIPE) throw CannotCheck(with_errno("cannot write to stdout", errno));
}

/// A report that cannot go to its file goes to stdout, so that the run is not lost.
void deliver(const Report& report, Format format, const std::optional<OutputFile>& output) {
  const std::string text = format == Format::json ? format_json(report) : format_text(report);
  if (!output) return print(text);
  try {
    output->write(text);
    tell(format_summary(report));
  } catch (const CannotCheck&) {
    print(text);
    throw;
  }
}

void write_repro(const Run& run, const Invocation& invocation, const OutputFile& file) {
  if (!run.first_failure) return tell("nothing was found, so " + quote(invocation.repro) + " was not written");
  const auto& [planned, result] = *run.first_failure;
  file.write(format_repro_script(*program_of(planned.work), result, invocation.run.libraries, invocation.run.threads));
}

int execute(const Invocation& invocation) {
  if (invocation.subcommand == "prepare") return prepare(invocation.run);
  std::optional<OutputFile> output;
  std::optional<OutputFile> repro;
  if (!invocation.output.empty()) output.emplace("--output", invocation.output);
  if (!invocation.repro.empty()) repro.emplace("--repro", invocation.repro);

  const Run run = [&] {
    ProgressLine progress;
    return run_probe(
        [&](const Catalog& catalog, const Settings& settings) { return plan(invocation, catalog, settings); },
        invocation.run, [&](std::size_t done, std::size_t total) { progress.update(done, total); });
  }();
  throw_if_interrupted();
  const int exit_code = Tally(run.report).exit_code();
  try {
    deliver(run.report, invocation.format, output);
    if (repro) write_repro(run, invocation, *repro);
  } catch (const CannotCheck& error) {
    tell(error.what());
    return exit_code == 0 ? kExitNotChecked : exit_code;
  }
  return exit_code;
}

void prepare_process() {
  // A closed standard descriptor would be handed out again, and the report would go into a socket.
  for (int fd = open("/dev/null", O_RDONLY); fd >= 0; fd = open("/dev/null", O_RDONLY)) {
    if (fd <= STDERR_FILENO) continue;
    close(fd);
    break;
  }
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  catch_interrupts();
}

int run(const Words& words) {
  prepare_process();
  try {
    const auto parsed = parse_command_line(words);
    if (const auto* invocation = std::get_if<Invocation>(&parsed)) return execute(*invocation);
    print(std::get<Reply>(parsed).text);
    return 0;
  } catch (const Interrupted&) {
    die_of_interrupt();
  } catch (const UsageError& error) {
    tell(error.what());
    return kExitUsage;
  } catch (const std::exception& error) {
    tell(error.what());
    return kExitNotChecked;
  }
}

}  // namespace
}  // namespace memprobe

int main(int argc, char** argv) { return memprobe::run({argv + 1, argv + argc}); }
