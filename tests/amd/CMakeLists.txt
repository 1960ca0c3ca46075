# A program finds it through LD_LIBRARY_PATH=<build>/lib/standin_hip.
set(standin_folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/standin_hip)
add_library(standin_hip SHARED standin_hip.c standin_hip_memory.c standin_hip_streams.c)
target_include_directories(standin_hip PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(standin_hip PRIVATE standin_core)
set_target_properties(standin_hip PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7 LIBRARY_OUTPUT_DIRECTORY ${standin_folder})

# It looks inside communicators, so it links the library's own objects.
add_executable(test_hip test_hip.c ../standin/scene.c)
target_link_libraries(test_hip PRIVATE tutti_internal test_support)

# The stand-in loads the real code objects, so it plays only GPUs that the library has code for.
function(add_standin_test name target)
    add_test(NAME amd.${name} COMMAND ${ARGN})
    set_property(TEST amd.${name} PROPERTY ENVIRONMENT LD_LIBRARY_PATH=${standin_folder} TUTTI_DEVICE=hip
                 STANDIN_GFX=${target} STANDIN_PROCESSORS=3 TEST_TIMEOUT=60)
endfunction()

foreach(target ${HIP_TARGETS})
    add_standin_test(rccl.${target} ${target} test_rccl)
endforeach()
if(HIP_TARGETS)
    list(GET HIP_TARGETS 0 first)
    add_standin_test(hip ${first} test_hip)
    add_standin_test(nccl ${first} test_nccl)
    add_standin_test(streams ${first} test_collectives streams)
    add_standin_test(bench ${first} tutti_cli bench --ranks 3 -b 8 -e 1M -f 64 -n 1 -w 0 -G 1)
endif()

set(here ${CMAKE_CURRENT_SOURCE_DIR})
add_test(NAME amd.abi COMMAND ${here}/abi.sh)
set_tests_properties(amd.abi PROPERTIES SKIP_RETURN_CODE 77)

# ---- Machine code. A target that the library leaves out is compiled for one arithmetic. ----

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
set(samples "")
foreach(target ${HIP_KNOWN_TARGETS})
    get_property(assembly GLOBAL PROPERTY assembly_${target})
    if(NOT assembly)
        add_hip_code(${CMAKE_CURRENT_BINARY_DIR}/${target} ${here}/sample_kernels.cu ${target})
        list(APPEND samples ${CMAKE_CURRENT_BINARY_DIR}/${target}.co)
        set(assembly ${CMAKE_CURRENT_BINARY_DIR}/${target}.s)
    endif()
    add_test(NAME amd.assembly.${target} COMMAND Python3::Interpreter -B ${here}/check_assembly.py ${assembly})
endforeach()
if(HAVE_CUDA)
    set(others ${CUDA_KNOWN_TARGETS})
    list(REMOVE_ITEM others ${CUDA_TARGETS})
    if(others)
        add_cuda_fatbin(${CMAKE_CURRENT_BINARY_DIR}/sample.fatbin ${here}/sample_kernels.cu ${others})
        list(APPEND samples ${CMAKE_CURRENT_BINARY_DIR}/sample.fatbin)
    endif()
endif()
add_custom_target(kernel_samples ALL DEPENDS ${samples})
