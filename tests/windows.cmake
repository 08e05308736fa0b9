# The Windows half of tensorlift_tests. A program finds the DLLs that are beside it, so the
# substitute, the tests and a copy of the tool have a folder to themselves.
set_target_properties(tensorlift_substitute PROPERTIES
  OUTPUT_NAME nvcuda PREFIX "" WINDOWS_EXPORT_ALL_SYMBOLS ON)
set_target_properties(tensorlift_substitute tensorlift_tests PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/substitute)
add_custom_target(tensorlift_cli_copy COMMAND ${CMAKE_COMMAND} -E copy_if_different
  $<TARGET_FILE:tensorlift_cli> $<TARGET_FILE_DIR:tensorlift_substitute>)
add_dependencies(tensorlift_cli_copy tensorlift_cli tensorlift_substitute)
add_dependencies(tensorlift_tests tensorlift_cli_copy)

target_sources(tensorlift_tests PRIVATE
  file_test_windows.cpp support/process_windows.cpp support/variable_windows.cpp)
if(MINGW)  # Microsoft's linker has no --wrap.
  target_sources(tensorlift_tests PRIVATE reads_test_windows.cpp support/read_hook_windows.cpp)
  target_link_libraries(tensorlift_tests PRIVATE ntdll)
  target_link_options(tensorlift_tests PRIVATE LINKER:--wrap=ReadFile)
endif()
set_target_properties(tensorlift_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

# One process, since each is slow to start under Wine. The time limit turns a hang into a failure.
add_test(NAME windows COMMAND tensorlift_tests)
set_tests_properties(windows PROPERTIES TIMEOUT 600)
