// qemu-user 7.2 kills this program when it simulates 64 KiB pages on a CPU with SVE, and a real kernel does not.
// The loader keeps its first names in the rest of its last page, which qemu counts as mapped only up to the next 4 KiB.
// Plain loads get through, but SVE loads such as memcpy's are checked against that count. Link it with -lm.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

int main(void) {
  Dl_info found;
  char name[4096];
  dladdr(dlsym(RTLD_DEFAULT, "malloc"), &found);
  memcpy(name, found.dli_fname, strlen(found.dli_fname) + 1);
  return name[0] != '/';
}
