cmake_minimum_required(VERSION 3.22)

# Before 14, its C++ library has no memory resources.
set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS to build for")

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(tensorlift VERSION ${version} LANGUAGES NONE)
if(SKBUILD)
  include(cmake/Compiler.cmake)
endif()
enable_language(C CXX)

option(TENSORLIFT_CLI "Build the command-line tool" ON)
option(TENSORLIFT_PYTHON "Build the Python extension" OFF)
option(TENSORLIFT_TESTS "Build the C++ tests" OFF)
option(TENSORLIFT_FUZZ "Build the libFuzzer targets (needs Clang)" OFF)
option(TENSORLIFT_WERROR "Treat warnings as errors" OFF)
set(TENSORLIFT_SANITIZE "" CACHE STRING "Sanitizers: address,undefined or thread")
set(TENSORLIFT_CRC libdeflate CACHE STRING "Whose CRC-32: libdeflate, or the slower zlib")
set(TENSORLIFT_LIBRARIES auto CACHE STRING
    "auto: the system's libraries where present, else pinned releases; or only system, or pinned")
option(TENSORLIFT_POSIX_ONLY "On Linux, use nothing but the POSIX layer, as macOS does" OFF)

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

if(WIN32)
  set(TENSORLIFT_PLATFORM windows)
elseif(APPLE)
  set(TENSORLIFT_PLATFORM macos)
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT TENSORLIFT_POSIX_ONLY)
  set(TENSORLIFT_PLATFORM linux)
else()
  set(TENSORLIFT_PLATFORM posix)
endif()

if(MSVC)
  # Without it, code from Visual Studio 17.10 on crashes at its first mutex under an older runtime.
  add_compile_definitions(_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
  if(SKBUILD) # Python does not look on PATH for the DLLs of an extension.
    set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
  endif()
elseif(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC does not align Windows' stack for the wide vectors that it spills there (its bug 54412).
  add_compile_options(-Wa,-muse-unaligned-vector-move)
endif()

include(Optimization)
include(Dependencies)

# What the project's own targets need to use the private headers.
add_library(tensorlift_internal INTERFACE)
target_include_directories(tensorlift_internal INTERFACE src)
target_link_libraries(tensorlift_internal INTERFACE tensorlift_fmt tensorlift_json)
target_compile_definitions(tensorlift_internal INTERFACE
                           TENSORLIFT_PLATFORM="${TENSORLIFT_PLATFORM}")
if(MSVC)
  target_compile_options(tensorlift_internal INTERFACE /W4 /utf-8 /permissive- /Zc:preprocessor
                         /bigobj $<$<BOOL:${TENSORLIFT_WERROR}>:/WX>)
else()
  target_compile_options(tensorlift_internal INTERFACE -Wall -Wextra -Wshadow -Wconversion
                         $<$<BOOL:${TENSORLIFT_WERROR}>:-Werror> $<$<BOOL:${MINGW}>:-Wa,-mbig-obj>)
endif()

add_subdirectory(src)
if(TENSORLIFT_CLI OR TENSORLIFT_PYTHON)
  add_subdirectory(cli)
endif()
if(TENSORLIFT_PYTHON)
  add_subdirectory(python)
endif()
if(TENSORLIFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")  # The benchmarks need Linux.
    add_subdirectory(bench)
  endif()
endif()
if(TENSORLIFT_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
include(Install)
