#include "supervisor/program/shared_state.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>

#include "common/base/errors.h"
#include "common/layouts/torch_layout.h"
#include "supervisor/libtorch/torch_install.h"
#include "supervisor/process/keeper.h"
#include "supervisor/program/program_stacks.h"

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

UniqueFd create_shared_file(const std::string& path, std::string_view content, mode_t mode) {
  UniqueFd file(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file || !write_all(file.get(), content)) throw CannotCheck(with_errno("cannot write " + quote(path), errno));
  fchmod(file.get(), mode);  // some file systems have no modes
  return file;
}

bool others_may(const fs::path& path, fs::perms permission) {
  std::error_code ignored;
  return (fs::status(path, ignored).permissions() & permission) != fs::perms::none;
}

bool is_readable_by_all(const fs::path& file) {
  for (fs::path folder = file.parent_path(); folder.has_relative_path(); folder = folder.parent_path()) {
    if (!others_may(folder, fs::perms::others_exec)) return false;
  }
  return others_may(file, fs::perms::others_read);
}

void name_devices(const ProgramState& state, ProgramReport& report) {
  const auto name_of_type = [&](unsigned type) {
    const std::string added = printable(text_in(state.back_end_name));
    return type < torch_layout::kDeviceTypes.size() ? torch_layout::kDeviceTypes.at(type)
                                                    : (added.empty() ? "privateuseone" : added);
  };
  std::uint64_t uncounted = state.device_types;
  report.counted_devices = {"cpu"};
  for (Space space = 1; space < kSpaces && state.space_devices[space] != 0; ++space) {
    const unsigned device = state.space_devices[space];
    report.counted_devices.push_back(name_of_type(device & 0xffU) + ":" + std::to_string(device >> 8U));
    uncounted &= ~(std::uint64_t{1} << (device & 0xffU) % 64U);
  }
  report.uncounted_types.clear();
  for (unsigned type = 1; type < 64; ++type) {
    if ((uncounted >> type & 1U) != 0) report.uncounted_types.push_back(name_of_type(type));
  }
}

}  // namespace

SharedState::SharedState(const ProgramOptions& options, const char* library)
    : folder_(temporary_path() / "memprobe-run-"), settings_{.options = options} {
  const std::string state_path = folder() / "memprobe-state";
  state_file_ = create_shared_file(state_path, std::string(sizeof(ProgramState), 0), 0600);
  pages_ = Mapping(mmap(nullptr, sizeof(ProgramState), PROT_READ | PROT_WRITE, MAP_SHARED, state_file_.get(), 0),
                   sizeof(ProgramState));
  if (pages_.bytes().empty()) throw CannotCheck(with_errno("cannot map " + quote(state_path), errno));
  state_ = new (pages_.bytes().data()) ProgramState{};
  store_text(settings_.variable, fmt::format("{}={}", kProgramVariable, path()));
  store_text(settings_.state_file, state_path);
  store_text(settings_.socket_name, fmt::format("{}{}-{:x}", keeper() != nullptr ? kSocketPrefix : "memprobe-script-",
                                                getpid(), std::random_device()()));
  if (options.simulates()) {  // the job has a network of its own, and so other abstract names
    const std::string socket = folder() / "socket";
    if (socket.size() + 2 > settings_.socket_name.size()) throw CannotCheck("TMPDIR is too long a path for a socket");
    settings_.socket_name = {};
    store_text(settings_.socket_name, socket);
  }
  store_text(settings_.preload, preloadable(helper_path(library)));
  store_text(settings_.python_folder, shared_path("python"));
  if (options.records) {
    store_text(settings_.record_file, folder() / "calls");
    create_shared_file(folder() / "calls", "", 0600);
  }
  if (geteuid() == 0 && !options.under_sanitizer()) open_to_other_users(helper_path(library));
  create_shared_file(path(), {reinterpret_cast<const char*>(&settings_), sizeof settings_}, 0644);
}

/// Only root's programs can change their user. Where a copy fails, such a process is found to be unwatched.
void SharedState::open_to_other_users(const fs::path& library) {
  std::error_code ignored;
  const fs::path scripts = shared_path("python");
  if (!is_readable_by_all(library) || !is_readable_by_all(scripts / "watch.py")) {
    const fs::path spare_scripts = folder() / kScriptFolder;
    fs::create_directories(spare_scripts, ignored);
    fs::copy(scripts, spare_scripts, ignored);
    fs::copy(library, folder(), fs::copy_options::skip_existing, ignored);
    for (const auto& entry : fs::recursive_directory_iterator(folder(), ignored)) {
      if (!entry.is_symlink() && (entry.is_directory() || entry.path().has_extension()))
        fs::permissions(entry, fs::perms(0755), ignored);
    }
    store_text(settings_.spare_preload, folder() / library.filename());
    store_text(settings_.spare_python_folder, spare_scripts);
  }
  fs::permissions(folder(), fs::perms(0711), ignored);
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
  report.refused_blocks = state_->refused_blocks;
  report.passed_over_blocks = state_->passed_over_blocks;
  report.guard_seconds = static_cast<double>(state_->guard_nanoseconds) / 1e9;
  report.slowest_library = text_in(state_->slowest_library);
  report.seconds = seconds_since(started_);
  report.unredirected_processes = state_->unredirected_processes;
  report.unreadable_pythons = state_->unreadable_pythons;
  report.skipped_counts = state_->skipped_counts;
  report.privileged_programs = state_->privileged_programs;
  report.privileged_program = text_in(state_->privileged_program);
  report.complained_of_alignment = state_->complained_of_alignment;
  report.undelivered_faults = state_->undelivered_faults;
  report.lost_calls = state_->lost_calls;
  report.device_allocations = state_->device_allocations;
  report.cached_device_tensors = state_->cached_device_tensors;
  name_devices(*state_, report);
  report.had_full_site_table = state_->had_full_site_table;
  report.peak_live = state_->peak_live[kHostSpace];
  report.freed_heap_bytes = state_->freed_heap_bytes;
  report.pinned_bytes = state_->pinned_bytes;
  report.pinned_rounding_bytes = state_->pinned_rounding_bytes;
  report.resident_at_exit = state_->peak_resident;
  if (const auto& shortage = state_->shortage; shortage.is_written)
    report.shortage = {shortage.facts.resource, shortage.facts.limit, python_stack_in(shortage)};
  if (const auto& tensor = state_->misalignment; tensor.is_written)
    report.misalignment = {tensor.facts, python_stack_in(tensor)};
  report.recording = read_file(folder() / "calls").value_or("");
  report.proof_failure = text_in(state_->proof_failure);
  report.torch_version = torch_version_of(text_in(state_->torch_library));
}

}  // namespace memprobe
