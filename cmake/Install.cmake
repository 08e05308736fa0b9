# Installs the library with its CMake package, and the CLI. A wheel takes the "python" component.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tensorlift)
write_basic_package_version_file(tensorliftConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/tensorliftConfig.cmake tensorliftConfig.cmake @ONLY)
install(TARGETS tensorlift EXPORT tensorliftTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tensorlift TYPE INCLUDE)
install(EXPORT tensorliftTargets NAMESPACE tensorlift:: DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/tensorliftConfig.cmake cmake/FindLibdeflate.cmake
              ${PROJECT_BINARY_DIR}/tensorliftConfigVersion.cmake
        DESTINATION ${package_dir})
if(TENSORLIFT_CLI)
  install(TARGETS tensorlift_cli)
endif()

if(SKBUILD)
  install(TARGETS _native DESTINATION tensorlift COMPONENT python)
  install(FILES ${PROJECT_BINARY_DIR}/python/_native.pyi DESTINATION tensorlift COMPONENT python
          OPTIONAL)
  install(TARGETS tensorlift_cli DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
endif()
