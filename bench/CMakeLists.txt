add_executable(discard discard.c)
target_link_libraries(discard PRIVATE tensorlift::c)
