# Gives each library a target named tensorlift_NAME: the system's, or else a pinned release.
include(Pinned)
find_package(Threads REQUIRED)

if(NOT TENSORLIFT_LIBRARIES MATCHES "^(auto|system|pinned)$")
  message(FATAL_ERROR "TENSORLIFT_LIBRARIES is auto, system or pinned, not ${TENSORLIFT_LIBRARIES}")
endif()

macro(tensorlift_find package)
  set(${package}_FOUND FALSE)
  if(NOT TENSORLIFT_LIBRARIES STREQUAL "pinned")
    find_package(${package} ${ARGN} QUIET)
  endif()
endmacro()

# For a library that is all headers. `system_target` is used if `is_found`.
function(tensorlift_headers name is_found system_target)
  add_library(tensorlift_${name} INTERFACE)
  if(is_found)
    get_target_property(folders ${system_target} INTERFACE_INCLUDE_DIRECTORIES)
  else()
    tensorlift_fetch(${name} source)
    set(folders ${source}/include)
  endif()
  target_include_directories(tensorlift_${name} SYSTEM INTERFACE ${folders})
endfunction()

# Its objects go into tensorlift's own archive, so that nothing else has to be linked.
function(tensorlift_compiled name source)
  list(TRANSFORM ARGN PREPEND ${source}/)
  add_library(tensorlift_${name} OBJECT ${ARGN})
  set_target_properties(tensorlift_${name} PROPERTIES C_VISIBILITY_PRESET hidden)
  target_include_directories(tensorlift_${name} SYSTEM PUBLIC ${source})
endfunction()

tensorlift_find(ZLIB)
set(TENSORLIFT_HAS_SYSTEM_ZLIB ${ZLIB_FOUND})
if(NOT ZLIB_FOUND)
  tensorlift_fetch(zlib source)
  tensorlift_compiled(zlib ${source} adler32.c crc32.c inffast.c inflate.c inftrees.c zutil.c)
  # A program may link zlib too. Its own prefix leaves out one name.
  target_compile_definitions(tensorlift_zlib PUBLIC Z_PREFIX z_errmsg=tensorlift_z_errmsg)
endif()

set(TENSORLIFT_HAS_SYSTEM_LIBDEFLATE FALSE)
if(TENSORLIFT_CRC STREQUAL "libdeflate")
  tensorlift_find(Libdeflate)
  set(TENSORLIFT_HAS_SYSTEM_LIBDEFLATE ${Libdeflate_FOUND})
  if(NOT Libdeflate_FOUND)
    tensorlift_fetch(libdeflate source)
    tensorlift_compiled(libdeflate ${source}
                        lib/crc32.c lib/arm/cpu_features.c lib/x86/cpu_features.c)
    target_compile_definitions(tensorlift_libdeflate PUBLIC
                               libdeflate_crc32=tensorlift_libdeflate_crc32)
    # These compilers have dropped a target attribute that it uses unless this is defined.
    if((CMAKE_C_COMPILER_ID STREQUAL "GNU" AND CMAKE_C_COMPILER_VERSION VERSION_GREATER_EQUAL 16) OR
       (CMAKE_C_COMPILER_ID STREQUAL "Clang" AND CMAKE_C_COMPILER_VERSION VERSION_GREATER_EQUAL 22))
      target_compile_definitions(tensorlift_libdeflate PRIVATE __EVEX512__)
    endif()
  endif()
endif()

tensorlift_find(fmt 9)
tensorlift_headers(fmt ${fmt_FOUND} fmt::fmt-header-only)
# In a namespace of its own: a program may link fmt too.
target_compile_definitions(tensorlift_fmt INTERFACE
  "FMT_BEGIN_NAMESPACE=namespace fmt { inline namespace for_tensorlift {" "FMT_END_NAMESPACE=}}")
tensorlift_find(nlohmann_json 3.10)
tensorlift_headers(json ${nlohmann_json_FOUND} nlohmann_json::nlohmann_json)
if(TENSORLIFT_CLI OR TENSORLIFT_PYTHON)
  tensorlift_find(CLI11 2)
  tensorlift_headers(CLI11 ${CLI11_FOUND} CLI11::CLI11)
endif()

add_library(tensorlift_vulkan_headers INTERFACE)
if(NOT TENSORLIFT_LIBRARIES STREQUAL "pinned")
  find_path(TENSORLIFT_VULKAN_HEADERS vulkan/vulkan_core.h
            HINTS ENV VULKAN_SDK PATH_SUFFIXES include Include)
endif()
if(TENSORLIFT_VULKAN_HEADERS)
  set(source ${TENSORLIFT_VULKAN_HEADERS})
else()
  tensorlift_fetch(Vulkan-Headers source)
  set(source ${source}/include)
endif()
target_include_directories(tensorlift_vulkan_headers SYSTEM INTERFACE ${source})
