cmake_minimum_required(VERSION 3.22)
project(vulkan_example LANGUAGES CXX)

if(NOT TARGET tensorlift::tensorlift)
  find_package(tensorlift REQUIRED)
endif()
find_package(Vulkan REQUIRED)
find_program(GLSLANG glslangValidator REQUIRED)

add_executable(vulkan_example main.cpp multiplier.cpp multiply.comp)
target_link_libraries(vulkan_example PRIVATE tensorlift::tensorlift Vulkan::Vulkan)

# The program looks for its shader beside itself.
set_target_properties(vulkan_example PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/multiply.comp)
add_custom_command(TARGET vulkan_example POST_BUILD
  COMMAND ${GLSLANG} --quiet -V ${PROJECT_SOURCE_DIR}/multiply.comp
          -o $<TARGET_FILE_DIR:vulkan_example>/multiply.spv)
