# The kernels' code for each device. Paths are relative to src/.
set(folds kernels/prims/cpu/fold_portable.c kernels/prims/cpu/fold_avx2.c kernels/prims/cpu/fold_avx512.c)
set_property(SOURCE kernels/prims/cpu/fold_avx2.c PROPERTY COMPILE_OPTIONS -mavx2 -mf16c)
set_property(SOURCE kernels/prims/cpu/fold_avx512.c PROPERTY COMPILE_OPTIONS -mavx512f -mavx512bw -mavx512vl -mavx512dq)
# Each file inlines 72 kernels. Tracking their variables, or optimising sanitizers' checks, doubles the time to compile.
set_property(SOURCE ${folds} APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:RelWithDebInfo>:-g1> $<${SANITIZED}:-O1>)

# A unit for each row of the table of kernels.
set(folder ${CMAKE_CURRENT_BINARY_DIR}/kernels)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS abi/kernels.h)
file(READ abi/kernels.h table)
string(REGEX MATCHALL "\n +X\\([^)]*\\)" rows "${table}")
set(embedded "")
foreach(row ${rows})
    string(REGEX MATCH "X(\\([A-Z0-9_]+, ([a-z0-9_]+), \"([^\"]+)\".*)" _ "${row}")
    set(stem ${folder}/${CMAKE_MATCH_2})
    file(CONFIGURE OUTPUT ${stem}.cu CONTENT
         "#include \"kernels/entry.cuh\"\n#include \"kernels/${CMAKE_MATCH_3}\"\nGPU_FAMILY${CMAKE_MATCH_1}\n")
    if(HAVE_CUDA)
        add_cuda_fatbin(${stem}.fatbin ${stem}.cu)
        list(APPEND embedded ${stem}.fatbin)
    endif()
    foreach(target ${HIP_TARGETS})
        add_hip_code(${stem}.${target} ${stem}.cu ${target})
        list(APPEND embedded ${stem}.${target}.co)
        set_property(GLOBAL APPEND PROPERTY assembly_${target} ${stem}.${target}.s)
    endforeach()
endforeach()

list(TRANSFORM HIP_TARGETS REPLACE ".+" " X(\\0, name)" OUTPUT_VARIABLE each_target)
string(JOIN "" each_target ${each_target})
file(CONFIGURE OUTPUT ${folder}/hip_targets.h CONTENT "#define HIP_TARGETS(X, name)${each_target}\n")
set(definitions "CODE_FOLDER=\"${folder}/\"")
if(HAVE_CUDA)
    list(JOIN CUDA_TARGETS " " names)
    list(APPEND definitions "CUDA_TARGETS=\"${names}\"")
endif()
set_source_files_properties(kernels/image.c PROPERTIES OBJECT_DEPENDS "${embedded}" INCLUDE_DIRECTORIES ${folder}
                            COMPILE_DEFINITIONS "${definitions}" COMPILE_OPTIONS -fno-math-errno)
