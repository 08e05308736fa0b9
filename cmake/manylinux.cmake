# Builds for any Linux with glibc 2.28 or later, with conda-forge's GCC. The environment variable
# TENSORLIFT_GCC is the common start of its programs' paths, such as bin/aarch64-conda-linux-gnu-.
set(CMAKE_SYSTEM_NAME Linux)
string(REGEX MATCH "([^/-]+)-[^/]*$" _ "$ENV{TENSORLIFT_GCC}")
set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
set(CMAKE_C_COMPILER $ENV{TENSORLIFT_GCC}gcc)
set(CMAKE_CXX_COMPILER $ENV{TENSORLIFT_GCC}g++)
set(TENSORLIFT_LIBRARIES pinned CACHE STRING "")

# Those systems have a C++ library from before C++20. Their unwinder serves, and an extension must
# share it with the rest of its process.
set(CMAKE_EXE_LINKER_FLAGS_INIT "-static-libstdc++ -static-libgcc")
set(CMAKE_SHARED_LINKER_FLAGS_INIT -static-libstdc++)
set(CMAKE_MODULE_LINKER_FLAGS_INIT -static-libstdc++)
