#include "machine.h"

#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli.h"
#include "shim.h"
#include "text.h"
static struct gpus find_gpus(void)
{
    struct gpus gpus = {0};
    tutti_backend backend;
    cli_require(tutti_default_backend(&backend));
    if (backend == TUTTI_BACKEND_CPU)
        return gpus;
    cli_require(tutti_device_count(backend, &gpus.count));
    gpus.amd = backend == TUTTI_BACKEND_HIP;
    if (!gpus.amd && !shim_load(backend, &(int){0}))
        memcpy(gpus.first, shim_identify(backend, 0).uuid, sizeof gpus.first);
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
    const struct string siblings =
        file_text(sprint("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu).text);
    return !*siblings.text || strtol(siblings.text, NULL, 10) == cpu;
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
