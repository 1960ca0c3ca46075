#include "bench/worker.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/measure.h"
#include "cli.h"
#include "machine.h"

static double memory_of(const struct rank *ranks, int count)
{
    double most = 0;
    for (int i = 0; i < count; i++) {
        tutti_comm_info info = TUTTI_COMM_INFO_INIT;
        cli_require(tutti_comm_query(ranks[i].in[OURS].comm, &info));
        most = fmax(most, (double)info.memory);
    }
    return most;
}

static void force_algorithm(struct rank *ranks, int count)
{
    tutti_plan *plan = NULL;
    tutti_plan_info info = TUTTI_PLAN_INFO_INIT;
    if (options_names_file(options.algorithm)) {
        cli_require(tutti_plan_load(options.algorithm, &plan));
        cli_require(tutti_plan_query(plan, &info));
    }
    for (int i = 0; i < count; i++) {
        if (plan)
            cli_require(tutti_comm_add_plan(ranks[i].in[OURS].comm, plan));
        cli_require(tutti_comm_set_algorithm(ranks[i].in[OURS].comm, plan ? info.name : options.algorithm));
    }
    tutti_plan_destroy(plan);
}

/* The bytes that all processes have taken of a GPU, or the resident memory of this one. */
static size_t memory_used(const struct shim *device)
{
    size_t available = 0, total = 0;
    if (device->backend != TUTTI_BACKEND_CPU) {
        shim_memory_info(device, &available, &total);
        return total - available;
    }
    const struct string pages = file_text("/proc/self/statm");
    if (!*pages.text)
        cli_die(EXIT_FAILURE, "-M (--memory) cannot read /proc/self/statm: %m");
    return strtoul(pages.text + strcspn(pages.text, " "), NULL, 10) * (size_t)getpagesize();
}

/* Ranks may share a device, so none moves on until all have looked. */
static void sample_memory(const struct harness *harness, struct rank *ranks, int count, enum memory_stage next)
{
    if (!options.report_memory)
        return;
    harness_barrier(harness);
    for (int i = 0; i < count; i++)
        ranks[i].memory_before[next] = memory_used(&ranks[i].device);
    harness_barrier(harness);
}

static void sum_up_memory(const struct worker *worker)
{
    double most[MEMORY_STAGES] = {0};
    for (int stage = 0; stage < MEMORY_STAGES; stage++) {
        for (int r = 0; r < options.ranks_per_thread; r++) {
            const size_t *before = &worker->ranks[r].memory_before[stage];
            most[stage] = fmax(most[stage], (double)before[1] - (double)before[0]);
        }
        most[stage] = harness_spread(&worker->harness, most[stage]).greatest;
    }
    if (worker->reports)
        report_memory(most);
}

/* The first rank of each group makes one. Every process has equally many members in the harness. */
static tutti_id share_id(const struct harness *harness, int which)
{
    const int maker = setup.group.first * (harness->size / setup.process_count);
    tutti_id id = {0};
    if (harness->member == maker)
        library_create_id(which, &id);
    tutti_id *all = harness_gather(harness, &id, sizeof id);
    id = all[maker];
    free(all);
    return id;
}

void worker_connect(const struct worker *worker, const struct harness *harness, struct rank *ranks, int count)
{
    sample_memory(harness, ranks, count, MEMORY_OF_INIT);
    for (int which = 0; which < setup.library_count; which++) {
        shim_select(&ranks[0].device);
        const tutti_id id = share_id(harness, which);
        harness_synchronize(harness);

        double start = cli_now();
        library_group_start(which);
        for (int i = 0; i < count; i++)
            library_create(which, &id, ranks[i].number, setup.rank_count, &ranks[i].device, &ranks[i].in[which].comm);
        library_group_end(which);
        double seconds = harness_spread(harness, cli_now() - start).greatest;

        double memory = which == OURS ? harness_spread(harness, memory_of(ranks, count)).greatest : -1;
        if (worker->reports)
            report_library(which, seconds, memory);
    }
    if (options.algorithm)
        force_algorithm(ranks, count);
    sample_memory(harness, ranks, count, MEMORY_OF_BUFFERS);
}

/* In whole pages, as windows need. */
static size_t buffer_bytes(void)
{
    size_t bytes = options.max_bytes + (size_t)options.unalign * sizeof(double);
    return bytes == 0 ? 4096 : (bytes + 4095) / 4096 * 4096;
}

static void allocate_buffers(struct rank *rank)
{
    size_t bytes = buffer_bytes();
    bool registered = options.registration != REGISTER_NOTHING;
    for (int which = 0; which < setup.library_count; which++) {
        for (int i = 0; i < BUFFERS; i++) {
            char **buffer = &rank->in[which].buffers[i];
            if (which != OURS && !registered) {
                *buffer = rank->in[OURS].buffers[i];
                continue;
            }
            *buffer = registered ? library_alloc(which, &rank->device, bytes) : shim_alloc(&rank->device, bytes);
            if (!*buffer)
                cli_die(EXIT_FAILURE, "rank %d has no room for a buffer of %zu bytes: lower -e", rank->job_number,
                        bytes);
            /* So that no timing pays for page faults. */
            shim_fill(&rank->device, *buffer, PATTERN_POISON, bytes);
        }
    }
}

/* In a group, because making a window is collective. */
static void register_buffers(const struct worker *worker, int which)
{
    library_group_start(which);
    for (int r = 0; r < options.ranks_per_thread; r++) {
        struct in_library *own = &worker->ranks[r].in[which];
        shim_select(&worker->ranks[r].device);
        for (int i = 0; i < BUFFERS; i++)
            library_register(which, own->comm, own->buffers[i], buffer_bytes(), &own->registrations[i]);
    }
    library_group_end(which);
}

static void leave_library(const struct worker *worker, int which)
{
    for (int r = 0; options.registration && r < options.ranks_per_thread; r++) {
        struct in_library *own = &worker->ranks[r].in[which];
        shim_select(&worker->ranks[r].device);
        for (int i = 0; i < BUFFERS; i++)
            library_deregister(which, own->comm, own->registrations[i]);
    }
    harness_synchronize(&worker->harness);
    for (int r = 0; r < options.ranks_per_thread; r++)
        library_destroy(which, worker->ranks[r].in[which].comm);
    harness_synchronize(&worker->harness);
    for (int r = 0; r < options.ranks_per_thread; r++) {
        struct rank *rank = &worker->ranks[r];
        shim_select(&rank->device);
        for (int i = 0; i < BUFFERS; i++) {
            if (options.registration)
                library_free(which, rank->in[which].buffers[i]);
            else if (which == OURS)
                shim_free(&rank->device, rank->in[which].buffers[i]);
        }
    }
}

static void begin_series(struct rank *rank, const struct problem *problem)
{
    rank->pattern = pattern_create(problem, rank->number);
    uint64_t scale = pattern_scale(rank->pattern);
    for (int which = 0; which < setup.library_count; which++) {
        struct in_library *own = &rank->in[which];
        own->op = problem->op == OP_MULSUM ? library_create_scaled_sum(which, own->comm, &scale, problem->type)
                                           : library_op(problem->op);
    }
}

static void end_series(struct rank *rank, const struct problem *problem)
{
    for (int which = 0; problem->op == OP_MULSUM && which < setup.library_count; which++)
        library_destroy_op(which, rank->in[which].comm, rank->in[which].op);
    pattern_destroy(rank->pattern);
}

static void run_size(struct worker *worker, struct problem problem, size_t bytes)
{
    struct row row = {0};
    problem_set_size(&problem, bytes, options.odd);
    for (int place = 0; place < PLACES; place++) {
        problem.in_place = place == IN_PLACE;
        measure(worker, &problem, row.results[place]);
    }
    if (worker->reports) {
        tutti_choice choice = TUTTI_CHOICE_INIT;
        const bool by_tokens = problem_has(&problem, NORMALIZES);
        cli_require(tutti_explain(worker->ranks[0].in[OURS].comm, problem.collective->kind,
                                  problem.count / (by_tokens ? problem.row : 1), problem.type,
                                  worker->ranks[0].in[OURS].op, by_tokens ? (int)problem.row : problem.root, &choice));
        row.problem = &problem;
        row.algorithm = choice.algorithm;
        report_row(&row);
    }
}

/* All sizes of one type, operator and root. */
static void run_series(struct worker *worker, const struct problem *problem)
{
    for (int r = 0; r < options.ranks_per_thread; r++)
        begin_series(&worker->ranks[r], problem);
    for (long cycle = 0; options.cycles == 0 || cycle < options.cycles; cycle++)
        for (size_t bytes = options.min_bytes; bytes <= options.max_bytes; bytes = options_next_size(bytes))
            run_size(worker, *problem, bytes);
    for (int r = 0; r < options.ranks_per_thread; r++)
        end_series(&worker->ranks[r], problem);
}

struct range {
    int first, last;
};

static struct range range_of(int choice, int count)
{
    return choice == EVERY ? (struct range){0, count - 1} : (struct range){choice, choice};
}

static void run_all_series(struct worker *worker)
{
    struct problem problem = {.collective = options.collective,
                              .ranks = setup.rank_count,
                              .spread = options.spread,
                              .row = (size_t)options.hidden};
    struct range types = range_of(options.type, BENCH_TYPES);
    struct range ops = range_of(problem_has(&problem, REDUCES) ? options.op : OP_NONE, BENCH_OPS);
    struct range roots = {-1, -1};
    if (problem_has(&problem, FROM_ROOT | TO_ROOT))
        roots = range_of(options.root, setup.fewest_ranks);
    for (int type = types.first; type <= types.last; type++) {
        problem.type = (tutti_type)type;
        for (problem.op = ops.first; problem.op <= ops.last; problem.op++)
            for (problem.root = roots.first; problem.root <= roots.last; problem.root++)
                run_series(worker, &problem);
    }
}

void *worker_run(void *argument)
{
    struct worker *worker = argument;
    if (options.parallel_init)
        worker_connect(worker, &worker->harness, worker->ranks, options.ranks_per_thread);
    if (worker->first_core >= 0 && !machine_pin(worker->first_core, options.ranks_per_thread))
        cli_warn("cannot pin rank %d to a core: %m", worker->ranks[0].job_number);

    for (int r = 0; r < options.ranks_per_thread; r++)
        allocate_buffers(&worker->ranks[r]);
    measure_wait(worker, OURS);
    for (int which = 0; options.registration && which < setup.library_count; which++) {
        harness_synchronize(&worker->harness);
        register_buffers(worker, which);
    }

    sample_memory(&worker->harness, worker->ranks, options.ranks_per_thread, MEMORY_OF_CALLS);
    run_all_series(worker);
    sample_memory(&worker->harness, worker->ranks, options.ranks_per_thread, MEMORY_STAGES);
    if (options.report_memory)
        sum_up_memory(worker);

    for (int which = setup.library_count - 1; which >= 0; which--)
        leave_library(worker, which);
    return NULL;
}
