cmake_minimum_required(VERSION 3.22)
project(c_device LANGUAGES C)

find_package(tensorlift REQUIRED)

add_executable(c_device main.c)
set_target_properties(c_device PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(c_device PRIVATE tensorlift::c)
