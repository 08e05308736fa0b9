# Finds the libraries that the build needs, and names the package of any that is absent.
macro(tensorlift_require name package)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    message(FATAL_ERROR "tensorlift needs ${name} ${ARGN}. On Debian or Ubuntu: "
                        "apt-get install ${package}")
  endif()
endmacro()

# A cross-build finds the host's header-only packages. This keeps their folder off its command lines.
list(APPEND CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES ${TENSORLIFT_HOST_HEADERS})

find_package(Threads REQUIRED)
tensorlift_require(ZLIB zlib1g-dev)
if(TENSORLIFT_CRC STREQUAL "libdeflate")
  tensorlift_require(Libdeflate libdeflate-dev)
endif()
tensorlift_require(fmt libfmt-dev 9)
tensorlift_require(nlohmann_json nlohmann-json3-dev 3.10)
if(TENSORLIFT_CLI)
  tensorlift_require(CLI11 libcli11-dev 2)
endif()
