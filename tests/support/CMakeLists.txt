add_library(test_support STATIC ranks.c backend.c backend_hip.c $<$<BOOL:${HAVE_CUDA}>:backend_cuda.c>)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_support PUBLIC cmocka cuda_driver hip_runtime Threads::Threads)

add_executable(test_ranks test_ranks.c)
target_link_libraries(test_ranks PRIVATE test_support)
add_test(NAME ranks COMMAND test_ranks)
