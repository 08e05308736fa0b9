# The x86 file chooses its instructions at run time, in a way that only GCC and Clang have.
set(vectors portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$" AND NOT MSVC AND NOT APPLE)
  set(vectors x86)
endif()

# Every translation unit spends seconds on the same headers and templates, so the library is compiled
# as a few large ones. Each is optimised by how often its code runs. This one's runs for each read.
add_library(tensorlift STATIC
  api/checkpoint.cpp
  api/dlpack.cpp
  api/load.cpp
  api/output_checkpoint.cpp
  api/save.cpp
  api/snapshot.cpp
  base/crc32.cpp
  base/crc32_${TENSORLIFT_CRC}.cpp
  base/dtype.cpp
  base/fail.cpp
  base/fmt.cpp
  base/size.cpp
  base/thread_pool.cpp
  base/warm_heap.cpp
  devices/cpu.cpp
  devices/cuda/device.cpp
  devices/cuda/driver.cpp
  devices/cuda/gpu.cpp
  devices/device_name.cpp
  devices/registry.cpp
  sink/gather.cpp
  source/cursor.cpp
  source/extent.cpp
  source/file_source.cpp
  source/memory_source.cpp
  source/spool.cpp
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

add_library(tensorlift_per_tensor OBJECT
  derived/assembled.cpp
  derived/checked_record.cpp
  derived/decoded.cpp
  formats/context.cpp
  formats/diagnosis.cpp
  formats/folder.cpp
  formats/gguf/header.cpp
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
  slicing/gather_source.cpp
  slicing/slices.cpp
)
add_library(tensorlift_per_element OBJECT
  formats/gguf/types.cpp
  survey/numbers.cpp
  transfer/cast.cpp
  transfer/cast_${vectors}.cpp
)
add_library(tensorlift_seldom OBJECT
  convert/choice.cpp
  convert/convert.cpp
  convert/to_safetensors.cpp
  convert/to_torch.cpp
  derived/tiling.cpp
  formats/dcp/metadata.cpp
  formats/dcp/nesting.cpp
  formats/dcp/reader.cpp
  formats/fields.cpp
  formats/gguf/reader.cpp
  formats/inner.cpp
  formats/pt2/reader.cpp
  formats/torch_pickle_writer.cpp
  formats/zero/flat.cpp
  formats/zero/reader.cpp
  pickle/emitter.cpp
  survey/survey.cpp
)

tensorlift_compile_as_one(tensorlift 1)
tensorlift_compile_as_one(tensorlift_per_tensor 2)
tensorlift_compile_as_one(tensorlift_per_element 3)
tensorlift_compile_as_one(tensorlift_seldom g)
foreach(part tensorlift_per_tensor tensorlift_per_element tensorlift_seldom)
  target_include_directories(${part} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${part} PRIVATE tensorlift_internal)
  target_link_libraries(tensorlift PRIVATE $<BUILD_INTERFACE:${part}>)
endforeach()

include(devices/d3d12/sources.cmake)
include(devices/vulkan/sources.cmake)

if(WIN32)
  target_sources(tensorlift PRIVATE
    platform/windows/file.cpp
    platform/windows/file_source.cpp
    platform/windows/library.cpp
    platform/windows/memory.cpp
    platform/windows/number.cpp
    platform/windows/output_file.cpp
    platform/windows/path.cpp
    platform/windows/process.cpp
    platform/windows/scratch.cpp
    platform/windows/temporary_file.cpp
    platform/windows/threads.cpp
    platform/windows/win32.cpp
  )
else()
  target_sources(tensorlift PRIVATE
    platform/posix/file_source.cpp
    platform/posix/library.cpp
    platform/posix/memory.cpp
    platform/posix/number.cpp
    platform/posix/output_file.cpp
    platform/posix/path.cpp
    platform/posix/process.cpp
    platform/posix/scratch.cpp
    platform/posix/temporary_file.cpp
    platform/posix/threads.cpp
  )
endif()
if(TENSORLIFT_PLATFORM STREQUAL "linux")
  target_sources(tensorlift PRIVATE
    platform/linux/files.cpp
    platform/linux/library.cpp
    platform/linux/mapping.cpp
    platform/linux/memory.cpp
    platform/linux/page_cache.cpp
    platform/linux/process.cpp
    platform/linux/relocation.cpp
    platform/linux/threads.cpp
  )
elseif(NOT WIN32)
  target_sources(tensorlift PRIVATE
    platform/generic/files.cpp
    platform/generic/mapping.cpp
    platform/generic/memory.cpp
    platform/generic/threads.cpp
  )
  if(APPLE)
    target_sources(tensorlift PRIVATE platform/macos/system.cpp)
  else()
    target_sources(tensorlift PRIVATE platform/generic/system.cpp)
  endif()
endif()

target_compile_features(tensorlift PUBLIC cxx_std_20)
target_compile_definitions(tensorlift PRIVATE TENSORLIFT_VERSION="${PROJECT_VERSION}")
target_include_directories(tensorlift PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(tensorlift PRIVATE $<BUILD_INTERFACE:tensorlift_internal>
                      $<BUILD_INTERFACE:tensorlift_vulkan_headers> Threads::Threads ${CMAKE_DL_LIBS})
if(TENSORLIFT_HAS_SYSTEM_ZLIB)
  target_link_libraries(tensorlift PRIVATE ZLIB::ZLIB)
else()
  target_link_libraries(tensorlift PRIVATE $<BUILD_INTERFACE:tensorlift_zlib>)
endif()
if(TENSORLIFT_HAS_SYSTEM_LIBDEFLATE)
  target_link_libraries(tensorlift PRIVATE Libdeflate::Libdeflate)
elseif(TARGET tensorlift_libdeflate)
  target_link_libraries(tensorlift PRIVATE $<BUILD_INTERFACE:tensorlift_libdeflate>)
endif()

add_subdirectory(c_api)
