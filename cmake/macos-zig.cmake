# Cross-builds for arm64 macOS with Zig's Clang, which brings Darwin's C headers. The environment
# variable TENSORLIFT_ZIG is the path of `zig`. Nothing here can run the results.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_C_COMPILER $ENV{TENSORLIFT_ZIG} cc -target aarch64-macos.14.0)
set(CMAKE_CXX_COMPILER $ENV{TENSORLIFT_ZIG} c++ -target aarch64-macos.14.0)
set(CMAKE_AR llvm-ar)
set(CMAKE_RANLIB llvm-ranlib)
set(CMAKE_INSTALL_NAME_TOOL /bin/false) # CMake wants one, but only an installation runs it.
set(TENSORLIFT_LIBRARIES pinned CACHE STRING "")
