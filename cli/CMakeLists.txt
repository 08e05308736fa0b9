# The Python extension has these too, to run them on URLs.
add_library(tensorlift_commands STATIC common.cpp convert.cpp devices.cpp diff.cpp inspect.cpp
            interruption.cpp load.cpp main.cpp output.cpp values.cpp verify.cpp)
target_link_libraries(tensorlift_commands PUBLIC tensorlift tensorlift_internal
                      PRIVATE tensorlift_CLI11)
tensorlift_compile_as_one(tensorlift_commands g)
if(NOT TENSORLIFT_CLI)
  return()
endif()

add_executable(tensorlift_cli)
if(WIN32)
  target_sources(tensorlift_cli PRIVATE entry_windows.cpp)
  target_link_options(tensorlift_cli PRIVATE $<$<BOOL:${MINGW}>:-municode>)
else()
  target_sources(tensorlift_cli PRIVATE entry_posix.cpp)
endif()
target_link_libraries(tensorlift_cli PRIVATE tensorlift_commands)
set_target_properties(tensorlift_cli PROPERTIES OUTPUT_NAME tensorlift
                                                RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
tensorlift_compile_as_one(tensorlift_cli g)
