#include "bench/worker.h"

#include <math.h>
#include <stdlib.h>

#include "bench/measure.h"
#include "cli.h"
#include "machine.h"

static double memory_of(const struct rank *ranks, int count)
{
    double most = 0;
    for (int i = 0; i < count; i++) {
        tutti_comm_info info = TUTTI_COMM_INFO_INIT;
        cli_require(tutti_comm_query(ranks[i].seats[OURS].comm, &info));
        most = fmax(most, (double)info.memory);
    }
    return most;
}

static void force_algorithm(const struct options *options, struct rank *ranks, int count)
{
    tutti_plan *plan = NULL;
    tutti_plan_info info = TUTTI_PLAN_INFO_INIT;
    if (options_names_file(options->algorithm)) {
        cli_require(tutti_plan_load(options->algorithm, &plan));
        cli_require(tutti_plan_query(plan, &info));
    }
    for (int i = 0; i < count; i++) {
        if (plan)
            cli_require(tutti_comm_add_plan(ranks[i].seats[OURS].comm, plan));
        cli_require(tutti_comm_set_algorithm(ranks[i].seats[OURS].comm, plan ? info.name : options->algorithm));
    }
    tutti_plan_destroy(plan);
}

/* Ranks may share a device, so none moves on until all have looked. */
static void sample_memory(const struct options *options, const struct team *team, struct rank *ranks, int count,
                          enum memory_stage next)
{
    if (!options->report_memory)
        return;
    team_barrier(team);
    for (int i = 0; i < count; i++)
        ranks[i].memory_before[next] = device_memory_used(&ranks[i].device);
    team_barrier(team);
}

static void sum_up_memory(const struct worker *worker)
{
    double most[MEMORY_STAGES] = {0};
    for (int stage = 0; stage < MEMORY_STAGES; stage++) {
        for (int r = 0; r < worker->setup->options->ranks_per_thread; r++) {
            const size_t *before = &worker->ranks[r].memory_before[stage];
            most[stage] = fmax(most[stage], (double)before[1] - (double)before[0]);
        }
        most[stage] = team_spread(&worker->team, most[stage]).greatest;
    }
    if (worker->report)
        report_memory(worker->report, most);
}

/* The first rank of each group makes one. Every process has equally many members in the team. */
static tutti_id share_id(const struct setup *setup, const struct team *team, const struct library *library)
{
    const int maker = setup->group.first * (team->size / setup->process_count);
    tutti_id id = {0};
    if (team->member == maker)
        library->create_id(&id);
    tutti_id *all = team_gather(team, &id, sizeof id);
    id = all[maker];
    free(all);
    return id;
}

void worker_connect(const struct worker *worker, const struct team *team, struct rank *ranks, int count)
{
    const struct setup *setup = worker->setup;
    const struct options *options = setup->options;
    sample_memory(options, team, ranks, count, MEMORY_OF_INIT);
    for (int which = 0; which < setup->library_count; which++) {
        const struct library *library = setup->libraries[which];
        device_select(&ranks[0].device);
        const tutti_id id = share_id(setup, team, library);
        team_line_up(team);

        double start = cli_now();
        library->group_start();
        for (int i = 0; i < count; i++)
            library->create(&id, ranks[i].number, setup->rank_count, &ranks[i].device, options->timeout,
                            &ranks[i].seats[which].comm);
        library->group_end();
        double seconds = team_spread(team, cli_now() - start).greatest;

        double memory = which == OURS ? team_spread(team, memory_of(ranks, count)).greatest : -1;
        if (worker->report)
            report_library(worker->report, library, which == OURS ? NULL : options->peer_path, seconds, memory);
    }
    if (options->algorithm)
        force_algorithm(options, ranks, count);
    sample_memory(options, team, ranks, count, MEMORY_OF_BUFFERS);
}

/* In whole pages, as windows need. */
static size_t buffer_bytes(const struct options *options)
{
    size_t bytes = options->max_bytes + (size_t)options->unalign * sizeof(double);
    return bytes == 0 ? 4096 : (bytes + 4095) / 4096 * 4096;
}

static void allocate_buffers(const struct worker *worker, struct rank *rank)
{
    const struct setup *setup = worker->setup;
    size_t bytes = buffer_bytes(setup->options);
    bool registered = setup->options->registration != REGISTER_NOTHING;
    for (int which = 0; which < setup->library_count; which++) {
        for (int i = 0; i < BUFFERS; i++) {
            char **buffer = &rank->seats[which].buffers[i];
            if (which != OURS && !registered) {
                *buffer = rank->seats[OURS].buffers[i];
                continue;
            }
            *buffer =
                registered ? setup->libraries[which]->alloc(&rank->device, bytes) : device_alloc(&rank->device, bytes);
            /* So that no timing pays for page faults. */
            device_set(&rank->device, *buffer, PATTERN_POISON, bytes);
        }
    }
}

/* In a group, because making a window is collective. */
static void register_buffers(const struct worker *worker, int which)
{
    const struct options *options = worker->setup->options;
    const struct library *library = worker->setup->libraries[which];
    library->group_start();
    for (int r = 0; r < options->ranks_per_thread; r++) {
        struct seat *seat = &worker->ranks[r].seats[which];
        device_select(&worker->ranks[r].device);
        for (int i = 0; i < BUFFERS; i++)
            library->enrol(seat->comm, options->registration, seat->buffers[i], buffer_bytes(options),
                           &seat->registrations[i]);
    }
    library->group_end();
}

static void leave_library(const struct worker *worker, int which)
{
    const struct options *options = worker->setup->options;
    const struct library *library = worker->setup->libraries[which];
    for (int r = 0; options->registration && r < options->ranks_per_thread; r++) {
        struct seat *seat = &worker->ranks[r].seats[which];
        device_select(&worker->ranks[r].device);
        for (int i = 0; i < BUFFERS; i++)
            library->withdraw(seat->comm, options->registration, seat->registrations[i]);
    }
    team_line_up(&worker->team);
    for (int r = 0; r < options->ranks_per_thread; r++)
        library->destroy(worker->ranks[r].seats[which].comm);
    team_line_up(&worker->team);
    for (int r = 0; r < options->ranks_per_thread; r++) {
        struct rank *rank = &worker->ranks[r];
        device_select(&rank->device);
        for (int i = 0; i < BUFFERS; i++) {
            if (options->registration)
                library->free(rank->seats[which].buffers[i]);
            else if (which == OURS)
                device_free(&rank->device, rank->seats[which].buffers[i]);
        }
    }
}

static void begin_series(const struct worker *worker, struct rank *rank, const struct problem *problem)
{
    rank->pattern = pattern_create(problem, rank->number);
    uint64_t scale = pattern_scale(rank->pattern);
    for (int which = 0; which < worker->setup->library_count; which++) {
        const struct library *library = worker->setup->libraries[which];
        struct seat *seat = &rank->seats[which];
        seat->op =
            problem->op == OP_MULSUM ? library->create_scaled_sum(seat->comm, &scale, problem->type) : problem->op;
    }
}

static void end_series(const struct worker *worker, struct rank *rank, const struct problem *problem)
{
    for (int which = 0; problem->op == OP_MULSUM && which < worker->setup->library_count; which++)
        worker->setup->libraries[which]->destroy_op(rank->seats[which].comm, rank->seats[which].op);
    pattern_destroy(rank->pattern);
}

static void run_size(struct worker *worker, struct problem problem, size_t bytes)
{
    struct row row = {0};
    problem_set_size(&problem, bytes, worker->setup->options->odd);
    for (int place = 0; place < PLACES; place++) {
        problem.in_place = place == IN_PLACE;
        measure(worker, &problem, row.results[place]);
    }
    if (worker->report) {
        tutti_choice choice = TUTTI_CHOICE_INIT;
        cli_require(tutti_explain(worker->ranks[0].seats[OURS].comm, problem.collective->kind, problem.count,
                                  problem.type, worker->ranks[0].seats[OURS].op, problem.root, &choice));
        row.problem = &problem;
        row.algorithm = choice.algorithm;
        report_row(worker->report, &row);
    }
}

/* All sizes of one type, operator and root. */
static void run_series(struct worker *worker, const struct problem *problem)
{
    const struct options *options = worker->setup->options;
    for (int r = 0; r < options->ranks_per_thread; r++)
        begin_series(worker, &worker->ranks[r], problem);
    for (long cycle = 0; options->cycles == 0 || cycle < options->cycles; cycle++)
        for (size_t bytes = options->min_bytes; bytes <= options->max_bytes; bytes = options_next_size(options, bytes))
            run_size(worker, *problem, bytes);
    for (int r = 0; r < options->ranks_per_thread; r++)
        end_series(worker, &worker->ranks[r], problem);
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
    const struct options *options = worker->setup->options;
    struct problem problem = {
        .collective = options->collective, .ranks = worker->setup->rank_count, .spread = options->spread};
    struct range types = range_of(options->type, BENCH_TYPES);
    struct range ops = range_of(problem_has(&problem, REDUCES) ? options->op : OP_NONE, BENCH_OPS);
    struct range roots = {-1, -1};
    if (problem_has(&problem, FROM_ROOT | TO_ROOT))
        roots = range_of(options->root, worker->setup->fewest_ranks);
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
    const struct setup *setup = worker->setup;
    const struct options *options = setup->options;
    if (options->parallel_init)
        worker_connect(worker, &worker->team, worker->ranks, options->ranks_per_thread);
    if (worker->first_core >= 0 && !machine_pin(worker->first_core, options->ranks_per_thread))
        cli_warn("cannot pin rank %d to a core: %m", worker->ranks[0].job_number);

    for (int r = 0; r < options->ranks_per_thread; r++)
        allocate_buffers(worker, &worker->ranks[r]);
    measure_wait(worker, OURS);
    for (int which = 0; options->registration && which < setup->library_count; which++) {
        team_line_up(&worker->team);
        register_buffers(worker, which);
    }

    sample_memory(options, &worker->team, worker->ranks, options->ranks_per_thread, MEMORY_OF_CALLS);
    run_all_series(worker);
    sample_memory(options, &worker->team, worker->ranks, options->ranks_per_thread, MEMORY_STAGES);
    if (options->report_memory)
        sum_up_memory(worker);

    for (int which = setup->library_count - 1; which >= 0; which--)
        leave_library(worker, which);
    return NULL;
}
