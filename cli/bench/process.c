#include "bench/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "bench/watchdog.h"
#include "bench/worker.h"
#include "cli.h"
#include "launch.h"
#include "machine.h"
#include "mps.h"

struct setup setup;

static struct {
    struct harness harness;
    int group_count;
    char host[sizeof((struct location){0}).host];
    int local_index, local_count; /* among the processes of this host */
    bool gpu;
    bool pinned;
    int rank_count; /* in this process */
    struct rank *ranks;
} process;

/* What processes tell each other before CUDA starts. */
struct peer_info {
    char host[sizeof((struct location){0}).host];
    struct gpus gpus;
    char mps_folder[MPS_FOLDER_BYTES];
};

/* For a fault that every process finds: one reports it, and none leaves before it has. */
static _Noreturn void refuse(const char *message)
{
    if (process.harness.member == 0)
        cli_warn("%s", message);
    harness_barrier(&process.harness);
    _exit(EXIT_USAGE);
}

static void check_rank_count(int ranks)
{
    if (options.collective->traits & (FROM_ROOT | TO_ROOT) && options.root >= ranks)
        refuse(sprint("-r (--root) takes a rank from 0 to %d, or all, not '%d'", ranks - 1, options.root).text);
    if (options.collective->traits & HYPERCUBE && !powerof2(ranks))
        refuse(sprint("hypercube needs a rank count that is a power of two, not %d", ranks).text);
}

/*  Every process checks every group, so that all refuse together. */
static void form_groups(void)
{
    const int processes = process.harness.size;
    int fewest = processes;
    setup.group = split_group(&options.split, process.harness.member, processes);
    struct group *groups = harness_gather(&process.harness, &setup.group, sizeof setup.group);
    for (const struct group *group = groups; group < groups + processes; group++) {
        process.group_count += group->index == 0;
        fewest = MIN(fewest, group->size);
        check_rank_count(group->size * process.rank_count);
    }
    free(groups);
    if (process.group_count > 1 && cli_getenv("NCCL_COMM_ID"))
        refuse("the groups of NCCL_TESTS_SPLIT or its mask cannot all meet at NCCL_COMM_ID: unset that");
    setup.process_count = processes;
    setup.rank_count = setup.group.size * process.rank_count;
    setup.fewest_ranks = fewest * process.rank_count;
}

/* The first process of each host starts the daemon, which stops when that process has ended. */
static void find_local_processes(struct gpus gpus)
{
    struct peer_info mine = {.gpus = gpus};
    memcpy(mine.host, process.host, sizeof mine.host);
    struct peer_info *all = harness_gather(&process.harness, &mine, sizeof mine);
    int leader = -1;
    bool same_gpus = true;
    for (int i = 0; i < process.harness.size; i++) {
        if (strcmp(all[i].host, mine.host) != 0)
            continue;
        leader = leader < 0 ? i : leader;
        process.local_index += i < process.harness.member;
        process.local_count++;
        same_gpus &= memcmp(&all[i].gpus, &gpus, sizeof gpus) == 0;
    }
    free(all);

    if (leader == process.harness.member && same_gpus && !gpus.amd && gpus.count > 0 && process.local_count > 1 &&
        options_share_gpus(process.local_count, gpus.count))
        mps_start(mine.mps_folder);
    all = harness_gather(&process.harness, &mine, sizeof mine);
    mps_join(all[leader].mps_folder, gpus.count);
    free(all);
}

static void check_host_memory(void)
{
    double sets = options.peer_path && options.registration ? 2 : 1;
    double needed = sets * BUFFERS * (double)options.max_bytes * process.local_count * process.rank_count;
    double present = (double)sysconf(_SC_PHYS_PAGES) * getpagesize();
    if (needed > present)
        cli_die(EXIT_USAGE, "the buffers for -e (--maxbytes) %zu take %.1f GiB, and this host has %.1f GiB",
                options.max_bytes, needed / 0x1p30, present / 0x1p30);
}

static void check_gpus(int gpus)
{
    if (options.first_gpu >= gpus)
        cli_die(EXIT_USAGE, "NCCL_TESTS_DEVICE takes the number of a GPU, from 0 to %d, not '%d'", gpus - 1,
                options.first_gpu);
    if (options.null_stream && process.rank_count > gpus)
        cli_die(EXIT_USAGE,
                "-y (--stream_null) would put ranks on one stream, where they wait for each other for ever: "
                "lower -t and -g, or use --ranks");
}

static void open_devices(void)
{
    /* Streams that share a hardware queue run in turn, so ranks on them would wait for each other for ever. */
    if (process.rank_count > 1 && !getenv("CUDA_DEVICE_MAX_CONNECTIONS"))
        cli_setenv("CUDA_DEVICE_MAX_CONNECTIONS", "%d", MIN(32, MAX(8, 4 * process.rank_count)));
    tutti_backend backend;
    int devices;
    cli_require(tutti_default_backend(&backend));
    cli_require(tutti_device_count(backend, &devices));
    if (devices == 0)
        cli_die(EXIT_FAILURE, "there is no GPU that this build can use; TUTTI_DEVICE=cpu runs without one");
    process.gpu = backend != TUTTI_BACKEND_CPU;
    process.pinned = !process.gpu && machine_cores() >= process.local_count * process.rank_count;
    if (process.gpu)
        check_gpus(devices);

    const int first = options.first_gpu >= 0 ? options.first_gpu : process.local_index * process.rank_count;
    process.ranks = cli_alloc((size_t)process.rank_count, sizeof *process.ranks);
    for (int i = 0; i < process.rank_count; i++) {
        struct rank *rank = &process.ranks[i];
        rank->number = setup.group.index * process.rank_count + i;
        rank->job_number = process.harness.member * process.rank_count + i;
        rank->device = shim_open(backend, (first + i) % devices);
        if (options.null_stream)
            rank->device.stream = NULL;
    }
}

static struct location *find_all_ranks(void)
{
    struct location *mine = cli_alloc((size_t)process.rank_count, sizeof *mine);
    for (int i = 0; i < process.rank_count; i++) {
        mine[i].pid = getpid();
        mine[i].group = setup.group.color;
        mine[i].device = process.ranks[i].device.identity;
        memcpy(mine[i].host, process.host, sizeof mine[i].host);
    }
    struct location *all = harness_gather(&process.harness, mine, (size_t)process.rank_count * sizeof *mine);
    free(mine);
    return all;
}

static bool share_a_gpu(const struct location *ranks, int count)
{
    for (int i = 0; i < count; i++)
        for (int j = 0; j < i; j++)
            if (memcmp(ranks[i].device.uuid, ranks[j].device.uuid, sizeof ranks[i].device.uuid) == 0)
                return true;
    return false;
}

static void set_unless_set(const char *name, const char *value)
{
    if (getenv(name))
        return;
    cli_setenv(name, "%s", value);
    report_note("%s=%s is set for both libraries, because ranks share a GPU", name, value);
}

/* Settles the options that depend on the devices, and tells the reader. */
static void open_report(FILE *out)
{
    bool drop_graphs = options.graph_launches && !process.gpu;
    if (drop_graphs)
        options.graph_launches = 0;
    bool drop_blocking = options.graph_launches && options.blocking;
    if (drop_blocking)
        options.blocking = BLOCK_NEVER;

    int count = process.harness.size * process.rank_count;
    struct location *ranks = find_all_ranks();
    if (process.harness.member == 0)
        report_open(out, process.ranks[0].device.backend, ranks, count);
    bool shared = process.gpu && share_a_gpu(ranks, count);
    free(ranks);

    if (drop_graphs)
        report_note("-G has nothing to capture on the CPU: the calls run eagerly");
    if (options.null_stream && !process.gpu)
        report_note("-y has no effect on the CPU, which has no streams");
    if (options.first_gpu >= 0 && !process.gpu)
        report_note("NCCL_TESTS_DEVICE has no effect on the CPU");
    if (options.split.variable)
        report_note(sprint("%s makes %d group%s of processes; the rows are for the %d ranks of the first",
                           options.split.variable, process.group_count, process.group_count == 1 ? "" : "s",
                           setup.rank_count)
                        .text);
    if (drop_blocking)
        report_note("-z is ignored: the calls in a graph cannot be waited for");
    if (options.registration)
        report_note("The algorithm that is named is the choice for ordinary buffers; registered ones may skip staging");
    if (process.pinned)
        report_note("Each rank is pinned to a core of its own");
    if (options.hosts > 1)
        report_note("This machine plays %d hosts, which talk over its loopback", options.hosts);
    if (shared)
        report_note(NOTE_SHARED_GPU);
    if (shared && options.peer_path) {
        set_unless_set("NCCL_MULTI_RANK_GPU_ENABLE", "1");
        set_unless_set("NCCL_MAX_CTAS", "16");
    }
}

static void check_hosts(void)
{
    const int hosts = options.hosts;
    if (hosts > process.harness.size)
        refuse(sprint("--hosts is %d, but there are only %d processes", hosts, process.harness.size).text);
    if (hosts > 1 && process.local_count < process.harness.size)
        refuse("--hosts makes one machine play several, but the processes are on several already");
}

/* The harness's own communicators are made by now, so they stay off the network. Both libraries read these. */
static void play_host(void)
{
    const struct launch launch = {.processes = process.harness.size, .hosts = options.hosts};
    cli_setenv("NCCL_HOSTID", "host%d", launch_host_of(&launch, process.harness.member));
    cli_setenv("NCCL_SOCKET_IFNAME", "lo");
}

static void run_workers(void)
{
    int threads = options.threads;
    struct harness *harnesses = cli_alloc((size_t)threads, sizeof *harnesses);
    harnesses[0] = process.harness;
    if (threads > 1)
        harness_of_threads(&process.harness, threads, harnesses);
    struct worker *workers = cli_alloc((size_t)threads, sizeof *workers);
    for (int i = 0; i < threads; i++) {
        int first = i * options.ranks_per_thread;
        workers[i] = (struct worker){
            .harness = harnesses[i],
            .ranks = process.ranks + first,
            .first_core = process.pinned ? process.local_index * process.rank_count + first : -1,
            .reports = i == 0 && process.harness.member == 0,
        };
    }
    if (options.hosts > 1)
        play_host();
    if (!options.parallel_init)
        worker_connect(&workers[0], &process.harness, process.ranks, process.rank_count);

    for (int i = 1; i < threads; i++) {
        int error = pthread_create(&workers[i].thread, NULL, worker_run, &workers[i]);
        if (error)
            cli_die(EXIT_FAILURE, "cannot start a thread: %s", strerror(error));
    }
    worker_run(&workers[0]);
    for (int i = 1; i < threads; i++)
        pthread_join(workers[i].thread, NULL);

    harness_barrier(&process.harness);
    for (int i = 0; threads > 1 && i < threads; i++)
        harness_leave(&harnesses[i]);
    free(workers);
    free(harnesses);
}

int process_run(bool arrange_mps)
{
    FILE *out = cli_claim_stdout(options.json);
    struct gpus gpus = arrange_mps ? machine_gpus() : (struct gpus){0};
    process.harness = harness_of_processes();
    process.rank_count = options.threads * options.ranks_per_thread;
    gethostname(process.host, sizeof process.host - 1);
    setup.library_count = options.peer_path ? MAX_LIBRARIES : 1;
    form_groups();
    find_local_processes(gpus);
    check_hosts();

    open_devices();
    watchdog_start(options.timeout, process.gpu);
    options_choose_sizes(process.gpu);
    if (!process.gpu)
        check_host_memory();
    open_report(out);
    if (options.peer_path)
        library_load();
    run_workers();

    for (int i = 0; i < process.rank_count; i++)
        shim_close(&process.ranks[i].device);
    free(process.ranks);
    /* No process may end before the report is out: a launcher stops the rest at the first failure. */
    bool passed = process.harness.member == 0 && report_close();
    harness_broadcast(&process.harness, &passed, sizeof passed);
    harness_barrier(&process.harness);
    harness_leave(&process.harness);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
