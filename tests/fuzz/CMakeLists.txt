find_package(ZLIB REQUIRED)

# Left without coverage instrumentation, so that only the product guides the fuzzer.
add_library(tensorlift_fuzz_support STATIC exercise.cpp ../support/zip_writer.cpp)
target_include_directories(tensorlift_fuzz_support PUBLIC ..)
target_compile_options(tensorlift_fuzz_support PRIVATE -fno-sanitize=fuzzer-no-link)
target_link_libraries(tensorlift_fuzz_support
  PUBLIC tensorlift::tensorlift tensorlift_internal PRIVATE ZLIB::ZLIB)

foreach(parser pickle zip legacy safetensors gguf dcp zero pt2)
  add_executable(fuzz_${parser} fuzz_${parser}.cpp)
  target_link_libraries(fuzz_${parser} PRIVATE tensorlift_fuzz_support)
  target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
endforeach()
