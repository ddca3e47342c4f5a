# Finds the libraries, and names all that are missing at once.

find_package(Threads REQUIRED)
find_package(CLI11 QUIET)
find_package(fmt QUIET)
find_package(nlohmann_json QUIET)
find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(libdw QUIET libdw libelf)
endif()
find_path(MEMPROBE_XXHASH_INCLUDE xxhash.h)
find_path(MEMPROBE_PUGIXML_INCLUDE pugixml.hpp)
# Loading the shared C++ runtime takes a good part of a quick check, so what would bring it is linked in where it can be.
find_library(MEMPROBE_PUGIXML NAMES libpugixml.a pugixml)
find_path(MEMPROBE_LIBIBERTY_INCLUDE demangle.h PATH_SUFFIXES libiberty)
find_library(MEMPROBE_LIBIBERTY iberty)

function(memprobe_need found debian fedora)
  if(NOT ${found})
    set(for_apt "${for_apt} ${debian}" PARENT_SCOPE)
    set(for_dnf "${for_dnf} ${fedora}" PARENT_SCOPE)
  endif()
endfunction()

memprobe_need(CLI11_FOUND libcli11-dev cli11-devel)
memprobe_need(fmt_FOUND libfmt-dev fmt-devel)
memprobe_need(nlohmann_json_FOUND nlohmann-json3-dev json-devel)
memprobe_need(PKG_CONFIG_FOUND pkg-config pkgconf-pkg-config)
memprobe_need(libdw_FOUND libdw-dev elfutils-devel)
memprobe_need(MEMPROBE_XXHASH_INCLUDE libxxhash-dev xxhash-devel)
memprobe_need(MEMPROBE_PUGIXML_INCLUDE libpugixml-dev pugixml-devel)
memprobe_need(MEMPROBE_LIBIBERTY_INCLUDE libiberty-dev binutils-devel)

# A build that is carried to another host must start there, and many hosts have no libdw.
find_library(MEMPROBE_STATIC_dw libdw.a HINTS ${libdw_LIBRARY_DIRS})
set(MEMPROBE_LIBDW ${libdw_LINK_LIBRARIES})
if(MEMPROBE_STATIC_dw)
  list(FILTER libdw_STATIC_LIBRARIES EXCLUDE REGEX "^(c|m|dl|pthread)$")
  set(MEMPROBE_LIBDW)
  foreach(name ${libdw_STATIC_LIBRARIES})
    find_library(MEMPROBE_STATIC_${name} NAMES lib${name}.a ${name} HINTS ${libdw_LIBRARY_DIRS})
    memprobe_need(MEMPROBE_STATIC_${name} lib${name}-dev "'*/lib${name}.so'")
    list(APPEND MEMPROBE_LIBDW ${MEMPROBE_STATIC_${name}})
  endforeach()
endif()

if(for_apt)
  message(FATAL_ERROR "Building memprobe needs these packages.\n"
    " Debian, Ubuntu: sudo apt-get install${for_apt}\n"
    " Fedora, Rocky with EPEL: sudo dnf install${for_dnf}")
endif()
