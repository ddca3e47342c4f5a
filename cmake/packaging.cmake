# What is installed besides the programs, and the .deb and .tar.gz that `cpack` makes of it all. The wheel holds
# the same tree, which pip puts into the prefix of its environment.

install(FILES man/memprobe.1 DESTINATION share/man/man1)
install(FILES completions/memprobe.bash DESTINATION share/bash-completion/completions RENAME memprobe)
install(FILES completions/_memprobe DESTINATION share/zsh/vendor-completions)
install(FILES completions/memprobe.fish DESTINATION share/fish/vendor_completions.d)
install(FILES LICENSE README.md CHANGELOG.md DEVELOPERS.md DESTINATION share/doc/memprobe)
install(DIRECTORY docs deploy DESTINATION share/doc/memprobe USE_SOURCE_PERMISSIONS)

set(MEMPROBE_LICENCES "" CACHE PATH "A folder with the licences of the libraries that are linked in")
if(MEMPROBE_LICENCES)
  install(DIRECTORY ${MEMPROBE_LICENCES}/ DESTINATION share/doc/memprobe/licenses)
endif()

if(SKBUILD)
  file(CONFIGURE OUTPUT from-wheel CONTENT "While this file is here, memprobe prefers the torch of its own prefix.\n")
  install(FILES ${PROJECT_BINARY_DIR}/from-wheel DESTINATION ${MEMPROBE_LIBEXEC} COMPONENT wheel EXCLUDE_FROM_ALL)
  if(MEMPROBE_LICENCES)
    install(DIRECTORY ${MEMPROBE_LICENCES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT wheel EXCLUDE_FROM_ALL)
  endif()
endif()

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The memprobe maintainers")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION devel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "g++")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libjemalloc2, libmimalloc2.0, libtcmalloc-minimal4, valgrind")
include(CPack)
