#include "machine.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli.h"
#if HAVE_CUDA
#include "device/cuda/driver.h"
#endif

static struct gpus find_gpus(void)
{
    struct gpus gpus = {0};
    tutti_backend backend;
    cli_require(tutti_default_backend(&backend));
    if (backend == TUTTI_BACKEND_CPU)
        return gpus;
    cli_require(tutti_device_count(backend, &gpus.count));
    gpus.amd = backend == TUTTI_BACKEND_HIP;
#if HAVE_CUDA
    CUdevice device;
    CUuuid uuid;
    if (!gpus.amd && !cuda_driver_open() && cu.DeviceGet(&device, 0) == CUDA_SUCCESS &&
        cu.DeviceGetUuid(&uuid, device) == CUDA_SUCCESS)
        memcpy(gpus.first, uuid.bytes, sizeof gpus.first);
#endif
    return gpus;
}

struct gpus machine_gpus(void)
{
    int answer[2];
    pid_t child = pipe2(answer, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        cli_die(EXIT_FAILURE, "cannot start a process to count the GPUs: %m");
    struct gpus gpus;
    if (child == 0) {
        gpus = find_gpus();
        _exit(write(answer[1], &gpus, sizeof gpus) == sizeof gpus ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    close(answer[1]);
    if (read(answer[0], &gpus, sizeof gpus) != sizeof gpus)
        cli_die(EXIT_FAILURE, "cannot count the GPUs; TUTTI_DEVICE=cpu runs without them");
    close(answer[0]);
    waitpid(child, NULL, 0);
    return gpus;
}

int machine_cores(void)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

static bool is_first_of_its_core(int cpu)
{
    char path[96], siblings[32];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    FILE *file = fopen(path, "re");
    if (!file)
        return true;
    bool first = !fgets(siblings, sizeof siblings, file) || strtol(siblings, NULL, 10) == cpu;
    fclose(file);
    return first;
}

bool machine_pin(int first, int count)
{
    cpu_set_t allowed, mine;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return false;
    CPU_ZERO(&mine);
    int number = 0;
    for (int pass = 0; pass < 2; pass++)
        for (int cpu = 0; cpu < CPU_SETSIZE && number < first + count; cpu++)
            if (CPU_ISSET(cpu, &allowed) && is_first_of_its_core(cpu) == (pass == 0) && number++ >= first)
                CPU_SET(cpu, &mine);
    return sched_setaffinity(0, sizeof mine, &mine) == 0;
}
