add_library(test_support STATIC ranks.c backend.c memory.c)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(test_support PUBLIC cmocka shim Threads::Threads)

add_executable(test_ranks test_ranks.c)
target_link_libraries(test_ranks PRIVATE test_support)
add_test(NAME ranks COMMAND test_ranks)
