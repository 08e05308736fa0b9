add_executable(tensorlift_cli commands.cpp main.cpp output.cpp)
if(WIN32)
  target_sources(tensorlift_cli PRIVATE entry_windows.cpp)
  target_link_options(tensorlift_cli PRIVATE $<$<BOOL:${MINGW}>:-municode>)
else()
  target_sources(tensorlift_cli PRIVATE entry_linux.cpp)
endif()
target_link_libraries(tensorlift_cli PRIVATE tensorlift tensorlift_internal CLI11::CLI11)
set_target_properties(tensorlift_cli PROPERTIES OUTPUT_NAME tensorlift UNITY_BUILD ON
                                                RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# Nothing here is hot, and CLI11 takes a minute to optimise fully.
target_compile_options(tensorlift_cli PRIVATE $<$<CONFIG:Release>:-O1>)
