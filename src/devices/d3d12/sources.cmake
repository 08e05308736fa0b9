# Windows has Direct3D 12 itself. Elsewhere it needs vkd3d's headers, which include Vulkan's.
if(NOT WIN32)
  find_path(TENSORLIFT_VKD3D_HEADERS vkd3d_d3d12.h PATH_SUFFIXES vkd3d)
  find_path(TENSORLIFT_VKD3D_VULKAN_HEADERS vulkan/vulkan.h)
  if(NOT TENSORLIFT_VKD3D_HEADERS OR NOT TENSORLIFT_VKD3D_VULKAN_HEADERS)
    message(STATUS "No vkd3d and Vulkan headers: the d3d12 back end will be unavailable")
    target_sources(tensorlift PRIVATE devices/d3d12/absent.cpp)
    return()
  endif()
endif()

# What any code that includes api.h needs. COM objects have no C++ type information to check.
add_library(tensorlift_d3d12_api INTERFACE)
target_link_libraries(tensorlift_d3d12_api INTERFACE tensorlift_internal)
target_compile_definitions(tensorlift_d3d12_api INTERFACE NOMINMAX WIDL_EXPLICIT_AGGREGATE_RETURNS)
if(TENSORLIFT_SANITIZE)
  target_compile_options(tensorlift_d3d12_api INTERFACE -fno-sanitize=vptr)
endif()

add_library(tensorlift_d3d12 OBJECT
  devices/d3d12/device.cpp devices/d3d12/gpu.cpp devices/d3d12/staging.cpp)
if(WIN32)
  target_sources(tensorlift_d3d12 PRIVATE devices/d3d12/platform_windows.cpp)
else()
  target_sources(tensorlift_d3d12 PRIVATE devices/d3d12/platform_vkd3d.cpp)
  target_include_directories(tensorlift_d3d12_api SYSTEM INTERFACE
    ${TENSORLIFT_VKD3D_HEADERS} ${TENSORLIFT_VKD3D_VULKAN_HEADERS})
endif()
set_target_properties(tensorlift_d3d12 PROPERTIES UNITY_BUILD ON)
target_include_directories(tensorlift_d3d12 PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tensorlift_d3d12 PRIVATE tensorlift_d3d12_api)
target_link_libraries(tensorlift PRIVATE $<BUILD_INTERFACE:tensorlift_d3d12>)
