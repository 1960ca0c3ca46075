add_library(standin_core STATIC graphs.c kernels.c machine.c memory.c streams.c tasks.c)
target_include_directories(standin_core PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(standin_core PRIVATE tutti_internal)
# Speed does not matter here, and the kernels take long to optimise.
set_property(SOURCE kernels.c PROPERTY COMPILE_OPTIONS $<IF:${SANITIZED},-Og,-O1> -g1 -fno-math-errno)

if(NOT HAVE_CUDA)
    return()
endif()

# A program finds it through LD_LIBRARY_PATH=<build>/lib/standin.
add_library(standin_cuda SHARED cuda.c cuda_memory.c cuda_multicast.c cuda_streams.c)
target_include_directories(standin_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(standin_cuda SYSTEM PRIVATE ${TUTTI_CUDA_INCLUDE})
target_link_libraries(standin_cuda PRIVATE standin_core)
set_target_properties(standin_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                              LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/standin)

# They look inside communicators, so they link the library's own objects.
set(tests standin.streams standin.messages standin.moe standin.uneven standin.replays standin.norm standin.shortages
          standin.suspensions standin.suspended_models standin.puts standin.pytorch standin.blocks)
foreach(name paths driver topology fabric suspend)
    add_executable(test_${name} scene.c test_${name}.c)
    target_link_libraries(test_${name} PRIVATE tutti_internal test_support)
    add_dependencies(test_${name} standin_cuda fake_nvml)
    add_test(NAME standin.${name} COMMAND test_${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    list(APPEND tests standin.${name})
endforeach()
target_compile_definitions(test_fabric PRIVATE SANITIZED=${SANITIZED})
target_compile_definitions(test_suspend PRIVATE PLUGIN_FILE="$<TARGET_FILE:nccl-net-v12>")
add_dependencies(test_suspend nccl-net-v12)

add_executable(test_shortages test_shortages.c)
target_link_libraries(test_shortages PRIVATE tutti test_support ${CMAKE_DL_LIBS})
add_dependencies(test_shortages standin_cuda fake_nvml)

set(stand_ins LD_LIBRARY_PATH=$<TARGET_FILE_DIR:standin_cuda>:$<TARGET_FILE_DIR:fake_nvml>)
add_test(NAME standin.streams COMMAND test_collectives streams)
add_test(NAME standin.messages COMMAND test_collectives messages -ranks=[5-9])
add_test(NAME standin.moe COMMAND test_collectives moe a_graph*)
add_test(NAME standin.uneven COMMAND test_collectives uneven a_graph*)
add_test(NAME standin.replays COMMAND test_collectives failures a_replayed*)
add_test(NAME standin.suspensions COMMAND test_nccl *_a_suspension)
add_test(NAME standin.suspended_models COMMAND test_collectives *_a_suspension -hosts=*)
add_test(NAME standin.puts COMMAND test_nccl one_sided_*)
add_test(NAME standin.pytorch COMMAND test_nccl pytorch_*)
add_test(NAME standin.blocks COMMAND test_nccl a_config_bounds_*)
add_test(NAME standin.norm COMMAND test_collectives norm -hosts=* -ranks=[13])
add_test(NAME standin.shortages COMMAND test_shortages)
set_tests_properties(${tests} PROPERTIES ENVIRONMENT "${stand_ins};TUTTI_DEVICE=cuda;TEST_TIMEOUT=60")
