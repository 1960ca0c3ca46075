/* What the files of the stand-in for libcuda.so.1 share. */
#ifndef TUTTI_TESTS_STANDIN_CUDA_FRONT_H
#define TUTTI_TESTS_STANDIN_CUDA_FRONT_H

#include <cuda.h>
#include <cudaTypedefs.h>

#include "device/cuda/newer.h"
#include "standin/standin.h"

#define STREAM(stream) ((struct standin_stream *)(stream))

struct entry {
    const char *name;
    int version;
    void *function;
};

/* The function must have the prototype that CUDA's headers give it for that version. */
#define ENTRY(name, version) {"cu" #name, version, _Generic(&name, PFN_cu##name##_v##version: name)}

extern const struct entry memory_entries[], multicast_entries[], stream_entries[];

/* Whether STANDIN_MULTICAST names that fault, and GPU 1 is current. */
bool multicast_strikes(const char *fault);

static inline CUresult check(CUdevice device)
{
    return device >= 0 && device < standin.count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

#endif
