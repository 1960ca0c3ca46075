/* Stands in for libamdhip64.so, over the core of standin/standin.h, whose settings it has too. Where AMD's runtime
 * differs from CUDA's driver, it does as AMD's source does.
 *   STANDIN_GFX   the GPUs' target; gfx942
 *   STANDIN_ROCM  the runtime's version; 70000000
 *   STANDIN_NO_IPC  if set, memory has no handles */
#ifndef TUTTI_TESTS_AMD_STANDIN_HIP_H
#define TUTTI_TESTS_AMD_STANDIN_HIP_H

#include "device/hip/runtime.h"
#include "standin/standin.h"

#define HIP_EXPORT(name, parameters) __attribute__((visibility("default"))) int hip##name parameters;
HIP_FUNCTIONS(HIP_EXPORT)

/* Gives a thread that has chosen no device the first. */
void arrive(void);

/* Keeps an error for hipGetLastError(). */
int noted(int result);

/* The body of a function: `result` is worked out after arrive(). */
#define HIP_RETURN(result) return arrive(), noted(result)

int rocm_version(void);
int check_device(int device);

/* Whether it lies in this process's device memory of the ordinary kind. */
bool is_cached(const void *address);

struct function {
    const struct standin_kernel *kernel;
    const struct standin_context *context;
    bool has_context; /* its arguments begin with one */
};

#endif
