add_layer(comm SOURCES algorithms.c calls.c choice.c chooser.c comm.c connect.c create.c fault.c flows.c group.c job.c model.c ops.c options.c quick.c
                       heaps.c paths.c paths_sharing.c paths_survey.c programs.c regions.c trial.c tuner.c work.c
          USES base control device kernels plan topo ${CMAKE_DL_LIBS})
