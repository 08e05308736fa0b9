set(TENSORLIFT_TARGET_PYTHON "${TENSORLIFT_WINDOWS_PYTHON}" CACHE PATH
    "In a cross build, the folder of the CPython to build for")
set(TENSORLIFT_STUB "" CACHE FILEPATH "In a cross build, the _native.pyi of another build")

if(TENSORLIFT_TARGET_PYTHON OR (WIN32 AND NOT CMAKE_HOST_WIN32))
  include(cross.cmake)
else()
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
  if(NOT Python_FOUND)
    message(FATAL_ERROR "tensorlift needs Python 3.10 or later, with its headers. On Linux those "
                        "are a package of their own, such as python3-dev or python3-devel.")
  endif()
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS
                    src/arrays.cpp src/blocks.cpp src/build.cpp src/checkpoint.cpp src/devices.cpp
                    src/dtypes.cpp src/gil.cpp src/module.cpp src/moves.cpp src/plain_reader.cpp src/remote.cpp
                    src/request.cpp src/scratch.cpp src/sources.cpp src/state_dict.cpp)
if(APPLE AND NOT CMAKE_HOST_APPLE)
  # Zig's linker makes no bundles, and does not take nanobind's list of Python's symbols.
  set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)
  set_target_properties(_native PROPERTIES LINK_OPTIONS LINKER:-undefined,dynamic_lookup)
endif()
tensorlift_compile_as_one(_native s)
get_target_property(nanobind_library _native LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
tensorlift_compile_as_one(${nanobind_library} s)
target_link_libraries(_native PRIVATE tensorlift_commands)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR})
# Other extensions in the process may carry other versions of fmt and libdeflate.
target_link_options(_native PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

# What a wheel holds.
add_custom_target(tensorlift_python)
add_dependencies(tensorlift_python _native)
if(TENSORLIFT_CLI)
  add_dependencies(tensorlift_python tensorlift_cli)
endif()

if(TENSORLIFT_STUB)
  configure_file(${TENSORLIFT_STUB} _native.pyi COPYONLY)
elseif(NOT CMAKE_CROSSCOMPILING OR "${CMAKE_SYSTEM_NAME} ${CMAKE_SYSTEM_PROCESSOR}" STREQUAL
                                   "${CMAKE_HOST_SYSTEM_NAME} ${CMAKE_HOST_SYSTEM_PROCESSOR}")
  # It is made by importing the module. nanobind_add_stub fails in a path that has parentheses.
  add_custom_command(OUTPUT _native.pyi DEPENDS _native VERBATIM COMMAND ${Python_EXECUTABLE}
    ${NB_DIR}/stubgen.py -q -i $<TARGET_FILE_DIR:_native> -m _native -o _native.pyi)
  add_custom_target(native_stub ALL DEPENDS _native.pyi)
  add_dependencies(tensorlift_python native_stub)
endif()
