# Finds nvcc. The target `cuda_driver` gives whoever links it device/cuda/driver.h, and defines HAVE_CUDA as 1 or 0.
add_library(cuda_driver INTERFACE)
if(TUTTI_CUDA)
    find_program(TUTTI_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin PATHS /usr/local/cuda)
endif()
if(NOT TUTTI_CUDA OR NOT TUTTI_NVCC)
    message(STATUS "Building without CUDA: nvcc was not found, or TUTTI_CUDA is off")
    set(HAVE_CUDA OFF)
    target_compile_definitions(cuda_driver INTERFACE HAVE_CUDA=0)
    return()
endif()

set(HAVE_CUDA ON)
get_filename_component(cuda_root ${TUTTI_NVCC}/../.. ABSOLUTE)
find_path(TUTTI_CUDA_INCLUDE cudaTypedefs.h HINTS ${cuda_root}/include ${cuda_root}/targets/x86_64-linux/include REQUIRED)

add_library(cuda_loader STATIC src/device/cuda/driver.c)
target_include_directories(cuda_loader PUBLIC src)
target_include_directories(cuda_loader SYSTEM PUBLIC ${TUTTI_CUDA_INCLUDE})
target_link_libraries(cuda_loader PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(cuda_driver INTERFACE cuda_loader)
target_compile_definitions(cuda_driver INTERFACE HAVE_CUDA=1)

execute_process(COMMAND ${TUTTI_NVCC} --version OUTPUT_VARIABLE nvcc_says COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE ".*release ([0-9]+\\.[0-9]+).*" "\\1" nvcc_version "${nvcc_says}")
if(nvcc_version VERSION_LESS 11.8)
    message(FATAL_ERROR "${TUTTI_NVCC} is of CUDA ${nvcc_version}, which lacks 8-bit floats. Name one of CUDA 11.8 or later "
                        "in TUTTI_NVCC, or set TUTTI_CUDA=OFF")
endif()

set(TUTTI_CUDA_ARCHS "" CACHE STRING "NVIDIA GPUs to build for; by default, those of 80, 90, 100 and 120 that nvcc knows")
execute_process(COMMAND ${TUTTI_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[89][0-9]|1[0-9][0-9]" known "${known}")
set(CUDA_KNOWN_TARGETS ${known})
list(FILTER CUDA_KNOWN_TARGETS INCLUDE REGEX "^(80|90|100|120)$")
foreach(arch ${TUTTI_CUDA_ARCHS})
    if(NOT arch IN_LIST known)
        message(FATAL_ERROR "TUTTI_CUDA_ARCHS has ${arch}, but CUDA ${nvcc_version} builds the kernels only for ${known}")
    endif()
endforeach()
set(CUDA_TARGETS ${CUDA_KNOWN_TARGETS})
if(TUTTI_CUDA_ARCHS)
    set(CUDA_TARGETS ${TUTTI_CUDA_ARCHS})
endif()
list(REMOVE_DUPLICATES CUDA_TARGETS)
list(SORT CUDA_TARGETS COMPARE NATURAL)
message(STATUS "Building for NVIDIA's ${CUDA_TARGETS} with CUDA ${nvcc_version}")

# Two thirds of the time go into making PTX, and the kernels' is the same from Hopper on. So those GPUs share one, which
# later GPUs compile for themselves. Further arguments, in rising order, replace CUDA_TARGETS.
function(add_cuda_fatbin fatbin source)
    if(ARGN)
        set(CUDA_TARGETS ${ARGN})
    endif()
    set(ptx 0)
    foreach(arch ${CUDA_TARGETS})
        if(ptx LESS 90)
            set(ptx ${arch})
        endif()
        list(APPEND targets -gencode=arch=compute_${ptx},code=sm_${arch})
    endforeach()
    list(APPEND targets -gencode=arch=compute_${ptx},code=compute_${ptx})
    # One for each target, even on fewer cores, or the last PTX is begun late and holds up the build alone.
    list(LENGTH CUDA_TARGETS threads)
    add_custom_command(
        OUTPUT ${fatbin} DEPENDS ${source} DEPFILE ${fatbin}.d COMMAND_EXPAND_LISTS VERBATIM
        COMMAND ${TUTTI_NVCC} -fatbin -O3 -std=c++17 --threads ${threads} ${targets} -Xfatbin=-compress-all
                -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include -MD -MF ${fatbin}.d
                $<$<BOOL:${TUTTI_FEW_KERNELS}>:-DTUTTI_FEW_KERNELS>
                $<$<BOOL:${TUTTI_TEST_HOOKS}>:-DTUTTI_TEST_HOOKS> $<$<BOOL:${TUTTI_WERROR}>:-Werror=all-warnings>
                -o ${fatbin} ${source})
endfunction()
