#include "in_process/program/counting/growth/births.h"

#include <sys/stat.h>

#include "in_process/program/counting/sites.h"
#include "in_process/program/python/stacks.h"

namespace memprobe::guard {

std::uint32_t site_of_birth() {
  if (program == nullptr || !settings->options.leaks || !under_test || in_allocator) return kNoSite;
  const OwnWork own_work;
  std::uint32_t site = kNoSite;
  if (const std::uint32_t python_stack = current_python_stack()) {
    with_counts([&](Counts& counts) {
      site = site_of_line(counts, python_stack);
      if (site == kNoSite || counts.all_sites[site].is_described) return;
      describe_site(counts, site);
      this_thread.should_send = true;
    });
  }
  return site;
}

void note_birth(pid_t child, pid_t parent, std::uint32_t site) {
  if (site != kNoSite) program->births[Birth::place_of(child)].store({child, parent, site}, kRelaxed);
}

void note_segment(int descriptor) {
  struct stat file {};
  if (fstat(descriptor, &file) != 0 || file.st_nlink == 0) return;
  const int number = Birth::number_of_inode(file.st_ino);
  std::atomic<Birth>& place = program->segments[Birth::place_of(number)];
  if (place.load(kRelaxed).child() != number) place.store({number, own_pid, site_of_birth()}, kRelaxed);
}

}  // namespace memprobe::guard
