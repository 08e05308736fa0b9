cmake_minimum_required(VERSION 3.22)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(tensorlift VERSION ${version} LANGUAGES CXX)

option(TENSORLIFT_CLI "Build the command-line tool" ON)
option(TENSORLIFT_PYTHON "Build the Python extension" OFF)
option(TENSORLIFT_TESTS "Build the C++ tests" OFF)
option(TENSORLIFT_FUZZ "Build the libFuzzer targets (needs Clang)" OFF)
option(TENSORLIFT_WERROR "Treat warnings as errors" OFF)
set(TENSORLIFT_SANITIZE "" CACHE STRING "Sanitizers: address,undefined or thread")
set(TENSORLIFT_CRC libdeflate CACHE STRING "Whose CRC-32: libdeflate, or the slower zlib")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)

if(TENSORLIFT_SANITIZE)
  add_compile_options(-fsanitize=${TENSORLIFT_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${TENSORLIFT_SANITIZE})
endif()
if(TENSORLIFT_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

include(Dependencies)

# What the project's own targets need to use the private headers.
add_library(tensorlift_internal INTERFACE)
target_include_directories(tensorlift_internal INTERFACE src)
# What is shipped must not need libfmt. A sanitized build is not, and compiles much sooner with it.
target_link_libraries(tensorlift_internal INTERFACE nlohmann_json::nlohmann_json
                      $<IF:$<BOOL:${TENSORLIFT_SANITIZE}>,fmt::fmt,fmt::fmt-header-only>)
if(MSVC)
  target_compile_options(tensorlift_internal INTERFACE /W4 /utf-8 /permissive- /Zc:preprocessor
                         /bigobj $<$<BOOL:${TENSORLIFT_WERROR}>:/WX>)
else()
  target_compile_options(tensorlift_internal INTERFACE -Wall -Wextra -Wshadow -Wconversion
                         $<$<BOOL:${TENSORLIFT_WERROR}>:-Werror> $<$<BOOL:${MINGW}>:-Wa,-mbig-obj>)
endif()

add_subdirectory(src)
if(TENSORLIFT_CLI)
  add_subdirectory(cli)
endif()
if(TENSORLIFT_PYTHON)
  add_subdirectory(python)
endif()
if(TENSORLIFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(NOT WIN32)  # The benchmarks need Linux.
    add_subdirectory(bench)
  endif()
endif()
if(TENSORLIFT_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
include(Install)
