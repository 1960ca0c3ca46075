# Every source of every layer; scripts/check-layers keeps them apart. The drop-ins are libraries of their own.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
list(FILTER sources EXCLUDE REGEX "^nccl/|^device/(cuda/driver|hip/runtime)\\.c$")
if(NOT HAVE_CUDA)
    list(FILTER sources EXCLUDE REGEX "^device/cuda/")
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    list(FILTER sources EXCLUDE REGEX "_avx")
endif()

# The parsers are static, so that the library and the command run on machines without them.
add_library(tutti_needs INTERFACE)
target_include_directories(tutti_needs INTERFACE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tutti_needs INTERFACE cuda_driver hip_runtime ${TUTTI_ARCHIVE_libexpat1-dev}
                                            ${TUTTI_ARCHIVE_libjson-c-dev} Threads::Threads ${CMAKE_DL_LIBS})

add_library(tutti_objects OBJECT ${sources})
target_link_libraries(tutti_objects PRIVATE tutti_needs)

# For tests that look inside.
add_library(tutti_internal STATIC EXCLUDE_FROM_ALL $<TARGET_OBJECTS:tutti_objects>)
target_link_libraries(tutti_internal PUBLIC tutti_needs)

function(add_libtutti target)
    add_library(${target} SHARED ${ARGN})
    set_target_properties(${target} PROPERTIES OUTPUT_NAME tutti VERSION ${PROJECT_VERSION} SOVERSION 1)
    target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/include)
    target_link_libraries(${target} PRIVATE tutti_needs)
    # Its threads may outlive a dlclose().
    target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions
                                          LINKER:--exclude-libs,libexpat.a:libjson-c.a)
endfunction()
add_libtutti(tutti $<TARGET_OBJECTS:tutti_objects>)

# The tests of NVLS run on any device, with loops for the switch. They load this copy, which is never installed and
# differs in the one object that reads TUTTI_TEST_NVLS.
if(TUTTI_TESTS)
    add_libtutti(tutti_testing select/policy.c "$<FILTER:$<TARGET_OBJECTS:tutti_objects>,EXCLUDE,/select/policy\\.c>")
    target_compile_definitions(tutti_testing PRIVATE TUTTI_NVLS_EMULATION)
    set_target_properties(tutti_testing PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/testing)
endif()

# NVTX is only headers. They come with the CUDA toolkit, and serve a build for the CPU too.
find_path(TUTTI_NVTX_INCLUDE nvtx3/nvToolsExt.h HINTS ${TUTTI_CUDA_INCLUDE} PATHS /usr/local/cuda/include)
if(TUTTI_NVTX_INCLUDE)
    set_source_files_properties(health/tracing.c PROPERTIES COMPILE_DEFINITIONS HAVE_NVTX
                                COMPILE_OPTIONS -idirafter${TUTTI_NVTX_INCLUDE})
else()
    message(STATUS "Calls will not show as NVTX ranges: nvtx3/nvToolsExt.h was not found")
endif()

include(kernels/Kernels.cmake)
add_subdirectory(nccl)
