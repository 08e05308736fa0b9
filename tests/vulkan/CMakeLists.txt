if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(STATUS "Leaving out the Vulkan tests: they run on Linux, with its validation layers")
  return()
endif()

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/vulkan example)

add_executable(tensorlift_vulkan_tests
  driver.cpp faults_test.cpp hardware_test.cpp load_test.cpp main.cpp sharing_test.cpp)
target_link_libraries(tensorlift_vulkan_tests PRIVATE tensorlift_conformance tensorlift_vulkan_headers)
add_dependencies(tensorlift_vulkan_tests vulkan_example)

string(JOIN : checks VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
                     VALIDATION_CHECK_ENABLE_SYNCHRONIZATION_VALIDATION_QUEUE_SUBMIT)
set(environment
  VK_LAYER_ENABLES=${checks}
  LSAN_OPTIONS=print_suppressions=0:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/leaks.supp
  TSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/races.supp
  TENSORLIFT_VULKAN_EXAMPLE=$<TARGET_FILE:vulkan_example>)

# A few processes rather than one for each case, since the layers are slow to load.
function(add_vulkan_test name filter)
  add_test(NAME vulkan.${name} COMMAND tensorlift_vulkan_tests --gtest_filter=${filter})
  set_tests_properties(vulkan.${name} PROPERTIES TIMEOUT 300 ENVIRONMENT "${environment}")
endfunction()

if(TENSORLIFT_SANITIZE STREQUAL "thread")
  # This sanitizer slows the layers down badly, so it gets the short tests with threads.
  add_vulkan_test(threads *SeveralThreads*:*NeverEnd*:*Mutex*)
else()
  add_vulkan_test(conformance */Conformance.*)
  add_vulkan_test(example *Example*)
  add_vulkan_test(others -*/Conformance.*:*Example*)
endif()
