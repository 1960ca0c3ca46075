add_library(test_net_rig STATIC rig.c)
target_link_libraries(test_net_rig PUBLIC net test_capture)
target_include_directories(test_net_rig PUBLIC ${PROJECT_SOURCE_DIR}/tests)

foreach(name puts)
    add_executable(test_net_${name} test_${name}.c)
    target_link_libraries(test_net_${name} PRIVATE test_net_rig)
endforeach()

add_test(NAME net.tcp COMMAND test_net_puts NCCL_NET=Socket NCCL_SOCKET_NTHREADS=0)
add_test(NAME net.tcp_lanes COMMAND test_net_puts NCCL_NET=Socket NCCL_SOCKET_NTHREADS=2 NCCL_NSOCKS_PERTHREAD=2)
