#include "device/hip/runtime.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

struct hip_runtime hip;

static char problem[256];

/* Streams and memory belong to one copy of the runtime, so a copy that the program has loaded comes first. */
static void *find_library(void)
{
    static const char *const names[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"};
    const size_t count = sizeof names / sizeof *names;
    void *library = NULL;
    for (size_t i = 0; !library && i < 2 * count; i++)
        library = dlopen(names[i % count], RTLD_NOW | RTLD_LOCAL | (i < count ? RTLD_NOLOAD : 0));
    const char *root = secure_getenv("ROCM_PATH");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/lib/libamdhip64.so", root ? root : "/opt/rocm");
    return library ? library : dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

static void load(void)
{
    void *library = find_library();
    if (!library) {
        snprintf(problem, sizeof problem, "no HIP runtime: %s", dlerror());
        return;
    }

#define HIP_ROW(name, parameters) {"hip" #name, (void **)&hip.name},
    const struct {
        const char *name;
        void **field;
    } functions[] = {HIP_ROW(GetErrorName, ) HIP_FUNCTIONS(HIP_ROW)};

    *(void **)&hip.ExtModuleLaunchKernel = dlsym(library, HIP_MANGLED_LAUNCH);
    *(void **)&hip.export_dma_buf = dlsym(library, "hsa_amd_portable_export_dmabuf");
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        if (!*functions[i].field && !(*functions[i].field = dlsym(library, functions[i].name))) {
            snprintf(problem, sizeof problem, "the HIP runtime lacks %s: install ROCm 5.7 or later", functions[i].name);
            return;
        }
    }
    int error = hip.Init(0);
    if (error || (error = hip.RuntimeGetVersion(&hip.version)))
        snprintf(problem, sizeof problem, "the HIP runtime did not start: %s", hip.GetErrorName(error));
    else if (hip.version < HIP_OLDEST)
        snprintf(problem, sizeof problem, "the HIP runtime is of ROCm %d.%d: install 5.7 or later",
                 hip.version / HIP_MAJOR_UNIT, hip.version % HIP_MAJOR_UNIT / HIP_MINOR_UNIT);
}

const char *hip_runtime_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return problem[0] ? problem : NULL;
}
