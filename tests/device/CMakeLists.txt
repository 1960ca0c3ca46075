# Compiles a C source as CUDA, and links it into the target with CUDA's runtime.
if(HAVE_CUDA)
    find_library(TUTTI_CUDART libcudart_static.a HINTS ${TUTTI_CUDA_INCLUDE}/../lib64 ${TUTTI_CUDA_INCLUDE}/../lib REQUIRED)
    list(GET CUDA_TARGETS 0 first_arch)
endif()
function(link_as_cuda target source)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${target}.cu.o)
    add_custom_command(
        OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d COMMAND_EXPAND_LISTS VERBATIM
        COMMAND ${TUTTI_NVCC} -x cu -c -O2 -arch=sm_${first_arch} -Xcompiler=-fPIC -I${PROJECT_SOURCE_DIR}/include
                -I${PROJECT_SOURCE_DIR}/tests $<$<BOOL:${TUTTI_WERROR}>:-Werror=all-warnings> -MD -MF ${object}.d
                -o ${object} ${source})
    target_sources(${target} PRIVATE ${object})
    target_link_libraries(${target} PRIVATE ${TUTTI_CUDART} stdc++ rt Threads::Threads ${CMAKE_DL_LIBS})
    set_target_properties(${target} PROPERTIES LINKER_LANGUAGE C)
endfunction()

# The runner is that of the collectives.
add_executable(test_device channels.c multicast.c nvls.c orders.c rig.c ../collectives/main.c ../collectives/team.c
                           ../collectives/call.c ../collectives/reference.c)
target_compile_definitions(test_device PRIVATE SANITIZED=${SANITIZED} DEVICE_SUITES)
target_link_libraries(test_device PRIVATE tutti_testing test_support m)
if(HAVE_CUDA)
    link_as_cuda(test_device ${CMAKE_CURRENT_SOURCE_DIR}/orders.c)
endif()
add_backend_test(device test_device)
# The kernel of the channels is only compiled for AMD, by test_sources.py.
set_property(TEST device.hip APPEND PROPERTY ENVIRONMENT TEST_FILTER=nvls)
if(HAVE_CUDA)
    set(stand_in LD_LIBRARY_PATH=$<TARGET_FILE_DIR:standin_cuda> TUTTI_DEVICE=cuda TEST_TIMEOUT=60 STANDIN_GPUS=3)
    add_test(NAME device.multicast COMMAND test_device multicast)
    add_test(NAME device.multicast_on_fabric COMMAND test_device it_is_bound*)
    set_property(TEST device.multicast PROPERTY ENVIRONMENT ${stand_in})
    set_property(TEST device.multicast_on_fabric PROPERTY ENVIRONMENT ${stand_in} STANDIN_FABRIC=0 NCCL_MNNVL_ENABLE=1)
endif()

foreach(name ping_pong all_reduce tiles bench)
    set(source ${PROJECT_SOURCE_DIR}/examples/kernels/${name}.c)
    add_executable(kernel_${name}_cpu ${source})
    target_link_libraries(kernel_${name}_cpu PRIVATE tutti)
    if(HAVE_CUDA)
        add_executable(kernel_${name}_cuda)
        target_link_libraries(kernel_${name}_cuda PRIVATE tutti)
        link_as_cuda(kernel_${name}_cuda ${source})
    endif()
endforeach()
add_backend_test(device.examples ${CMAKE_CURRENT_SOURCE_DIR}/examples.sh ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${SANITIZED})

find_package(Python3 3.8 REQUIRED COMPONENTS Interpreter)
foreach(name plans sources)
    if(NOT TUTTI_SANITIZE OR (name STREQUAL plans AND TUTTI_SANITIZE MATCHES address))
        add_test(NAME device.${name} COMMAND Python3::Interpreter -B -m unittest test_${name}
                 WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
        set_property(TEST device.${name} PROPERTY ENVIRONMENT TEST_BUILD=${PROJECT_BINARY_DIR}
                     PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/cli:${PROJECT_SOURCE_DIR}/tests/plan
                     CUDA_INCLUDE=${TUTTI_CUDA_INCLUDE})
    endif()
endforeach()
