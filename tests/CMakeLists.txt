find_package(ZLIB REQUIRED)

# Most of the compile time would go to parsing GoogleTest again and again, and to optimising it.
set(CMAKE_UNITY_BUILD ON)
if(NOT MSVC)
  add_compile_options(-O0 $<$<NOT:$<BOOL:${MINGW}>>:-g1>)
endif()

if(TENSORLIFT_GTEST_SOURCE)
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory(${TENSORLIFT_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
else()
  find_package(GTest REQUIRED)
endif()

# The library opens the driver by name, and so gets this one in any program that has it loaded.
add_library(tensorlift_substitute SHARED
  driver/api.cpp driver/contexts.cpp driver/copies.cpp driver/machine.cpp driver/memory.cpp)
if(NOT WIN32)
  target_sources(tensorlift_substitute PRIVATE
    driver/control_linux.cpp driver/fork_linux.cpp driver/kernels_linux.cpp
    driver/runtime_devices_linux.cpp driver/runtime_memory_linux.cpp
    driver/runtime_streams_linux.cpp)
endif()
target_include_directories(tensorlift_substitute PUBLIC .)
target_link_libraries(tensorlift_substitute PRIVATE tensorlift_internal)
# As with the real driver, the library's declarations match these in their ABI, not in their names.
target_compile_options(tensorlift_substitute PRIVATE
  $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)

add_library(tensorlift_fixtures STATIC
  support/fixtures.cpp support/pickle_writer.cpp support/zip_writer.cpp)
target_include_directories(tensorlift_fixtures PUBLIC .)
target_link_libraries(tensorlift_fixtures
  PUBLIC tensorlift::tensorlift tensorlift_internal PRIVATE ZLIB::ZLIB)

add_library(tensorlift_conformance OBJECT
  conformance_test.cpp support/checks.cpp support/sources.cpp)
target_link_libraries(tensorlift_conformance PUBLIC tensorlift_fixtures GTest::gtest)

add_executable(tensorlift_tests
  advice_test.cpp
  builtin_conformance_test.cpp
  cast_test.cpp
  checksum_test.cpp
  cli_test.cpp
  convert_test.cpp
  cuda_test.cpp
  custom_device_test.cpp
  damage_test.cpp
  direct_io_test.cpp
  faults_test.cpp
  file_test.cpp
  formats_test.cpp
  large_test.cpp
  main.cpp
  names_test.cpp
  pickle_test.cpp
  placement_test.cpp
  pool_test.cpp
  save_test.cpp
  siblings_test.cpp
  spool_test.cpp
  substitute_test.cpp
  transfer_test.cpp)
target_link_libraries(tensorlift_tests PRIVATE tensorlift_conformance tensorlift_substitute)
target_compile_definitions(tensorlift_tests PRIVATE
  TENSORLIFT_CLI="$<TARGET_FILE:tensorlift_cli>"
  TENSORLIFT_DRIVER_FOLDER="$<TARGET_FILE_DIR:tensorlift_substitute>")
add_dependencies(tensorlift_tests tensorlift_cli)

if(WIN32)
  include(windows.cmake)
else()
  include(linux.cmake)
endif()

add_subdirectory(c_api)
add_subdirectory(d3d12)
add_subdirectory(vulkan)
