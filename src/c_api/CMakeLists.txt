add_library(tensorlift_c SHARED adoption.cpp boundary.cpp devices.cpp loading.cpp)
add_library(tensorlift::c ALIAS tensorlift_c)
set_target_properties(tensorlift_c PROPERTIES EXPORT_NAME c SOVERSION 1
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
tensorlift_compile_as_one(tensorlift_c 1)
target_compile_definitions(tensorlift_c PRIVATE TENSORLIFT_VERSION="${PROJECT_VERSION}")
target_include_directories(tensorlift_c PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(tensorlift_c PRIVATE tensorlift tensorlift_internal)

# Only the C functions are exported, so the library can share a process with any C++.
if(WIN32)
  target_compile_definitions(tensorlift_c PRIVATE "TL_API=__declspec(dllexport)")
elseif(APPLE)
  target_link_options(tensorlift_c PRIVATE
                      LINKER:-exported_symbols_list,${CMAKE_CURRENT_SOURCE_DIR}/exports.txt)
else()
  # It is never unloaded, because the threads that it keeps are in its code.
  target_link_options(tensorlift_c PRIVATE LINKER:-z,nodelete
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()

include(GNUInstallDirs)
install(TARGETS tensorlift_c EXPORT tensorliftTargets
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
