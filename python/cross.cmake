# The targets that nanobind needs, for a Windows CPython that the build machine cannot run.
# FindPython would take the headers and libraries of the interpreter that runs nanobind.
set(TENSORLIFT_WINDOWS_PYTHON "" CACHE PATH "The folder of a Windows python.exe, 3.12 or later")
set(import_library ${TENSORLIFT_WINDOWS_PYTHON}/libs/python3.lib)
if(NOT EXISTS ${import_library})
  message(FATAL_ERROR "Set TENSORLIFT_WINDOWS_PYTHON to the folder of a Windows python.exe, 3.12 or "
                      "later: there is no ${import_library}")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# The stable ABI, so that one module serves 3.12 and all later versions.
set(Python_VERSION 3.12)
set(Python_INCLUDE_DIRS ${TENSORLIFT_WINDOWS_PYTHON}/include)
set(Python_SOABI cp312-win_amd64)
set(Python_SOSABI "")
foreach(target Python::Module Python::SABIModule)
  add_library(${target} INTERFACE IMPORTED)
  target_link_libraries(${target} INTERFACE ${import_library})
endforeach()
