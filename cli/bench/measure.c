#include "bench/measure.h"

#include <inttypes.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/param.h>

#include "bench/watch.h"
#include "cli.h"

/* One problem in one library, with all that can be worked out before the clock starts. The buffers are cut into slots
 * of one span, and each call takes the next: that keeps caches honest, and exposes a pointer left over from before. */
struct trial {
    struct worker *worker;
    const struct options *options;
    const struct problem *problem;
    const struct library *library;
    int which;
    struct call *calls; /* for each of the worker's ranks, in slot 0 */
    size_t *shares;
    size_t size; /* of an element */
    size_t slots, slot_bytes;
    int iterations, launches, warm_ups;
};

/* Seconds until the work had ended, and until the host had issued it. */
struct timing {
    double whole, cpu;
};

static _Noreturn void give_up(const struct worker *worker, int which)
{
    watch_last_call();
    for (int r = 0; r < worker->setup->options->ranks_per_thread; r++)
        worker->setup->libraries[which]->abort(worker->ranks[r].seats[which].comm);
    watch_exit();
}

static void require_health(const struct worker *worker, int which)
{
    const struct library *library = worker->setup->libraries[which];
    for (int r = 0; r < worker->setup->options->ranks_per_thread; r++) {
        const char *failure = library->failure(worker->ranks[r].seats[which].comm);
        if (failure) {
            cli_warn("%s failed on rank %d: %s", library->name, worker->ranks[r].job_number, failure);
            give_up(worker, which);
        }
    }
}

void measure_wait(const struct worker *worker, int which)
{
    const struct options *options = worker->setup->options;
    double start = 0;
    for (int r = 0; r < options->ranks_per_thread; r++) {
        while (!device_is_idle(&worker->ranks[r].device)) {
            require_health(worker, which);
            if (watch_told_to_stop())
                give_up(worker, which);
            if (start == 0) {
                start = cli_now();
            } else if (options->timeout && cli_now() - start > options->timeout) {
                cli_warn("%s has not finished on rank %d within the %d s of -T", worker->setup->libraries[which]->name,
                         worker->ranks[r].job_number, options->timeout);
                give_up(worker, which);
            }
            sched_yield();
        }
    }
}

static void lay_out_shares(const struct problem *problem, struct call *call, size_t *arrays)
{
    size_t ranks = (size_t)problem->ranks, sent = 0, received = 0;
    call->send_counts = arrays;
    call->send_offsets = arrays + ranks;
    call->recv_counts = arrays + 2 * ranks;
    call->recv_offsets = arrays + 3 * ranks;
    for (int peer = 0; peer < problem->ranks; peer++) {
        call->send_offsets[peer] = sent;
        call->recv_offsets[peer] = received;
        sent += call->send_counts[peer] = problem_share(problem, call->rank, peer);
        received += call->recv_counts[peer] = problem_share(problem, peer, call->rank);
    }
}

static char *slot_of(const struct trial *trial, const struct rank *rank, int buffer, size_t slot)
{
    char *start = rank->seats[trial->which].buffers[trial->problem->in_place ? RECV : buffer];
    return start + (size_t)trial->options->unalign * trial->size + slot * trial->slot_bytes;
}

static char *input_of(const struct trial *trial, const struct rank *rank, size_t slot)
{
    return slot_of(trial, rank, SEND, slot) + problem_input_at(trial->problem, rank->number) * trial->size;
}

static char *output_of(const struct trial *trial, const struct rank *rank, size_t slot)
{
    return slot_of(trial, rank, RECV, slot) + problem_output_at(trial->problem, rank->number) * trial->size;
}

/* Launches go first, since a graph's own cost must stay a small part of its time. Groups of unequal size round a size
 * differently, yet must meet in the same barriers. */
static void taper(struct trial *trial)
{
    enum { FEWEST_ITERATIONS = 5 };
    const struct options *options = trial->options;
    const double bytes = team_spread(&trial->worker->team, (double)trial->slot_bytes).greatest;
    const double share = options->taper ? MIN(1, (double)options->taper / MAX(1, bytes)) : 1;
    const double calls = share * options->iterations * MAX(1, options->graph_launches);
    trial->launches = (int)MAX(1, calls / options->iterations);
    trial->iterations = (int)MIN(options->iterations, MAX(FEWEST_ITERATIONS, calls));
    trial->warm_ups = (int)ceil(share * options->warm_ups);
}

static struct trial trial_create(struct worker *worker, const struct problem *problem, int which)
{
    const struct options *options = worker->setup->options;
    size_t size = tutti_type_size(problem->type), shares_per_rank = 4 * (size_t)problem->ranks;
    struct trial trial = {
        .worker = worker,
        .options = options,
        .problem = problem,
        .library = worker->setup->libraries[which],
        .which = which,
        .calls = cli_alloc((size_t)options->ranks_per_thread, sizeof *trial.calls),
        .shares = cli_alloc((size_t)options->ranks_per_thread * shares_per_rank, sizeof *trial.shares),
        .size = size,
        .slots = problem->span ? options->max_bytes / (problem->span * size) : 1,
        .slot_bytes = problem->span * size,
    };
    taper(&trial);
    for (int r = 0; r < options->ranks_per_thread; r++) {
        const struct rank *rank = &worker->ranks[r];
        trial.calls[r] = (struct call){
            .kind = problem->collective->kind,
            .send = input_of(&trial, rank, 0),
            .recv = output_of(&trial, rank, 0),
            .count = problem->count,
            .type = problem->type,
            .op = rank->seats[which].op,
            .peer = problem->root,
            .rank = rank->number,
            .ranks = problem->ranks,
            .stream = rank->device.stream,
        };
        lay_out_shares(problem, &trial.calls[r], trial.shares + (size_t)r * shares_per_rank);
    }
    return trial;
}

static void trial_destroy(struct trial *trial)
{
    free(trial->calls);
    free(trial->shares);
}

/* Around the ring; or, in a hypercube, all that the rank has so far, with the rank `distance` away. */
static void send_and_receive(const struct trial *trial, const struct rank *rank, struct call *call, int distance)
{
    int to = (call->rank + 1) % call->ranks, from = (call->rank + call->ranks - 1) % call->ranks;
    if (problem_has(trial->problem, HYPERCUBE)) {
        size_t part = call->count * trial->size;
        if (distance == 1 && !trial->problem->in_place)
            device_copy(&rank->device, call->recv + (size_t)call->rank * part, call->send, part);
        if (call->ranks == 1)
            return;
        to = from = call->rank ^ distance;
        call->send = call->recv + (size_t)(call->rank & -distance) * part;
        call->recv += (size_t)(from & -distance) * part;
        call->count *= (size_t)distance;
    }
    call->peer = to;
    trial->library->run(rank->seats[trial->which].comm, call);
    call->kind = TUTTI_RECV;
    call->peer = from;
    trial->library->run(rank->seats[trial->which].comm, call);
}

/* Makes `count` calls on every rank, from slot `first` on, and returns the next slot. A hypercube needs a group for
 * each step, since a step sends what the one before has received. */
static size_t issue(const struct trial *trial, size_t first, int count)
{
    int ranks = trial->options->ranks_per_thread;
    bool pairs = trial->problem->collective->kind == TUTTI_SEND, grouped = pairs || ranks > 1 || count > 1;
    int farthest = problem_has(trial->problem, HYPERCUBE) ? MAX(1, trial->problem->ranks / 2) : 1;
    size_t slot = first;
    for (int distance = 1; distance <= farthest; distance *= 2) {
        if (grouped)
            trial->library->group_start();
        slot = first;
        for (int i = 0; i < count; i++) {
            for (int r = 0; r < ranks; r++) {
                const struct rank *rank = &trial->worker->ranks[r];
                struct call call = trial->calls[r];
                call.send += slot * trial->slot_bytes;
                call.recv += slot * trial->slot_bytes;
                if (pairs)
                    send_and_receive(trial, rank, &call, distance);
                else
                    trial->library->run(rank->seats[trial->which].comm, &call);
            }
            slot = slot + 1 < trial->slots ? slot + 1 : 0;
        }
        if (grouped)
            trial->library->group_end();
    }
    return slot;
}

static void each_graph(const struct trial *trial, enum graph_action action)
{
    for (int r = 0; r < trial->options->ranks_per_thread; r++)
        device_graph(&trial->worker->ranks[r].device, action);
}

static void capture(const struct trial *trial, int iterations, int calls)
{
    each_graph(trial, GRAPH_BEGIN);
    size_t slot = 0;
    for (int i = 0; i < iterations; i++)
        slot = issue(trial, slot, calls);
    each_graph(trial, GRAPH_END);
    each_graph(trial, GRAPH_INSTANTIATE);
}

/* Until no rank has work running. Set-up in one thread can wait for another's kernel, which may be waiting for it. */
static void settle(const struct trial *trial)
{
    measure_wait(trial->worker, trial->which);
    require_health(trial->worker, trial->which);
    team_line_up(&trial->worker->team);
}

static struct timing time_graph(const struct trial *trial)
{
    const struct options *options = trial->options;
    capture(trial, trial->iterations, options->aggregated);
    team_line_up(&trial->worker->team);
    double start = cli_now();
    for (int i = 0; i < trial->launches; i++)
        each_graph(trial, GRAPH_LAUNCH);
    double issued = cli_now() - start;
    measure_wait(trial->worker, trial->which);
    double seconds = cli_now() - start;
    settle(trial);
    each_graph(trial, GRAPH_DESTROY);
    return (struct timing){seconds / trial->launches, issued / trial->launches};
}

static struct timing time_calls(const struct trial *trial)
{
    const struct options *options = trial->options;
    size_t slot = 0;
    double untimed = 0, start = cli_now();
    for (int i = 0; i < trial->iterations; i++) {
        slot = issue(trial, slot, options->aggregated);
        if (options->blocking == BLOCK_NEVER)
            continue;
        measure_wait(trial->worker, trial->which);
        if (options->blocking == BLOCK_WITH_BARRIER) {
            team_barrier(&trial->worker->team);
        } else if (options->blocking == BLOCK_WITH_UNTIMED_BARRIER) {
            double pause = cli_now();
            team_barrier(&trial->worker->team);
            untimed += cli_now() - pause;
        }
    }
    double issued = cli_now() - start - untimed;
    measure_wait(trial->worker, trial->which);
    double seconds = cli_now() - start - untimed;
    settle(trial);
    return (struct timing){seconds, issued};
}

/* Of one call. As in nccl-tests, -a does not apply to the host's time, which is this worker's own. */
static struct timing time_once(const struct trial *trial)
{
    const struct options *options = trial->options;
    size_t calls = (size_t)trial->iterations * (size_t)options->aggregated;
    size_t used = MIN(trial->slots, MAX(calls, (size_t)trial->warm_ups));
    for (int r = 0; r < options->ranks_per_thread; r++) {
        const struct rank *rank = &trial->worker->ranks[r];
        pattern_fill(rank->pattern, trial->worker->serial, &rank->device, slot_of(trial, rank, SEND, 0),
                     used * trial->problem->span);
    }
    settle(trial);

    /* Like nccl-tests, one call more than -w asks for, so that a library never connects on the clock. */
    size_t slot = 0;
    for (int i = 0; i < trial->warm_ups; i++)
        slot = issue(trial, slot, 1);
    issue(trial, 0, 1);
    settle(trial);

    struct timing timing = options->graph_launches ? time_graph(trial) : time_calls(trial);
    const struct team *team = &trial->worker->team;
    struct spread spread = team_spread(team, timing.whole / (double)calls);
    const double statistics[] = {
        [TIME_OF_RANK_0] = spread.first,
        [TIME_MEAN] = spread.sum / team->size,
        [TIME_MIN] = spread.least,
        [TIME_MAX] = spread.greatest,
    };
    return (struct timing){statistics[options->statistic], timing.cpu / (double)calls};
}

static void prepare_slot(const struct trial *trial, const struct rank *rank, size_t slot, uint64_t serial)
{
    const struct problem *problem = trial->problem;
    device_set(&rank->device, slot_of(trial, rank, RECV, slot), PATTERN_POISON, trial->slot_bytes);
    if (!problem->in_place || !problem_has(problem, FROM_ROOT) || rank->number == problem->root)
        pattern_fill(rank->pattern, serial, &rank->device, input_of(trial, rank, slot), problem_input_count(problem));
}

static uint64_t count_wrong(const struct trial *trial, struct rank *rank, size_t slot, uint64_t serial)
{
    const struct problem *problem = trial->problem;
    struct piece *pieces = cli_alloc((size_t)problem->ranks, sizeof *pieces);
    int count = problem_output(problem, rank->number, pieces);
    const char *output = output_of(trial, rank, slot), *next = output;
    struct mismatch mismatch = {0};
    for (int i = 0; i < count; i++) {
        pattern_check(rank->pattern, serial, &rank->device, next, &pieces[i], &mismatch);
        next += pieces[i].count * trial->size;
    }
    free(pieces);

    struct seat *seat = &rank->seats[trial->which];
    if (mismatch.count && !seat->was_wrong) {
        seat->was_wrong = true;
        cli_warn("%s's first wrong result on rank %d (%zu bytes, %s, %s, %s): element %zu is 0x%" PRIx64
                 ", not 0x%" PRIx64,
                 trial->library->name, rank->job_number, trial->slot_bytes, options_type_name(problem->type),
                 options_op_name(problem->op), problem->in_place ? "in place" : "out of place",
                 (size_t)(mismatch.first - output) / trial->size, mismatch.found, mismatch.expected);
    }
    return mismatch.count;
}

/* Runs one iteration the way that it was timed, with as many of its calls as have a slot of their own. */
static uint64_t check_once(const struct trial *trial)
{
    struct worker *worker = trial->worker;
    const struct options *options = trial->options;
    size_t calls = MIN(trial->slots, (size_t)options->aggregated);
    uint64_t serial = worker->serial + 1, wrong = 0;
    worker->serial += calls;
    for (int r = 0; r < options->ranks_per_thread; r++)
        for (size_t slot = 0; slot < calls; slot++)
            prepare_slot(trial, &worker->ranks[r], slot, serial + slot);
    settle(trial);

    if (options->graph_launches) {
        capture(trial, 1, (int)calls);
        team_line_up(&worker->team);
        each_graph(trial, GRAPH_LAUNCH);
        settle(trial);
        each_graph(trial, GRAPH_DESTROY);
    } else {
        issue(trial, 0, (int)calls);
        settle(trial);
    }

    for (int r = 0; r < options->ranks_per_thread; r++)
        for (size_t slot = 0; slot < calls; slot++)
            wrong += count_wrong(trial, &worker->ranks[r], slot, serial + slot);
    return (uint64_t)team_spread(&worker->team, (double)wrong).sum;
}

/* Receiving into a buffer that is being sent has no defined result. */
static bool has_defined_result(const struct trial *trial)
{
    const struct problem *problem = trial->problem;
    if (!problem->in_place)
        return true;
    if (problem->collective->kind == TUTTI_SEND)
        return problem_has(problem, HYPERCUBE);
    return trial->library->all_to_all_in_place || !problem_has(problem, WIDE_SEND) || !problem_has(problem, WIDE_RECV);
}

static int compare_doubles(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

void measure(struct worker *worker, const struct problem *problem, struct result *results)
{
    const struct options *options = worker->setup->options;
    size_t libraries = (size_t)worker->setup->library_count, repeats = (size_t)options->repeats;
    struct trial trials[MAX_LIBRARIES];
    for (size_t which = 0; which < libraries; which++)
        trials[which] = trial_create(worker, problem, (int)which);

    /* The libraries take turns to go first, so that drift favours neither. */
    double *times = cli_alloc(libraries * repeats, sizeof *times);
    double *cpu_times = cli_alloc(libraries * repeats, sizeof *cpu_times);
    for (size_t repeat = 0; repeat < repeats; repeat++) {
        for (size_t turn = 0; turn < libraries; turn++) {
            size_t which = (turn + repeat) % libraries;
            const struct timing timing = time_once(&trials[which]);
            times[which * repeats + repeat] = timing.whole;
            cpu_times[which * repeats + repeat] = timing.cpu;
        }
    }

    for (size_t which = 0; which < libraries; which++) {
        struct result *result = &results[which];
        result->seconds = median(times + which * repeats, repeats);
        result->cpu_seconds = median(cpu_times + which * repeats, repeats);
        result->checked = options->checks > 0 && has_defined_result(&trials[which]);
        result->wrong = 0;
        for (int i = 0; result->checked && i < options->checks && result->wrong == 0; i++)
            result->wrong = check_once(&trials[which]);
        trial_destroy(&trials[which]);
    }
    free(times);
    free(cpu_times);
}
