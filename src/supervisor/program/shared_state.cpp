#include "supervisor/program/shared_state.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <random>

#include "common/base/errors.h"
#include "supervisor/libtorch/torch_install.h"

namespace memprobe {
namespace {

template <std::size_t kBytes>
void store_text(FixedText<kBytes>& text, const std::string& value) {
  value.copy(text.data(), kBytes - 1);
}

std::string torch_version_of(const fs::path& libc10) {
  std::error_code error;
  const fs::path folder = fs::canonical(libc10.parent_path(), error);
  try {
    return error ? "" : find_torch_at(folder.parent_path()).version;
  } catch (const CannotCheck&) {
    return "";  // a program may carry its libraries in a layout of its own
  }
}

}  // namespace

SharedState::SharedState(const ProgramOptions& options, const char* library)
    : folder_(temporary_path() / "memprobe-run-") {
  const UniqueFd file(open(path().c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file || !write_all(file.get(), std::string(sizeof(ProgramState), 0)))
    throw CannotCheck(with_errno("cannot write " + quote(path()), errno));
  pages_ = Mapping(mmap(nullptr, sizeof(ProgramState), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0),
                   sizeof(ProgramState));
  if (pages_.bytes().empty()) throw CannotCheck(with_errno("cannot map " + quote(path()), errno));
  state_ = new (pages_.bytes().data()) ProgramState{.options = options};
  store_text(state_->socket_name, fmt::format("memprobe-run-{}-{:x}", getpid(), std::random_device()()));
  store_text(state_->preload, preloadable(helper_path(library)));
  store_text(state_->python_folder, shared_path("python"));
  if (options.records) store_text(state_->record_file, folder() / "calls");
}

/// LD_PRELOAD has no way to quote a blank or a colon.
std::string SharedState::preloadable(const fs::path& library) const {
  const auto is_plain = [](const fs::path& path) { return path.string().find_first_of(" :") == std::string::npos; };
  std::error_code error;
  if (!fs::exists(library, error)) throw CannotCheck(quote(library.string()) + " is missing; install memprobe again");
  if (is_plain(library)) return library;
  const fs::path link = folder_.path() / library.filename();
  fs::create_symlink(library, link, error);
  if (error || !is_plain(link))
    throw CannotCheck(
        "the paths of memprobe and of TMPDIR both have a blank or a colon in them, which LD_PRELOAD cannot hold");
  return link;
}

void SharedState::add_to(ProgramReport& report) const {
  report.watched_processes = state_->watched_processes;
  report.unheard_processes = state_->unheard_processes;
  report.unset_processes = state_->unset_processes;
  report.guarded_tensors = state_->guarded_tensors;
  report.guarded_blocks = state_->guarded_blocks;
  report.canary_only_tensors = state_->canary_only_tensors;
  report.canary_only_blocks = state_->canary_only_blocks;
  report.undelivered_faults = state_->undelivered_faults;
  report.lost_calls = state_->lost_calls;
  report.device_allocations = state_->device_allocations;
  report.cached_device_tensors = state_->cached_device_tensors;
  report.recording = read_file(folder() / "calls").value_or("");
  report.proof_failure = text_in(state_->proof_failure);
  report.torch_version = torch_version_of(text_in(state_->torch_library));
}

}  // namespace memprobe
