# Only the headers are needed, and they are the same for every system.
find_path(TENSORLIFT_VULKAN_HEADERS vulkan/vulkan_core.h
  HINTS ENV VULKAN_SDK PATHS /usr PATH_SUFFIXES include Include NO_CMAKE_FIND_ROOT_PATH)
if(NOT TENSORLIFT_VULKAN_HEADERS)
  message(FATAL_ERROR "tensorlift needs the Vulkan headers. On Debian or Ubuntu: "
                      "apt-get install libvulkan-dev")
endif()
set(vulkan_headers ${TENSORLIFT_VULKAN_HEADERS})
if(CMAKE_CROSSCOMPILING)
  # Their folder may hold the C library of the build machine too.
  set(vulkan_headers ${CMAKE_CURRENT_BINARY_DIR}/vulkan_headers)
  file(GLOB vulkan_folders ${TENSORLIFT_VULKAN_HEADERS}/vulkan
                           ${TENSORLIFT_VULKAN_HEADERS}/vk_video)
  file(COPY ${vulkan_folders} DESTINATION ${vulkan_headers} FILES_MATCHING PATTERN *.h)
endif()

target_include_directories(tensorlift SYSTEM PRIVATE ${vulkan_headers})
target_sources(tensorlift PRIVATE
  devices/vulkan/adapter.cpp
  devices/vulkan/allocation.cpp
  devices/vulkan/api.cpp
  devices/vulkan/context.cpp
  devices/vulkan/device.cpp
  devices/vulkan/pool.cpp
  devices/vulkan/slot.cpp
)
