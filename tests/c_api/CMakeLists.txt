add_executable(tensorlift_c_tests c_api_test.cpp)
target_link_libraries(tensorlift_c_tests PRIVATE tensorlift::c tensorlift_fixtures GTest::gtest_main)
# Windows finds a library beside its program.
set_target_properties(tensorlift_c_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_test(NAME c_api COMMAND tensorlift_c_tests)
set_tests_properties(c_api PROPERTIES TIMEOUT 300)
