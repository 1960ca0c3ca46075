# The library's own objects are linked in, so that the linker can send their calls through refuse.c.
add_executable(test_faults main.c arguments.c call.c cases.c cycles.c deaths.c descriptors.c forks.c player.c refuse.c
                           shortages.c usage.c)
target_compile_definitions(test_faults PRIVATE SANITIZED=${SANITIZED})
target_link_libraries(test_faults PRIVATE tutti_internal test_support)
foreach(function malloc calloc realloc aligned_alloc reallocarray strdup mmap memfd_create ftruncate fstat fcntl getrandom
                 pthread_create socket bind listen accept4 connect getsockopt sendmsg recvmsg stat syscall)
    target_link_options(test_faults PRIVATE LINKER:--wrap=${function})
endforeach()

foreach(name call_text departures)
    add_executable(test_${name} ${name}.c)
    target_link_libraries(test_${name} PRIVATE tutti_internal test_support)
    add_test(NAME ${name} COMMAND test_${name})
endforeach()

add_executable(test_survival survival.c arguments.c call.c rig.c soak.c usage.c)
target_compile_definitions(test_survival PRIVATE SANITIZED=${SANITIZED})
target_link_libraries(test_survival PRIVATE tutti_internal test_support)
add_backend_test(survival test_survival)
set_tests_properties(survival.cpu PROPERTIES DISABLED ON) # it runs among these:

add_executable(test_partitions partitions.c arguments.c call.c network.c)
target_link_libraries(test_partitions PRIVATE tutti_internal test_support)
target_link_options(test_partitions PRIVATE LINKER:--wrap=connect,--wrap=listen,--wrap=clock_gettime)

add_executable(test_growth growth.c arguments.c call.c)
target_link_libraries(test_growth PRIVATE tutti_internal test_support)

set(commands $<TARGET_FILE:test_faults> -*hosts* -- $<TARGET_FILE:test_faults> *hosts* -- $<TARGET_FILE:test_survival>
             -- $<TARGET_FILE:test_bootstrap_hosts> -- $<TARGET_FILE:test_growth>)
# These sleep most of the time.
foreach(pattern resets_* kills_* firewalls_* frozen_* a_paused_host_* a_*rank_* one_set_*)
    list(APPEND commands -- $<TARGET_FILE:test_partitions> ${pattern})
endforeach()
# Open MPI and PMIx are not built with the sanitizers, which would report on them.
if(NOT TUTTI_SANITIZE)
    find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
    list(APPEND commands -- ${Python3_EXECUTABLE} -B ${PROJECT_SOURCE_DIR}/tests/hosts/test_cluster.py)
endif()
add_test(NAME faults COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/side_by_side.sh ${commands})
set_tests_properties(faults PROPERTIES ENVIRONMENT "TUTTI_DEVICE=cpu;TEST_BUILD=${PROJECT_BINARY_DIR}")

foreach(name survive replace)
    add_executable(example_${name} ${PROJECT_SOURCE_DIR}/examples/${name}.c)
    target_link_libraries(example_${name} PRIVATE tutti)
    add_test(NAME example.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_${name}.sh $<TARGET_FILE:tutti_cli>
                                          $<TARGET_FILE:example_${name}>)
endforeach()
