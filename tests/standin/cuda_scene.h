/* What the test programs on stand-in NVIDIA GPUs share. */
#ifndef TUTTI_TESTS_STANDIN_CUDA_SCENE_H
#define TUTTI_TESTS_STANDIN_CUDA_SCENE_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>
#undef fail /* the library has its own */

#include "standin/scene.h"
#include "support/backend.h"

#define DIRECT .path = PATH_DIRECT, .link = LINK_NVLINK
#define STAGED .path = PATH_HOST, .link = LINK_PINNED
#define ALONE .path = PATH_DIRECT, .link = LINK_SHARED_GPU
#define FUSED .path = PATH_FABRIC, .link = LINK_NVLINK

/* A program's argument is a pattern for its tests' names. */
static inline void cuda_scene_start(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    unsetenv("TUTTI_DATA"); /* the library would warn of it */
    setenv("TUTTI_DEVICE", "cuda", 1);
    backend_choose();
}

static inline void check_registration(tutti_comm *comm)
{
    void *memory;
    tutti_region *region;
    CHECK_OK(tutti_alloc(TUTTI_BACKEND_CUDA, comm->device->ordinal, MIB, &memory));
    CHECK_OK(tutti_register(comm, memory, MIB, &region));
    CHECK_EQUAL(region != NULL, comm->paths.placement.path == PATH_DIRECT);
    CHECK_OK(tutti_deregister(comm, region));
    CHECK_OK(tutti_free(memory));
}

#endif
