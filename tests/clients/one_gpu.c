/* Preloaded into nccl-tests, whose threads each want a GPU of their own: every ordinal becomes a context on GPU 0.
 * One context would not do. A thread synchronises its device between calls, and would wait for its sibling's kernel. */
#include <dlfcn.h>
#include <pthread.h>

#include "device/cuda/driver.h"

#define EXPORTED __attribute__((visibility("default")))
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

enum { DEVICES = 64 };

EXPORTED int cudaGetDeviceCount(int *count);
EXPORTED int cudaSetDevice(int device);
EXPORTED int cudaGetDeviceProperties(void *properties, int device);
EXPORTED int cudaDeviceGetAttribute(int *value, int attribute, int device);

int cudaGetDeviceCount(int *count)
{
    *count = DEVICES;
    return 0;
}

int cudaSetDevice(int device)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUcontext contexts[DEVICES];
    if (cuda_driver_open())
        return CUDA_ERROR_NO_DEVICE;
    pthread_mutex_lock(&lock);
    CUresult result = contexts[device] ? cu.CtxSetCurrent(contexts[device]) : cu.CtxCreate(&contexts[device], 0, 0);
    pthread_mutex_unlock(&lock);
    return result;
}

int cudaGetDeviceProperties(void *properties, int device)
{
    (void)device;
    return REAL(cudaGetDeviceProperties)(properties, 0);
}

int cudaDeviceGetAttribute(int *value, int attribute, int device)
{
    (void)device;
    return REAL(cudaDeviceGetAttribute)(value, attribute, 0);
}
