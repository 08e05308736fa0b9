# Builds for any Linux with glibc 2.28 or later, with conda-forge's GCC. The environment variable
# TENSORLIFT_GCC is the common start of its programs' paths, such as bin/aarch64-conda-linux-gnu-.
set(CMAKE_SYSTEM_NAME Linux)
string(REGEX MATCH "([^/-]+)-[^/]*$" _ "$ENV{TENSORLIFT_GCC}")
set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
set(CMAKE_C_COMPILER $ENV{TENSORLIFT_GCC}gcc)
set(CMAKE_CXX_COMPILER $ENV{TENSORLIFT_GCC}g++)
set(TENSORLIFT_LIBRARIES pinned CACHE STRING "")

# Those systems have a C++ library from before C++20.
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT -static-libstdc++)
endforeach()
