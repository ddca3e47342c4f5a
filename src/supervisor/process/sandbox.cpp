#include "supervisor/process/sandbox.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <mntent.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

// Older C libraries lack these calls of Linux 5.12, which have the same numbers on every machine.
constexpr long kOpenTree = 428;
constexpr long kMoveMount = 429;
constexpr long kSetMountAttributes = 442;
constexpr unsigned kCloneTree = 1;
constexpr unsigned kWithMountsBelow = 0x8000;
constexpr unsigned kFromDescriptor = 4;
/// Where the layers are mounted while the others are made. Nothing lies above or is written to this folder.
constexpr const char* kLayersMount = "/sys";

void require_step(bool has_worked, const std::string& what) {
  if (!has_worked) throw CannotCheck(with_errno("cannot " + what, errno));
}

void write_setting(const char* path, const std::string& text) {
  const UniqueFd file(open(path, O_WRONLY | O_CLOEXEC));
  require_step(file && write_all(file.get(), text), std::string("write ") + path);
}

/// Root needs no namespace of users, in which it could not read other users' files.
bool leave_namespaces(int kinds) {
  if (unshare(kinds) == 0) return true;
  const uid_t user = geteuid();
  const gid_t group = getegid();
  if (unshare(kinds | CLONE_NEWUSER) != 0) return false;
  write_setting("/proc/self/setgroups", "deny");
  write_setting("/proc/self/uid_map", fmt::format("{0} {0} 1", user));
  write_setting("/proc/self/gid_map", fmt::format("{0} {0} 1", group));
  return true;
}

/// Launchers such as torchrun connect to their own host by its name.
void start_own_network() {
  const UniqueFd any(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ifreq loopback{};
  std::string_view("lo").copy(loopback.ifr_name, IFNAMSIZ - 1);
  loopback.ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING;
  require_step(ioctl(any.get(), SIOCSIFFLAGS, &loopback) == 0, "start the job's own network");
  constexpr std::string_view kName = "localhost";
  require_step(sethostname(kName.data(), kName.size()) == 0, "name the job's own host");
}

UniqueFd copy_of_tree(const std::string& path) {
  UniqueFd tree(
      static_cast<int>(syscall(kOpenTree, AT_FDCWD, path.c_str(), kCloneTree | kWithMountsBelow | O_CLOEXEC)));
  require_step(tree.get() >= 0, "keep " + quote(path) + " writable");
  return tree;
}

void attach_tree(const UniqueFd& tree, const std::string& path) {
  require_step(syscall(kMoveMount, tree.get(), "", AT_FDCWD, path.c_str(), kFromDescriptor) == 0,
               "mount " + quote(path));
}

void make_all_read_only() {
  const std::array<std::uint64_t, 4> read_only{1};
  require_step(syscall(kSetMountAttributes, AT_FDCWD, "/", kWithMountsBelow, read_only.data(), sizeof read_only) == 0,
               "make the file systems read-only");
}

std::set<fs::path> mount_points() {
  std::set<fs::path> points;
  FILE* table = setmntent("/proc/self/mounts", "re");
  require_step(table != nullptr, "list the mounts");
  while (const mntent* one = getmntent(table)) points.insert(one->mnt_dir);
  endmntent(table);
  return points;
}

bool lies_below(const fs::path& path, const fs::path& folder) {
  return path != folder && std::ranges::mismatch(folder, path).in1 == folder.end();
}

/// A folder that gets no layer stays read-only, so a failure here is safe.
class Layers {
 public:
  Layers() : mounts_(mount_points()) {
    const fs::path in_memory = fs::path(kLayersMount) / "memory";
    mkdir(in_memory.c_str(), 0700);
    mount("tmpfs", in_memory.c_str(), "tmpfs", 0, nullptr);
  }

  /// A layer would hide the mounts below its folder, so such a folder's children get one each.
  void cover(const fs::path& folder) {
    if (folder == "/proc" || folder == "/sys") return;
    if (folder == "/dev") return cover("/dev/shm");
    if (!has_mounts_below(folder)) return add(folder);
    std::error_code ignored;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
      if (!entry.is_symlink(ignored) && entry.is_directory(ignored)) cover(entry.path());
    }
  }

  /// An ordinary user cannot write through a layer to what lies below another user's folder, so the folders that a job
  /// writes to most get layers of their own, from the original file system.
  void add(const fs::path& folder, const UniqueFd& original) {
    struct stat status {};
    if (fstat(original.get(), &status) != 0) return;
    // Not every file system can hold a layer. Docker's own cannot.
    for (const char* place : {"disk", "memory"}) {
      const fs::path layer = fs::path(kLayersMount) / place / std::to_string(count_++);
      std::error_code ignored;
      fs::create_directories(layer / "work", ignored);
      fs::create_directories(layer / "upper", ignored);
      chmod((layer / "upper").c_str(), status.st_mode & 07777U);
      // Renaming a folder that was there needs attributes that only root may set.
      const bool may_redirect = setxattr((layer / "work").c_str(), "trusted.memprobe", "", 0, 0) == 0;
      const std::string options =
          fmt::format("lowerdir=/proc/self/fd/{},upperdir={},workdir={},{}", original.get(), (layer / "upper").string(),
                      (layer / "work").string(), may_redirect ? "redirect_dir=on" : "userxattr");
      if (mount("overlay", folder.c_str(), "overlay", 0, options.c_str()) == 0) return;
    }
  }

  [[nodiscard]] bool has_mounts_below(const fs::path& folder) const {
    return std::ranges::any_of(mounts_, [&](const fs::path& one) { return lies_below(one, folder); });
  }

 private:
  void add(const fs::path& folder) { add(folder, UniqueFd(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC))); }

  std::set<fs::path> mounts_;
  int count_ = 0;
};

/// A container mounts each over a plain file, so the type in the folder's entry says nothing.
std::vector<fs::path> gpu_files() {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator("/dev", ignored)) {
    if (entry.path().filename().string().starts_with("nvidia") && fs::is_character_file(entry.path(), ignored))
      files.push_back(entry.path());
  }
  return files;
}

void cover_file_systems(const Sandbox& sandbox) {
  std::error_code ignored;
  const fs::path here = fs::current_path(ignored);
  std::vector<std::pair<std::string, UniqueFd>> kept;
  for (const std::string& path : sandbox.writable) kept.emplace_back(path, copy_of_tree(path));
  for (const std::string& path : {sandbox.scratch, std::string("/proc")}) kept.emplace_back(path, copy_of_tree(path));
  const UniqueFd scratch = copy_of_tree(sandbox.scratch);
  std::map<fs::path, UniqueFd> own_folders;
  for (const fs::path& given : {here, fs::path(environment_variable("HOME")), temporary_path(), fs::path("/var/tmp")}) {
    const fs::path folder = fs::canonical(given, ignored);
    if (geteuid() != 0 && std::distance(folder.begin(), folder.end()) > 2)
      own_folders[folder] = UniqueFd(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  }
  make_all_read_only();
  attach_tree(scratch, kLayersMount);
  Layers layers;
  layers.cover("/");
  for (const auto& [folder, original] : own_folders) {
    if (!layers.has_mounts_below(folder)) layers.add(folder, original);
  }
  require_step(umount2(kLayersMount, MNT_DETACH) == 0, "unmount the layers");
  for (const auto& [path, tree] : kept) attach_tree(tree, path);
  require_step(chdir(here.c_str()) == 0, "return to the working folder");
}

}  // namespace

void enter_sandbox(const Sandbox& sandbox) {
  const bool may_write_all = std::ranges::count(sandbox.writable, "/") != 0;
  const bool is_needed = !may_write_all || !sandbox.has_network;
  // Where there are no namespaces, the stand-in still takes the place of the driver.
  if (!is_needed && (gpu_files().empty() || !leave_namespaces(CLONE_NEWNS))) return;
  if (is_needed)
    require_step(leave_namespaces(CLONE_NEWNS | (sandbox.has_network ? 0 : CLONE_NEWNET | CLONE_NEWUTS)),
                 "make a namespace");
  require_step(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0, "make the job's mounts its own");
  if (!sandbox.has_network) start_own_network();
  for (const fs::path& gpu : gpu_files())
    require_step(mount("/dev/null", gpu.c_str(), nullptr, MS_BIND, nullptr) == 0, "hide " + gpu.string());
  if (!may_write_all) cover_file_systems(sandbox);
}

/// The kernel leaves a folder in each that nobody may enter, and a job may leave more.
void unlock_layers(const std::string& scratch) {
  std::error_code ignored;
  for (auto entry = fs::recursive_directory_iterator(scratch, ignored); entry != end(entry); entry.increment(ignored)) {
    if (!entry->is_symlink(ignored) && entry->is_directory(ignored))
      fs::permissions(entry->path(), fs::perms::owner_all, fs::perm_options::add, ignored);
  }
}

}  // namespace memprobe
