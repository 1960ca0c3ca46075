if(HAVE_CUDA)
    set(cuda_sources cuda_device.c cuda_engine.c cuda_memory.c cuda_multicast.c cuda_queue.c)
endif()
add_layer(device SOURCES cpu.c crew.c device.c pinned.c sweeper.c ${cuda_sources} hip_device.c hip_memory.c hip_queue.c
          USES base cuda_driver hip_runtime)
