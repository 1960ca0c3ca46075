# Finds a clang for AMD's GPUs, and sets HIP_TARGETS to those that it builds for. The host's side needs no ROCm and is
# always built: the target `hip_runtime` gives whoever links it device/hip/runtime.h.
add_library(hip_runtime STATIC src/device/hip/runtime.c)
target_include_directories(hip_runtime PUBLIC src)
target_link_libraries(hip_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

set(TUTTI_HIP_ARCHS "" CACHE STRING "AMD GPUs to build for; by default, those of gfx90a, gfx942 and gfx950 that clang knows")
set(HIP_TARGETS "")
if(NOT TUTTI_HIP)
    return()
endif()

# Version 5 of the code object loads from ROCm 5.7 on, and gpu/amd_dialect.cuh counts on its layout.
# Packing floats into vectors makes them spill. The warnings that are off are about ordinary C, which most of them are.
set(HIP_TO_ASSEMBLY -x hip -std=c++20 --cuda-device-only -nogpulib -nogpuinc -mcode-object-version=5 -O3
                    -ffp-contract=off -fno-slp-vectorize
                    -Wall -Wno-deprecated-anon-enum-enum-conversion -Wno-bitwise-instead-of-logical
                    -Wno-c++11-narrowing -Wno-unused-command-line-argument
                    -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include -S)
set(hip_to_object --target=amdgcn-amd-amdhsa -mcode-object-version=5)

# Asks for all that the build needs: the GPU, the newest builtin that the kernels use, and the linker.
function(clang_builds_for clang target result)
    set(probe ${PROJECT_BINARY_DIR}/CMakeFiles/hip_probe)
    file(WRITE ${probe}.hip "__attribute__((global)) void probe(float *x) { *x = __builtin_amdgcn_ballot_w64(*x); }\n")
    execute_process(COMMAND ${clang} ${HIP_TO_ASSEMBLY} --offload-arch=${target} -o - ${probe}.hip
                    COMMAND ${clang} ${hip_to_object} -mcpu=${target} -x assembler -o ${probe}.co -
                    RESULTS_VARIABLE failures ERROR_QUIET)
    string(COMPARE EQUAL "${failures}" "0;0" works)
    set(${result} ${works} PARENT_SCOPE)
endfunction()

if(NOT TUTTI_HIP_CLANG)
    foreach(name amdclang clang-22 clang-21 clang-20 clang-19 clang-18 clang-17 clang)
        find_program(candidate ${name} HINTS ENV ROCM_PATH PATH_SUFFIXES bin PATHS /opt/rocm)
        set(clang ${candidate})
        unset(candidate CACHE)
        clang_builds_for(${clang} gfx942 works)
        if(works)
            set(TUTTI_HIP_CLANG ${clang} CACHE FILEPATH "The clang that compiles for AMD's GPUs" FORCE)
            break()
        endif()
    endforeach()
endif()

set(HIP_KNOWN_TARGETS "")
foreach(target gfx90a gfx942 gfx950)
    clang_builds_for("${TUTTI_HIP_CLANG}" ${target} works)
    if(works)
        list(APPEND HIP_KNOWN_TARGETS ${target})
    endif()
endforeach()
foreach(target ${TUTTI_HIP_ARCHS})
    if(NOT target MATCHES "^gfx9(0a|42|50)$")
        message(FATAL_ERROR "TUTTI_HIP_ARCHS has ${target}, but the kernels are for gfx90a, gfx942 and gfx950")
    elseif(NOT target IN_LIST HIP_KNOWN_TARGETS)
        message(FATAL_ERROR "Found no clang that builds for ${target}: install ROCm's, or clang with lld (gfx950 needs "
                            "version 20), or name one in TUTTI_HIP_CLANG")
    endif()
endforeach()
foreach(target ${HIP_KNOWN_TARGETS})
    if(NOT TUTTI_HIP_ARCHS OR target IN_LIST TUTTI_HIP_ARCHS)
        list(APPEND HIP_TARGETS ${target})
    endif()
endforeach()
if(HIP_TARGETS)
    message(STATUS "Building for AMD's ${HIP_TARGETS} with ${TUTTI_HIP_CLANG}")
else()
    message(STATUS "Building no kernels for AMD's GPUs: neither ROCm's clang was found, nor clang 17 or later with lld")
endif()

# Makes STEM.co by way of STEM.s, which the tests read.
function(add_hip_code stem source target)
    add_custom_command(
        OUTPUT ${stem}.co ${stem}.s DEPENDS ${source} DEPFILE ${stem}.d COMMAND_EXPAND_LISTS VERBATIM
        COMMAND ${TUTTI_HIP_CLANG} ${HIP_TO_ASSEMBLY} --offload-arch=${target}
                "-Xclang;-dependency-file;-Xclang;${stem}.d;-Xclang;-MT;-Xclang;${stem}.co"
                $<$<BOOL:${TUTTI_FEW_KERNELS}>:-DTUTTI_FEW_KERNELS>
                $<$<BOOL:${TUTTI_TEST_HOOKS}>:-DTUTTI_TEST_HOOKS> $<$<BOOL:${TUTTI_WERROR}>:-Werror>
                -o ${stem}.s ${source}
        COMMAND ${TUTTI_HIP_CLANG} ${hip_to_object} -mcpu=${target} -o ${stem}.co ${stem}.s)
endfunction()
