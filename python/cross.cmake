# The targets that nanobind needs, for a CPython other than the one that runs the build.
# FindPython would take the headers and libraries of the latter.
file(GLOB header ${TENSORLIFT_TARGET_PYTHON}/include/patchlevel.h
                 ${TENSORLIFT_TARGET_PYTHON}/include/python3.*/patchlevel.h)
if(NOT header)
  message(FATAL_ERROR "Set TENSORLIFT_TARGET_PYTHON to the folder of the CPython to build for: there "
                      "are no headers in \"${TENSORLIFT_TARGET_PYTHON}/include\"")
endif()
file(STRINGS ${header} line REGEX "^#define PY_MINOR_VERSION")
string(REGEX MATCH "[0-9]+" minor "${line}")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(Python_VERSION 3.${minor})
cmake_path(GET header PARENT_PATH Python_INCLUDE_DIRS)
add_library(Python::Module INTERFACE IMPORTED)
add_library(Python::SABIModule INTERFACE IMPORTED)

# nanobind's names for the endings of a module: for one version, and for the stable ABI.
if(WIN32)
  set(NB_SUFFIX .cp3${minor}-win_amd64.pyd)
  set(NB_SUFFIX_S .pyd)
  target_link_libraries(Python::Module INTERFACE
                        ${TENSORLIFT_TARGET_PYTHON}/libs/python3${minor}.lib)
  target_link_libraries(Python::SABIModule INTERFACE ${TENSORLIFT_TARGET_PYTHON}/libs/python3.lib)
elseif(APPLE)
  set(NB_SUFFIX .cpython-3${minor}-darwin.so)
  set(NB_SUFFIX_S .abi3.so)
else()
  set(NB_SUFFIX .cpython-3${minor}-${CMAKE_SYSTEM_PROCESSOR}-linux-gnu.so)
  set(NB_SUFFIX_S .abi3.so)
endif()
# It would make others from these, which describe the CPython that runs the build.
foreach(name Python_SOABI Python_SOSABI SKBUILD_SOABI SKBUILD_SOSABI)
  unset(${name})
  unset(${name} CACHE)
endforeach()
