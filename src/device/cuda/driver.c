#include "device/cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

struct cuda_driver cu;

static char problem[256];
static bool too_old;

/* Returns the first that is needed and missing, or NULL. */
static const char *find_functions(void *library)
{
    PFN_cuGetProcAddress_v12000 find = (PFN_cuGetProcAddress_v12000)dlsym(library, "cuGetProcAddress_v2");

#define CUDA_DRIVER_ROW(name, version) {"cu" #name, version, (void **)&cu.name},
    const struct {
        const char *name;
        int version;
        void **field;
    } functions[] = {{"cuStreamGetCaptureInfo", 12030, (void **)&cu.StreamGetCaptureInfoWithEdges},
                     CUDA_DRIVER_FUNCTIONS(CUDA_DRIVER_ROW)};

    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        if (find && functions[i].version <= cu.version)
            find(functions[i].name, functions[i].field, functions[i].version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL);
        if (!*functions[i].field && functions[i].version <= CUDA_OLDEST_DRIVER)
            return functions[i].name;
    }
    return NULL;
}

/* A driver of any age has the first three functions, which tell whether it has a GPU at all. */
static void load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library || !(*(void **)&cu.Init = dlsym(library, "cuInit")) ||
        !(*(void **)&cu.DriverGetVersion = dlsym(library, "cuDriverGetVersion")) ||
        !(*(void **)&cu.GetErrorName = dlsym(library, "cuGetErrorName"))) {
        snprintf(problem, sizeof problem, "no CUDA driver: %s", dlerror());
        return;
    }
    cu.started = cu.Init(0);
    if (cu.started != CUDA_SUCCESS) {
        snprintf(problem, sizeof problem, "the CUDA driver did not start: %s", cuda_driver_error(cu.started));
        return;
    }
    cu.DriverGetVersion(&cu.version);
    const char *missing = find_functions(library);
    too_old = missing;
    if (missing)
        snprintf(
            problem, sizeof problem,
            "the CUDA driver lacks %s: it is for CUDA %d.%d; install one for 12.0 or later, or set TUTTI_DEVICE=cpu",
            missing, cu.version / 1000, cu.version % 1000 / 10);
}

bool cuda_driver_is_too_old(void)
{
    return cuda_driver_open() && too_old;
}

const char *cuda_driver_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return problem[0] ? problem : NULL;
}

const char *cuda_driver_error(CUresult result)
{
    const char *name = NULL;
    cu.GetErrorName(result, &name);
    return name ? name : "an unknown CUDA error";
}
