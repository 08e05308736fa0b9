find_package(GTest REQUIRED)
find_package(ZLIB REQUIRED)
include(GoogleTest)

# Most of the compile time would go to parsing GoogleTest again and again, and to optimising it.
set(CMAKE_UNITY_BUILD ON)
add_compile_options(-O0 -g1)

# The library opens libcuda.so.1 by name, and so gets this one in any program that has it loaded.
add_library(tensorlift_substitute SHARED driver/api.cpp driver/machine.cpp)
target_include_directories(tensorlift_substitute PUBLIC .)
target_link_libraries(tensorlift_substitute PRIVATE tensorlift_internal)
# As with the real driver, the library's declarations match these in their ABI, not in their names.
target_compile_options(tensorlift_substitute PRIVATE
  $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
set_target_properties(tensorlift_substitute PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/substitute)

add_library(tensorlift_fixtures STATIC
  support/fixtures.cpp support/pickle_writer.cpp support/zip_writer.cpp)
target_include_directories(tensorlift_fixtures PUBLIC .)
target_link_libraries(tensorlift_fixtures
  PUBLIC tensorlift::tensorlift tensorlift_internal PRIVATE ZLIB::ZLIB)

add_library(tensorlift_conformance OBJECT
  conformance_test.cpp support/checks.cpp support/sources.cpp)
target_link_libraries(tensorlift_conformance PUBLIC tensorlift_fixtures GTest::gtest)

add_executable(tensorlift_tests
  builtin_conformance_test.cpp
  cast_test.cpp
  checksum_test.cpp
  cli_test.cpp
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
  save_test.cpp
  substitute_test.cpp
  support/pread_hook.cpp
  transfer_test.cpp)
set_target_properties(tensorlift_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 9)
target_link_libraries(tensorlift_tests PRIVATE tensorlift_conformance tensorlift_substitute)
target_link_options(tensorlift_tests PRIVATE LINKER:--wrap=pread)
target_compile_definitions(tensorlift_tests PRIVATE
  TENSORLIFT_CLI="$<TARGET_FILE:tensorlift_cli>"
  TENSORLIFT_DRIVER_FOLDER="$<TARGET_FILE_DIR:tensorlift_substitute>")
add_dependencies(tensorlift_tests tensorlift_cli)

# The conformance suite again, on the machine's own driver. It skips where there is no GPU.
add_executable(tensorlift_gpu_tests builtin_conformance_test.cpp)
target_link_libraries(tensorlift_gpu_tests PRIVATE tensorlift_conformance GTest::gtest_main)

# The time limit turns a hang into a failure.
gtest_discover_tests(tensorlift_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
gtest_discover_tests(tensorlift_gpu_tests DISCOVERY_MODE PRE_TEST
  TEST_FILTER Cuda/* TEST_PREFIX gpu. PROPERTIES TIMEOUT 300)

add_subdirectory(c_api)
add_subdirectory(d3d12)
add_subdirectory(vulkan)
