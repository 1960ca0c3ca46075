add_subdirectory(cpu)
add_layer(kernels SOURCES image.c USES device fold)

set(source ${CMAKE_CURRENT_SOURCE_DIR}/gpu/kernels.cu)
set(embedded "")
set(definitions "CODE_FOLDER=\"${CMAKE_CURRENT_BINARY_DIR}/\"")
if(HAVE_CUDA)
    add_cuda_fatbin(${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin ${source})
    list(APPEND embedded ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
    list(JOIN CUDA_TARGETS " " names)
    list(APPEND definitions "CUDA_TARGETS=\"${names}\"")
endif()
set(rows "")
foreach(target ${HIP_TARGETS})
    add_hip_code(${CMAKE_CURRENT_BINARY_DIR}/${target} ${source} ${target})
    list(APPEND embedded ${CMAKE_CURRENT_BINARY_DIR}/${target}.co)
    string(APPEND rows "X(${target})")
endforeach()
set_source_files_properties(image.c PROPERTIES OBJECT_DEPENDS "${embedded}"
                            COMPILE_DEFINITIONS "${definitions};HIP_TARGETS=${rows}")

# These take the longest. With a target of their own they start at once, and not after the layers below.
add_custom_target(kernel_code DEPENDS ${embedded})
add_dependencies(kernels_objects kernel_code)
