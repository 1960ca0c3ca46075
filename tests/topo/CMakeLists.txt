add_executable(test_topo_api test_api.c)
target_link_libraries(test_topo_api PRIVATE tutti cmocka)
add_test(NAME topo.api COMMAND test_topo_api)

add_executable(test_divide test_divide.c)
target_link_libraries(test_divide PRIVATE tutti_internal cmocka)
add_test(NAME topo.divide COMMAND test_divide)

add_executable(test_gpu_direct test_gpu_direct.c)
target_link_libraries(test_gpu_direct PRIVATE tutti_internal test_capture)
add_test(NAME topo.gpu_direct COMMAND test_gpu_direct)

add_executable(discover_at discover_at.c)
target_link_libraries(discover_at PRIVATE tutti_internal)

add_library(fake_nvml SHARED fake_nvml.c)
target_include_directories(fake_nvml PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1 C_VISIBILITY_PRESET default
                                           LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/nvml)

# Older headers lack the second version of the fabric struct.
find_path(TUTTI_NVML_INCLUDE nvml.h HINTS ${TUTTI_CUDA_INCLUDE})
if(TUTTI_NVML_INCLUDE)
    file(STRINGS ${TUTTI_NVML_INCLUDE}/nvml.h nvml_is_recent REGEX "nvmlGpuFabricInfo_v2_t")
endif()
if(nvml_is_recent)
    add_library(test_nvml_abi OBJECT test_nvml_abi.c)
    target_include_directories(test_nvml_abi PRIVATE ${PROJECT_SOURCE_DIR}/src)
    target_include_directories(test_nvml_abi SYSTEM PRIVATE ${TUTTI_NVML_INCLUDE})
    target_compile_options(test_nvml_abi PRIVATE -Wno-deprecated-declarations)
else()
    message(STATUS "Our view of NVML will not be checked: no recent nvml.h was found")
endif()

find_package(Python3 3.8 REQUIRED COMPONENTS Interpreter)
add_test(NAME topo.command COMMAND Python3::Interpreter -B -m unittest test_files test_discovery
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(topo.command PROPERTIES
                     ENVIRONMENT "TEST_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/cli")
