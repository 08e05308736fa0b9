if(WIN32 AND NOT CMAKE_HOST_WIN32)
  include(cross.cmake)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS
                    src/arrays.cpp src/blocks.cpp src/build.cpp src/checkpoint.cpp src/devices.cpp
                    src/dtypes.cpp src/module.cpp src/moves.cpp src/plain_reader.cpp src/remote.cpp
                    src/request.cpp src/scratch.cpp src/sources.cpp src/state_dict.cpp)
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
if(MINGW AND TARGET nanobind-static-abi3) # Most of each file's time goes on the same headers.
  set_target_properties(nanobind-static-abi3 PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
target_link_libraries(_native PRIVATE tensorlift tensorlift_internal)
# Other extensions in the process may carry other versions of fmt and libdeflate.
target_link_options(_native PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

if(NOT CMAKE_CROSSCOMPILING) # It is made by importing the module.
  nanobind_add_stub(native_stub MODULE _native OUTPUT _native.pyi
                    PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)
endif()
