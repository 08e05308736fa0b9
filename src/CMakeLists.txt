# The x86 file chooses its instructions at run time, in a way that only GCC and Clang have.
set(vectors portable)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND NOT WIN32)
  set(vectors x86)
endif()

add_library(tensorlift STATIC
  api/checkpoint.cpp
  api/convert.cpp
  api/dlpack.cpp
  api/load.cpp
  api/output_checkpoint.cpp
  api/save.cpp
  api/snapshot.cpp
  base/crc32.cpp
  base/crc32_${TENSORLIFT_CRC}.cpp
  base/dtype.cpp
  base/fail.cpp
  base/size.cpp
  base/thread_pool.cpp
  base/warm_heap.cpp
  devices/cpu.cpp
  devices/cuda/device.cpp
  devices/cuda/driver.cpp
  devices/cuda/gpu.cpp
  devices/device_name.cpp
  devices/registry.cpp
  formats/context.cpp
  formats/diagnosis.cpp
  formats/folder.cpp
  formats/json.cpp
  formats/legacy/reader.cpp
  formats/open.cpp
  formats/readers.cpp
  formats/safetensors/reader.cpp
  formats/safetensors/writer.cpp
  formats/sharded/index_file.cpp
  formats/sharded/names.cpp
  formats/sharded/reader.cpp
  formats/tar/reader.cpp
  formats/torch_pickle.cpp
  formats/zip/archive.cpp
  formats/zip/diagnosis.cpp
  formats/zip/reader.cpp
  formats/zip/writer.cpp
  manifest/arrays.cpp
  manifest/cast_rules.cpp
  manifest/index.cpp
  manifest/manifest.cpp
  manifest/pickled_modules.cpp
  manifest/rebuild.cpp
  pickle/cost_meter.cpp
  pickle/graph.cpp
  pickle/memo.cpp
  pickle/reader.cpp
  placement/advice.cpp
  placement/destinations.cpp
  placement/layout.cpp
  placement/map_location.cpp
  placement/selection.cpp
  plan/plan.cpp
  plan/sizing.cpp
  sink/gather.cpp
  slicing/gather_source.cpp
  slicing/slices.cpp
  source/cursor.cpp
  source/extent.cpp
  source/file_source.cpp
  source/memory_source.cpp
  source/spool.cpp
  transfer/cast.cpp
  transfer/cast_${vectors}.cpp
  transfer/compare.cpp
  transfer/copy_out.cpp
  transfer/delivery.cpp
  transfer/overflow.cpp
  transfer/read_back.cpp
  transfer/ring.cpp
  transfer/staging_pool.cpp
  transfer/transfer.cpp
  transfer/worker.cpp
  transfer/worker_group.cpp
)
add_library(tensorlift::tensorlift ALIAS tensorlift)

include(devices/d3d12/sources.cmake)
include(devices/vulkan/sources.cmake)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_sources(tensorlift PRIVATE
    platform/linux/file_source.cpp
    platform/linux/library.cpp
    platform/linux/mapping.cpp
    platform/linux/memory.cpp
    platform/linux/output_file.cpp
    platform/linux/page_cache.cpp
    platform/linux/path.cpp
    platform/linux/process.cpp
    platform/linux/relocation.cpp
    platform/linux/scratch.cpp
    platform/linux/temporary_file.cpp
    platform/linux/threads.cpp
  )
elseif(WIN32)
  target_sources(tensorlift PRIVATE
    platform/windows/file.cpp
    platform/windows/file_source.cpp
    platform/windows/library.cpp
    platform/windows/memory.cpp
    platform/windows/output_file.cpp
    platform/windows/path.cpp
    platform/windows/process.cpp
    platform/windows/scratch.cpp
    platform/windows/temporary_file.cpp
    platform/windows/threads.cpp
    platform/windows/win32.cpp
  )
else()
  message(FATAL_ERROR "tensorlift builds on Linux and Windows only")
endif()

# Header-only fmt costs seconds in every translation unit, so each stage is compiled as one,
# with its subfolders.
set_target_properties(tensorlift PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
get_target_property(sources tensorlift SOURCES)
foreach(source IN LISTS sources)
  string(REGEX MATCH "^[^/]+" folder ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()

target_compile_features(tensorlift PUBLIC cxx_std_20)
target_compile_definitions(tensorlift PRIVATE TENSORLIFT_VERSION="${PROJECT_VERSION}")
target_include_directories(tensorlift PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(tensorlift PRIVATE $<BUILD_INTERFACE:tensorlift_internal>
                      ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})
if(TENSORLIFT_CRC STREQUAL "libdeflate")
  target_link_libraries(tensorlift PRIVATE Libdeflate::Libdeflate)
endif()

add_subdirectory(c_api)
