# Compiles a target's sources as one translation unit. In a release build it does so at `level`, such
# as 1 for -O1: a higher one than its code needs costs build time, and gains nothing.
function(tensorlift_compile_as_one target level)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(NOT MSVC)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O${level}>)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU") # Else it inlines no exported function.
    target_compile_options(${target} PRIVATE -fno-semantic-interposition)
  endif()
endfunction()
