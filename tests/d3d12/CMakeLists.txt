if(NOT TARGET tensorlift_d3d12)
  # Without the headers the suite still runs, to skip with the reason, or to fail if it is required.
  add_executable(tensorlift_d3d12_tests absent_test.cpp)
else()
  add_executable(tensorlift_d3d12_tests device_test.cpp faults_test.cpp)
  # Clang would look for C++ type information in front of the driver's functions.
  target_compile_options(tensorlift_d3d12_tests PRIVATE
    $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
  target_link_libraries(tensorlift_d3d12_tests PRIVATE tensorlift_d3d12_api)
endif()
target_link_libraries(tensorlift_d3d12_tests PRIVATE tensorlift_conformance GTest::gtest_main)

set(environment VKD3D_DEBUG=err)
set(filter *)
if(TENSORLIFT_SANITIZE)
  list(APPEND environment LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/leaks.supp
                          TSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/races.supp)
  # It reaches no code that the others miss, and shadowing a GiB is slow.
  set(filter -*Gibibyte*)
endif()

# One process, because starting the driver takes longer than most tests.
add_test(NAME d3d12 COMMAND tensorlift_d3d12_tests --gtest_filter=${filter})
set_tests_properties(d3d12 PROPERTIES TIMEOUT 300 ENVIRONMENT "${environment}")
