cmake_minimum_required(VERSION 3.21)
project(tensorlift_libtorch_example CXX)

set(TORCH_CPU_ROOT "" CACHE PATH
    "A torch whose CPU libraries alone are linked. find_package(Torch) needs a CUDA toolkit \
when torch is a CUDA build, as pip's is.")

add_executable(run_module main.cpp load_module.cpp)
target_compile_features(run_module PRIVATE cxx_std_20)

find_package(tensorlift REQUIRED)
target_link_libraries(run_module PRIVATE tensorlift::tensorlift)

if(TORCH_CPU_ROOT)
  target_include_directories(run_module SYSTEM PRIVATE "${TORCH_CPU_ROOT}/include")
  target_link_directories(run_module PRIVATE "${TORCH_CPU_ROOT}/lib")
  target_link_libraries(run_module PRIVATE torch_cpu c10)
else()
  find_package(Torch REQUIRED)
  target_link_libraries(run_module PRIVATE ${TORCH_LIBRARIES})
endif()
