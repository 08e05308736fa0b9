cmake_minimum_required(VERSION 3.22)
project(load_example LANGUAGES CXX)

find_package(tensorlift REQUIRED)

add_executable(load_example main.cpp)
target_link_libraries(load_example PRIVATE tensorlift::tensorlift)
