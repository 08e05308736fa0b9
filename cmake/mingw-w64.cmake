# Cross-builds for 64-bit Windows with Debian's or Ubuntu's mingw-w64, and runs programs under Wine.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
set(CMAKE_CROSSCOMPILING_EMULATOR ${CMAKE_CURRENT_LIST_DIR}/run-under-wine)

set(CMAKE_FIND_ROOT_PATH /usr/x86_64-w64-mingw32)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)

# The results need no DLL but Windows' own. GNU's archiver and linker take half a minute for each
# target of an unoptimised build, where LLVM's take under a second.
set(ZLIB_LIBRARY /usr/x86_64-w64-mingw32/lib/libz.a CACHE FILEPATH "")
set(CMAKE_AR llvm-ar)
set(CMAKE_RANLIB llvm-ranlib)
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT
      "-static -fno-use-linker-plugin \"-B${CMAKE_CURRENT_LIST_DIR}/lld\"")
endforeach()

set(TENSORLIFT_LIBRARIES pinned CACHE STRING "")
set(TENSORLIFT_GTEST_SOURCE /usr/src/googletest CACHE PATH "")
