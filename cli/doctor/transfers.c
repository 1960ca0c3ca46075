/* Sends real data both ways between each pair of GPUs, by the calls that a job makes. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "doctor/doctor.h"
#include "shim.h"

enum { MOST_WORDS = SHIM_VIEW_BYTES / 2 / sizeof(uint32_t) };

struct end {
    struct shim device;
    uint32_t *send, *recv;
    tutti_comm *comm;
};

static uint32_t word_at(size_t at, uint32_t round)
{
    return (uint32_t)(at + 1) * 2654435761U + round * 40503U;
}

static tutti_status connect_ends(struct end *ends[2])
{
    tutti_id id;
    tutti_status status = tutti_id_create(&id);
    if (status != TUTTI_OK)
        return status;
    tutti_group_start();
    for (int rank = 0; rank < 2; rank++) {
        tutti_options options = TUTTI_OPTIONS_INIT;
        options.backend = ends[rank]->device.backend;
        options.device = ends[rank]->device.identity.ordinal;
        /* A kernel should give up by itself: killing one harms the other clients of an MPS daemon. */
        options.timeout = doctor.seconds / 6.0;
        tutti_comm_create(&id, rank, 2, &options, &ends[rank]->comm);
    }
    return tutti_group_end();
}

/* Each of these gives what went wrong, or "". */
static struct string gather(struct end *ends[2], size_t count)
{
    static uint32_t pattern[2 * MOST_WORDS], round;
    round++;
    for (size_t at = 0; at < 2 * count; at++)
        pattern[at] = word_at(at, round);
    for (int rank = 0; rank < 2; rank++)
        shim_copy(&ends[rank]->device, ends[rank]->send, pattern + rank * count, count * sizeof *pattern);
    tutti_group_start();
    for (int rank = 0; rank < 2; rank++)
        tutti_all_gather(ends[rank]->comm, ends[rank]->send, ends[rank]->recv, count, TUTTI_UINT32,
                         ends[rank]->device.stream);
    if (tutti_group_end() != TUTTI_OK || tutti_comm_synchronize(ends[0]->comm) != TUTTI_OK ||
        tutti_comm_synchronize(ends[1]->comm) != TUTTI_OK)
        return sprint("%s", tutti_last_error());
    for (int rank = 0; rank < 2; rank++) {
        const uint32_t *got = shim_view(&ends[rank]->device, ends[rank]->recv, 2 * count * sizeof *got);
        size_t wrong = 0;
        for (size_t at = 0; at < 2 * count; at++)
            wrong += got[at] != pattern[at];
        if (wrong)
            return sprint("%zu of %zu words arrived damaged at the %s", wrong, 2 * count, rank ? "second" : "first");
    }
    return (struct string){""};
}

/* Init gives up a path that fails its probe, and takes the next. Gives what it has said of that since the last call, or
 * "". */
static struct string find_fallback(void)
{
    static size_t seen;
    char *log = output_so_far(), *rest = log + seen;
    seen = strlen(log);
    struct string fallback = {""};
    for (char *line; !*fallback.text && (line = strsep(&rest, "\n"));) {
        const char *start = strstr(line, "NCCL WARN ") ? strstr(line, "NCCL WARN ") : strstr(line, "NCCL INFO ");
        if (start && strstr(start, "so data goes through"))
            fallback = sprint("%s", start + strlen("NCCL WARN "));
    }
    free(log);
    return fallback;
}

/* A small call goes in packets, and a large one is staged. */
static struct string try_pair(struct end *first, struct end *second)
{
    struct end *ends[2] = {first, second};
    struct string fault = connect_ends(ends) == TUTTI_OK ? gather(ends, 256) : sprint("%s", tutti_last_error());
    if (!*fault.text)
        fault = gather(ends, MOST_WORDS);
    for (int rank = 0; rank < 2; rank++) {
        tutti_comm_abort(ends[rank]->comm);
        ends[rank]->comm = NULL;
    }
    return fault;
}

static void try_all_pairs(struct end *ends, int count)
{
    int pairs = 0, intact = 0;
    for (int first = 0; first < count; first++) {
        for (int second = first + 1; second < count; second++, pairs++) {
            const struct string fault = try_pair(&ends[first], &ends[second]), fallback = find_fallback();
            intact += !*fault.text;
            if (*fault.text || *fallback.text)
                found(*fault.text ? LEVEL_PROBLEM : LEVEL_WARNING, "See the iommu, acs and bar checks.",
                      "GPU %d and GPU %d: %s", first, second, *fault.text ? fault.text : fallback.text);
        }
    }
    if (intact)
        found(LEVEL_OK, NULL, "Data arrived intact, both ways, between %d of %d pairs of GPUs", intact, pairs);
}

static void try_one_device(struct end ends[2], const char *place)
{
    const struct string fault = try_pair(&ends[0], &ends[1]);
    if (*fault.text)
        found(LEVEL_PROBLEM, "Look the message up in docs/troubleshooting.md.", "Two ranks on %s: %s", place,
              fault.text);
    else
        found(LEVEL_OK, NULL, "Data arrived intact, both ways, between two ranks on %s", place);
}

void check_transfers(void)
{
    cli_setenv("NCCL_COMM_BLOCKING", "1");
    /* The settings check reports these, and a forced choice would leave a protocol untried. */
    cli_setenv("NCCL_ALGO", "%s", "");
    cli_setenv("NCCL_PROTO", "%s", "");
    cli_setenv("CUDA_LAUNCH_BLOCKING", "0");
    cli_setenv("NCCL_DEBUG", "INFO");
    cli_setenv("NCCL_DEBUG_SUBSYS", "P2P");
    tutti_backend backend = TUTTI_BACKEND_DEFAULT;
    int count = 0;
    if (tutti_default_backend(&backend) != TUTTI_OK || tutti_device_count(backend, &count) != TUTTI_OK || !count) {
        found(LEVEL_PROBLEM, "See the versions and settings checks.", "TUTTI_DEVICE names no device that can be used");
        return;
    }
    struct end *ends = cli_alloc((size_t)count + 1, sizeof *ends);
    for (int i = 0; i < count || i < 2; i++) {
        ends[i].device = shim_open(backend, i % count);
        ends[i].send = shim_alloc(&ends[i].device, SHIM_VIEW_BYTES / 2);
        ends[i].recv = shim_alloc(&ends[i].device, SHIM_VIEW_BYTES);
        if (!ends[i].send || !ends[i].recv)
            cli_die(EXIT_FAILURE, "device %d has no room for two small buffers", i % count);
    }
    if (count > 1)
        try_all_pairs(ends, count);
    else
        try_one_device(ends, backend == TUTTI_BACKEND_CPU ? "the CPU" : "the only GPU");
    int unseen = gpus_on_bus(ANY_VENDOR) - (backend == TUTTI_BACKEND_CPU ? 0 : count);
    if (unseen > 0)
        found(LEVEL_UNCHECKED, "See the versions check, TUTTI_DEVICE and CUDA_VISIBLE_DEVICES.",
              "GPUs on the bus that this process does not use: %d", unseen);
    free(ends);
}
