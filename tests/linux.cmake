# The Linux half of tensorlift_tests.
include(GoogleTest)

set_target_properties(tensorlift_substitute PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/substitute)

target_sources(tensorlift_tests PRIVATE
  affinity_test_linux.cpp
  direct_io_test_linux.cpp
  file_test_linux.cpp
  pool_test_linux.cpp
  support/pread_hook.cpp
  support/process_linux.cpp
  support/variable_linux.cpp)
set_target_properties(tensorlift_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 15)
target_link_options(tensorlift_tests PRIVATE LINKER:--wrap=pread)

# The conformance suite again, on the machine's own driver. It skips where there is no GPU.
add_executable(tensorlift_gpu_tests builtin_conformance_test.cpp)
target_link_libraries(tensorlift_gpu_tests PRIVATE tensorlift_conformance GTest::gtest_main)

# The time limit turns a hang into a failure.
gtest_discover_tests(tensorlift_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
gtest_discover_tests(tensorlift_gpu_tests DISCOVERY_MODE PRE_TEST
  TEST_FILTER Cuda/* TEST_PREFIX gpu. PROPERTIES TIMEOUT 300)
