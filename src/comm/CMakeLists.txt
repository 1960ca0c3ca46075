add_layer(comm SOURCES algorithms.c calls.c choice.c chooser.c comm.c connect.c create.c fault.c lost.c flows.c group.c job.c model.c ops.c options.c quick.c
                       heaps.c paths.c paths_sharing.c paths_survey.c programs.c regions.c trial.c trial_kernels.c tuner.c work.c
                       courier.c docking.c group_order.c lateness.c log_lines.c roll.c inquiry.c record.c tracing.c
                       channels.c nvls.c nvls_setup.c symmetric.c
          USES base channel control device kernels plan topo ${CMAKE_DL_LIBS})

# NVTX is only headers. They come with the CUDA toolkit, and serve a build for the CPU too.
find_path(TUTTI_NVTX_INCLUDE nvtx3/nvToolsExt.h HINTS ${TUTTI_CUDA_INCLUDE} PATHS /usr/local/cuda/include)
if(TUTTI_NVTX_INCLUDE)
    set_source_files_properties(tracing.c PROPERTIES COMPILE_DEFINITIONS HAVE_NVTX
                                COMPILE_OPTIONS -idirafter${TUTTI_NVTX_INCLUDE})
else()
    message(STATUS "Calls will not show as NVTX ranges: nvtx3/nvToolsExt.h was not found")
endif()
