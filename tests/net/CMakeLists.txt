add_library(test_net_rig STATIC rig.c)
target_link_libraries(test_net_rig PUBLIC tutti_internal test_capture)

# soft_roce.sh runs the last of these.
foreach(name connections plugins ib_settings puts verbs)
    add_executable(test_net_${name} test_${name}.c)
    target_link_libraries(test_net_${name} PRIVATE test_net_rig)
endforeach()

add_executable(bench_idle_pass idle_pass.c)
target_link_libraries(bench_idle_pass PRIVATE test_net_rig)

# The plugins have a folder of their own, so that only a test which asks for one finds it.
set(plugins ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/net-plugins)
foreach(version 5 6 7 8 9 10 11 12)
    add_library(nccl-net-v${version} MODULE plugin.c)
    target_include_directories(nccl-net-v${version} PRIVATE ${PROJECT_SOURCE_DIR}/src)
    target_compile_definitions(nccl-net-v${version} PRIVATE VERSION=${version})
    set_target_properties(nccl-net-v${version} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${plugins})
    target_link_libraries(nccl-net-v${version} PRIVATE ${CMAKE_DL_LIBS})
    add_dependencies(test_net_rig nccl-net-v${version})
endforeach()
file(MAKE_DIRECTORY ${plugins})
file(CREATE_LINK libnccl-net-v11.so ${plugins}/librccl-net.so SYMBOLIC)
set(awkward NCCL_NET=Awkward NCCL_NET_PLUGIN=${plugins}/libnccl-net-v12.so)

add_test(NAME net.ib_settings COMMAND test_net_ib_settings)
add_test(NAME net.connections COMMAND test_net_connections NCCL_NET=Socket NCCL_SOCKET_NTHREADS=0)
add_test(NAME net.tcp COMMAND test_net_puts NCCL_NET=Socket NCCL_SOCKET_NTHREADS=0)
add_test(NAME net.tcp_streams COMMAND test_net_puts NCCL_NET=Socket NCCL_SOCKET_NTHREADS=2 NCCL_NSOCKS_PERTHREAD=2)
add_test(NAME net.plugin COMMAND test_net_puts ${awkward})
add_test(NAME net.plugins COMMAND test_net_plugins NCCL_IB_DISABLE=1)
set_tests_properties(net.plugins PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${plugins})

# These make communicators, and check their calls as the tests of faults do.
foreach(name probe resets)
    add_executable(test_net_${name} test_${name}.c ../faults/arguments.c ../faults/call.c ../faults/player.c)
    target_compile_definitions(test_net_${name} PRIVATE PLUGIN_FILE="$<TARGET_FILE:nccl-net-v12>")
    target_link_libraries(test_net_${name} PRIVATE test_net_rig test_support)
    add_test(NAME net.${name} COMMAND test_net_${name})
    set_tests_properties(net.${name} PROPERTIES ENVIRONMENT "TUTTI_DEVICE=cpu;NCCL_IB_DISABLE=1")
endforeach()
target_sources(test_net_resets PRIVATE ../faults/network.c)
target_link_options(test_net_resets PRIVATE LINKER:--wrap=connect,--wrap=listen,--wrap=clock_gettime)

add_test(NAME net.plugin_abi COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/plugin_abi.sh)
set_tests_properties(net.plugin_abi PROPERTIES SKIP_RETURN_CODE 77)

# ThreadSanitizer sees the same threads over TCP, and would take long.
if(NOT TUTTI_SANITIZE STREQUAL thread)
    add_test(NAME net.plugin_collectives
             COMMAND test_collectives "hosts=*" -plans -domains -sequences -many_rounds -hundreds* -ranks=80)
    set_tests_properties(net.plugin_collectives PROPERTIES ENVIRONMENT "TUTTI_DEVICE=cpu;${awkward}")
endif()

# The stand-in driver's GPUs crash a thread that touches their memory, so this shows that only the plugin does.
if(HAVE_CUDA)
    set(stand_in LD_LIBRARY_PATH=${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/standin TUTTI_DEVICE=cuda TEST_TIMEOUT=60)
    add_test(NAME net.gpu_direct COMMAND test_collectives hosts=aab -resources -groups -streams)
    set_tests_properties(net.gpu_direct PROPERTIES ENVIRONMENT
                         "${stand_in};${awkward};NCCL_NET_GDR_LEVEL=SYS;TUTTI_TEST_PLUGIN=selected")
endif()

# It looks inside communicators, so it links the library's own objects.
add_executable(test_driver_calls test_driver_calls.c ../standin/scene.c)
target_compile_definitions(test_driver_calls PRIVATE PLUGIN_FILE="$<TARGET_FILE:nccl-net-v12>")
target_link_libraries(test_driver_calls PRIVATE tutti_internal test_support ${CMAKE_DL_LIBS})
add_dependencies(test_driver_calls nccl-net-v12 fake_nvml)
if(HAVE_CUDA)
    add_test(NAME net.driver_calls COMMAND test_driver_calls)
    set_property(TEST net.driver_calls PROPERTY ENVIRONMENT TUTTI_DEVICE=cuda
                 LD_LIBRARY_PATH=$<TARGET_FILE_DIR:standin_cuda>:$<TARGET_FILE_DIR:fake_nvml>)
endif()
if(HIP_TARGETS)
    list(GET HIP_TARGETS 0 first)
    add_test(NAME net.driver_calls_on_hip COMMAND test_driver_calls)
    set_property(TEST net.driver_calls_on_hip PROPERTY ENVIRONMENT TUTTI_DEVICE=hip STANDIN_GFX=${first}
                 LD_LIBRARY_PATH=$<TARGET_FILE_DIR:standin_hip>)
endif()
