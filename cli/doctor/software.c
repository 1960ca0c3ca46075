/* The driver, the libraries and the process's limits. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "cli.h"
#include "device/hip/runtime.h"
#include "doctor/doctor.h"
#if HAVE_CUDA
#include "device/cuda/driver.h"

static const char *driver_remedy(void)
{
    if (cu.started == CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)
        return "libcuda and the kernel module are of different releases: reboot after an upgrade, and keep any other "
               "libcuda off LD_LIBRARY_PATH.";
    if (cu.started == CUDA_ERROR_SYSTEM_NOT_READY)
        return "Start nvidia-fabricmanager, of the same release as the driver.";
    if (cu.started == CUDA_ERROR_NO_DEVICE)
        return "Check CUDA_VISIBLE_DEVICES, and the GPUs that the container or the scheduler gives this process.";
    return "Install NVIDIA's driver for CUDA 12.0 or later, and start a container with access to the GPUs.";
}

static void check_cuda(int on_bus)
{
    const char *problem = cuda_driver_open();
    int version = cu.version, count = 0;
    if (problem) {
        found(on_bus ? LEVEL_PROBLEM : LEVEL_OK, on_bus ? driver_remedy() : NULL, "%s: %s",
              on_bus ? "The NVIDIA GPUs cannot be used" : "There is no NVIDIA GPU, so Tutti runs on the CPU", problem);
        return;
    }
    cli_require(tutti_device_count(TUTTI_BACKEND_CUDA, &count));
    bool older = version < CUDA_VERSION;
    found(older ? LEVEL_WARNING : LEVEL_OK,
          older ? "An older driver may refuse the kernels: upgrade it, or build Tutti with a toolkit no newer." : NULL,
          "The driver is for CUDA %d.%d, and Tutti was built with %d.%d; GPUs visible: %d", version / 1000,
          version % 1000 / 10, CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10, count);
}
#else
static void check_cuda(int on_bus)
{
    if (on_bus)
        found(LEVEL_PROBLEM, "Install the CUDA toolkit, and build Tutti again.",
              "The NVIDIA GPUs cannot be used: Tutti was built without nvcc");
}
#endif

/* The GPU on the bus may only be a desktop's. */
static void check_hip(void)
{
    const char *problem = hip_runtime_open();
    int count = 0;
    if (problem) {
        found(LEVEL_WARNING, "Install ROCm 5.7 or later, and give this user or container /dev/kfd and /dev/dri.",
              "The AMD GPUs cannot be used: %s", problem);
        return;
    }
    cli_require(tutti_device_count(TUTTI_BACKEND_HIP, &count));
    found(count ? LEVEL_OK : LEVEL_PROBLEM,
          count ? NULL : "Check HIP_VISIBLE_DEVICES, and that Tutti was built where clang was found.",
          "The HIP runtime is of ROCm %d.%d; GPUs that Tutti can use: %d", hip.version / HIP_MAJOR_UNIT,
          hip.version % HIP_MAJOR_UNIT / HIP_MINOR_UNIT, count);
}

void check_versions(void)
{
    Dl_info library = {.dli_fname = "?"};
    dladdr(dlsym(RTLD_DEFAULT, "tutti_version"), &library);
    bool same = tutti_version() == TUTTI_VERSION;
    found(same ? LEVEL_OK : LEVEL_WARNING,
          same ? NULL : "The command is of another release: take the other libtutti off LD_LIBRARY_PATH.",
          "Tutti %s, from %s", format_version(tutti_version()).text, library.dli_fname);

    struct string kernel = root_text("/proc/sys/kernel/osrelease"), module = root_text("/sys/module/nvidia/version");
    int nvidia = gpus_on_bus(NVIDIA), amd = gpus_on_bus(AMD);
    if (*kernel.text)
        found(LEVEL_OK, NULL, "Linux %s", kernel.text);
    if (*module.text)
        found(LEVEL_OK, NULL, "NVIDIA's kernel module is %s", module.text);
    else if (nvidia)
        found(LEVEL_WARNING, "Install the driver, or run `sudo modprobe nvidia`.",
              "There are NVIDIA GPUs on the bus, but /sys/module shows no driver for them");
    if (nvidia || !amd)
        check_cuda(nvidia);
    if (amd)
        check_hip();
}

/* ---- Which NCCL ---- */

#define SWITCH "Start the program with `tutti run`, or put the drop-in from Tutti's lib/tutti first in LD_PRELOAD."

/* Asks the loader itself, which knows of the preloads, the paths and its cache. */
void check_nccl(void)
{
    const char *preload = getenv("LD_PRELOAD");
    void *function = dlsym(RTLD_DEFAULT, "ncclGetVersion");
    bool preloaded = function;
    if (!preloaded && preload && (strstr(preload, "libnccl") || strstr(preload, "librccl"))) {
        found(LEVEL_PROBLEM, "Give the library's full path, without spaces or colons, or use `tutti run`.",
              "The loader ignores the NCCL in LD_PRELOAD=%s", preload);
        return;
    }
    const char *name = gpus_on_bus(AMD) && !gpus_on_bus(NVIDIA) ? "librccl.so.1" : "libnccl.so.2";
    void *library = preloaded ? NULL : dlopen(name, RTLD_LAZY);
    if (library)
        function = dlsym(library, "ncclGetVersion");
    Dl_info place;
    if (!function || !dladdr(function, &place)) {
        found(LEVEL_NOTE, SWITCH, "The loader finds no %s; a program that brings its own, as PyTorch does, loads that",
              name);
        return;
    }
    /* A handle's search covers what it depends on, and only the drop-in depends on libtutti. */
    library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    int version = 0;
    ((int (*)(int *))function)(&version);
    if (!library || !dlsym(library, "tutti_version"))
        found(preloaded ? LEVEL_WARNING : LEVEL_NOTE, SWITCH, "Programs load %s, version %d, which is not Tutti",
              place.dli_fname, version);
    else if (preloaded)
        found(LEVEL_OK, NULL, "Programs load Tutti's drop-in, %s", place.dli_fname);
    else
        found(LEVEL_NOTE, SWITCH,
              "The library path leads to Tutti's drop-in, %s, but a program that brings its own NCCL, as PyTorch does, "
              "loads that",
              place.dli_fname);
}

/* ---- Limits ---- */

void check_limits(void)
{
    /* Linux's default, which has room for 72 ranks and for the program's own files. Init raises the soft limit
     * to the hard one. */
    enum { USUAL_DESCRIPTORS = 1024 };
    struct rlimit files, locked;
    getrlimit(RLIMIT_NOFILE, &files);
    getrlimit(RLIMIT_MEMLOCK, &locked);
    bool few = files.rlim_max < USUAL_DESCRIPTORS;
    found(few ? LEVEL_WARNING : LEVEL_OK, few ? "Raise the hard limit, `ulimit -Hn`, to 1024 or more." : NULL,
          "A process may open %llu files", (unsigned long long)files.rlim_max);
    if (locked.rlim_cur == RLIM_INFINITY)
        found(LEVEL_OK, NULL, "Locked memory has no limit");
    else
        found(has_adapters() ? LEVEL_WARNING : LEVEL_NOTE,
              "RDMA needs `ulimit -l unlimited`, or `--ulimit memlock=-1` for a container.",
              "A process may lock only %llu KiB of memory", (unsigned long long)locked.rlim_cur >> 10);
}
