# The library's own objects are linked in, so that the linker can send their calls through refuse.c.
add_executable(test_faults main.c cases.c cycles.c deaths.c player.c refuse.c shortages.c usage.c)
target_compile_definitions(test_faults PRIVATE SANITIZED=${SANITIZED})
target_link_libraries(test_faults PRIVATE comm test_support)
foreach(function malloc calloc realloc aligned_alloc reallocarray strdup mmap memfd_create ftruncate fstat fcntl getrandom
                 pthread_create socket bind listen accept4 connect getsockopt sendmsg recvmsg stat syscall)
    target_link_options(test_faults PRIVATE LINKER:--wrap=${function})
endforeach()
add_test(NAME faults COMMAND test_faults)
