# What an installed prefix holds, and the archive of one.

# The same layout on every distribution, unless a packager asks for another.
if(NOT DEFINED CMAKE_INSTALL_LIBDIR)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()
include(GNUInstallDirs)

install(PROGRAMS "${PROJECT_BINARY_DIR}/${soname}" "${PROJECT_BINARY_DIR}/libsymm_mem.so"
                 "${PROJECT_BINARY_DIR}/${drop_in}"
        DESTINATION "${CMAKE_INSTALL_LIBDIR}")
# In a directory of its own, it replaces NCCL only for programs that put that on their path.
install(PROGRAMS "${PROJECT_BINARY_DIR}/symm_mem/libnccl.so.2"
        DESTINATION "${CMAKE_INSTALL_LIBDIR}/symm_mem")
install(DIRECTORY include/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES LICENSE-APACHE LICENSE-MIT DESTINATION "${CMAKE_INSTALL_DATADIR}/licenses/symm_mem")
if(SYMM_MEM_BUILD_COMMAND)
  install(PROGRAMS "${PROJECT_BINARY_DIR}/symm-mem" DESTINATION "${CMAKE_INSTALL_BINDIR}")
endif()

include(plugins/torch/install.cmake)

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/symm_mem")
configure_package_config_file(cmake/symm_mem-config.cmake.in config/symm_mem-config.cmake
  INSTALL_DESTINATION "${package_dir}"
  PATH_VARS CMAKE_INSTALL_BINDIR CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR
  NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(config/symm_mem-config-version.cmake
  COMPATIBILITY AnyNewerVersion)
install(DIRECTORY "${PROJECT_BINARY_DIR}/config/" DESTINATION "${package_dir}")

file(RELATIVE_PATH includedir_from_libdir
     "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/symm_mem.pc.in symm_mem.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/symm_mem.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

# A project that includes this one may have an archive of its own.
if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SYSTEM_NAME "linux-${CMAKE_SYSTEM_PROCESSOR}")
  include(CPack)
endif()
