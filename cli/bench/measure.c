#include "bench/measure.h"

#include <inttypes.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/param.h>

#include "bench/moe.h"
#include "bench/watchdog.h"
#include "cli.h"

/* One problem in one library, with all that can be worked out before the clock starts. The buffers are cut into slots
 * of one span, and each call takes the next: that keeps caches honest, and exposes a pointer left over from before. */
struct run {
    struct worker *worker;
    const struct problem *problem;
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
    watchdog_begin_exit();
    for (int r = 0; r < options.ranks_per_thread; r++)
        library_abort(which, worker->ranks[r].in[which].comm);
    watchdog_exit();
}

static void require_health(const struct worker *worker, int which)
{
    for (int r = 0; r < options.ranks_per_thread; r++) {
        const char *failure = library_failure(which, worker->ranks[r].in[which].comm);
        if (failure) {
            cli_warn("%s failed on rank %d: %s", library_name(which), worker->ranks[r].job_number, failure);
            give_up(worker, which);
        }
    }
}

void measure_wait(const struct worker *worker, int which)
{
    double start = 0;
    for (int r = 0; r < options.ranks_per_thread; r++) {
        while (!shim_is_idle(&worker->ranks[r].device)) {
            require_health(worker, which);
            if (watchdog_told_to_stop())
                give_up(worker, which);
            if (start == 0) {
                start = cli_now();
            } else if (options.timeout && cli_now() - start > options.timeout) {
                cli_warn("%s has not finished on rank %d within the %d s of -T", library_name(which),
                         worker->ranks[r].job_number, options.timeout);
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

static char *slot_of(const struct run *run, const struct rank *rank, int buffer, size_t slot)
{
    char *start = rank->in[run->which].buffers[run->problem->in_place ? RECV : buffer];
    return start + (size_t)options.unalign * run->size + slot * run->slot_bytes;
}

static char *input_of(const struct run *run, const struct rank *rank, size_t slot)
{
    return slot_of(run, rank, SEND, slot) + problem_input_at(run->problem, rank->number) * run->size;
}

static char *output_of(const struct run *run, const struct rank *rank, size_t slot)
{
    return slot_of(run, rank, RECV, slot) + problem_output_at(run->problem, rank->number) * run->size;
}

/* Launches go first, since a graph's own cost must stay a small part of its time. Groups of unequal size round a size
 * differently, yet must meet in the same barriers. */
static void taper(struct run *run)
{
    enum { FEWEST_ITERATIONS = 5 };
    const double bytes = harness_spread(&run->worker->harness, (double)run->slot_bytes).greatest;
    const double share = options.taper ? MIN(1, (double)options.taper / MAX(1, bytes)) : 1;
    const double calls = share * options.iterations * MAX(1, options.graph_launches);
    run->launches = (int)MAX(1, calls / options.iterations);
    run->iterations = (int)MIN(options.iterations, MAX(FEWEST_ITERATIONS, calls));
    run->warm_ups = (int)ceil(share * options.warm_ups);
}

static void *make_weight(const struct rank *rank, size_t bytes)
{
    void *weight = shim_alloc(&rank->device, bytes);
    if (!weight)
        cli_die(EXIT_FAILURE, "rank %d has no room for the norm's weight", rank->job_number);
    shim_fill(&rank->device, weight, 0, bytes);
    return weight;
}

static struct run run_create(struct worker *worker, const struct problem *problem, int which)
{
    size_t size = tutti_type_size(problem->type), shares_per_rank = 4 * (size_t)problem->ranks;
    struct run run = {
        .worker = worker,
        .problem = problem,
        .which = which,
        .calls = cli_alloc((size_t)options.ranks_per_thread, sizeof *run.calls),
        .shares = cli_alloc((size_t)options.ranks_per_thread * shares_per_rank, sizeof *run.shares),
        .size = size,
        .slots = problem->span ? options.max_bytes / (problem->span * size) : 1,
        .slot_bytes = problem->span * size,
    };
    taper(&run);
    for (int r = 0; r < options.ranks_per_thread; r++) {
        const struct rank *rank = &worker->ranks[r];
        run.calls[r] = (struct call){
            .kind = problem->collective->kind,
            .send = input_of(&run, rank, 0),
            .recv = output_of(&run, rank, 0),
            .count = problem->count,
            .type = problem->type,
            .op = rank->in[which].op,
            .peer = problem->root,
            .rank = rank->number,
            .ranks = problem->ranks,
            .stream = rank->device.stream,
        };
        lay_out_shares(problem, &run.calls[r], run.shares + (size_t)r * shares_per_rank);
        if (problem_has(problem, ROUND_TRIP))
            run.calls[r].moe = moe_open(rank->in[which].comm, &rank->device, &run.calls[r]);
        if (problem_has(problem, NORMALIZES))
            run.calls[r].weight = make_weight(rank, problem->row * size);
    }
    return run;
}

/* Around the ring; or, in a hypercube, all that the rank has so far, with the rank `distance` away. */
static void send_and_receive(const struct run *run, const struct rank *rank, struct call *call, int distance)
{
    int to = (call->rank + 1) % call->ranks, from = (call->rank + call->ranks - 1) % call->ranks;
    if (problem_has(run->problem, HYPERCUBE)) {
        size_t part = call->count * run->size;
        if (distance == 1 && !run->problem->in_place)
            shim_copy(&rank->device, call->recv + (size_t)call->rank * part, call->send, part);
        if (call->ranks == 1)
            return;
        to = from = call->rank ^ distance;
        call->send = call->recv + (size_t)(call->rank & -distance) * part;
        call->recv += (size_t)(from & -distance) * part;
        call->count *= (size_t)distance;
    }
    call->peer = to;
    library_run(run->which, rank->in[run->which].comm, call);
    call->kind = TUTTI_RECV;
    call->peer = from;
    library_run(run->which, rank->in[run->which].comm, call);
}

static void normalize(const struct run *run, const struct rank *rank, const struct call *call)
{
    const size_t hidden = run->problem->row;
    tutti_norm_options plus_one = TUTTI_NORM_OPTIONS_INIT;
    plus_one.weight_bias = 1;
    cli_require(tutti_all_reduce_rms_norm(rank->in[OURS].comm, (void *)call->send,
                                          run->problem->in_place ? NULL : call->recv, call->weight,
                                          call->count / hidden, hidden, call->type, 1e-6F, &plus_one, call->stream));
}

/* Makes `count` calls on every rank, from slot `first` on, and returns the next slot. A hypercube needs a group for
 * each step, since a step sends what the one before has received. */
static size_t issue(const struct run *run, size_t first, int count)
{
    int ranks = options.ranks_per_thread;
    bool pairs = run->problem->collective->kind == TUTTI_SEND, grouped = pairs || ranks > 1 || count > 1;
    int farthest = problem_has(run->problem, HYPERCUBE) ? MAX(1, run->problem->ranks / 2) : 1;
    size_t slot = first;
    for (int distance = 1; distance <= farthest; distance *= 2) {
        if (grouped)
            library_group_start(run->which);
        slot = first;
        for (int i = 0; i < count; i++) {
            for (int r = 0; r < ranks; r++) {
                const struct rank *rank = &run->worker->ranks[r];
                struct call call = run->calls[r];
                call.send += slot * run->slot_bytes;
                call.recv += slot * run->slot_bytes;
                if (pairs)
                    send_and_receive(run, rank, &call, distance);
                else if (call.moe)
                    moe_run(&call);
                else if (call.weight)
                    normalize(run, rank, &call);
                else
                    library_run(run->which, rank->in[run->which].comm, &call);
            }
            slot = slot + 1 < run->slots ? slot + 1 : 0;
        }
        if (grouped)
            library_group_end(run->which);
    }
    return slot;
}

static void each_graph(const struct run *run, enum graph_action action)
{
    for (int r = 0; r < options.ranks_per_thread; r++)
        shim_graph(&run->worker->ranks[r].device, action);
}

static void capture(const struct run *run, int iterations, int calls)
{
    each_graph(run, GRAPH_BEGIN);
    size_t slot = 0;
    for (int i = 0; i < iterations; i++)
        slot = issue(run, slot, calls);
    each_graph(run, GRAPH_END);
    each_graph(run, GRAPH_INSTANTIATE);
}

/* Until no rank has work running. Set-up in one thread can wait for another's kernel, which may be waiting for it. */
static void settle(const struct run *run)
{
    measure_wait(run->worker, run->which);
    require_health(run->worker, run->which);
    harness_synchronize(&run->worker->harness);
}

static struct timing time_graph(const struct run *run)
{
    capture(run, run->iterations, options.aggregated);
    harness_synchronize(&run->worker->harness);
    double start = cli_now();
    for (int i = 0; i < run->launches; i++)
        each_graph(run, GRAPH_LAUNCH);
    double issued = cli_now() - start;
    measure_wait(run->worker, run->which);
    double seconds = cli_now() - start;
    settle(run);
    each_graph(run, GRAPH_DESTROY);
    return (struct timing){seconds / run->launches, issued / run->launches};
}

static struct timing time_calls(const struct run *run)
{
    size_t slot = 0;
    double untimed = 0, start = cli_now();
    for (int i = 0; i < run->iterations; i++) {
        slot = issue(run, slot, options.aggregated);
        if (options.blocking == BLOCK_NEVER)
            continue;
        measure_wait(run->worker, run->which);
        if (options.blocking == BLOCK_WITH_BARRIER) {
            harness_barrier(&run->worker->harness);
        } else if (options.blocking == BLOCK_WITH_UNTIMED_BARRIER) {
            double pause = cli_now();
            harness_barrier(&run->worker->harness);
            untimed += cli_now() - pause;
        }
    }
    double issued = cli_now() - start - untimed;
    measure_wait(run->worker, run->which);
    double seconds = cli_now() - start - untimed;
    settle(run);
    return (struct timing){seconds, issued};
}

/* Of one call. As in nccl-tests, -a does not apply to the host's time, which is this worker's own. */
static struct timing time_once(const struct run *run)
{
    size_t calls = (size_t)run->iterations * (size_t)options.aggregated;
    size_t used = MIN(run->slots, MAX(calls, (size_t)run->warm_ups));
    for (int r = 0; r < options.ranks_per_thread; r++) {
        const struct rank *rank = &run->worker->ranks[r];
        pattern_fill(rank->pattern, run->worker->serial, &rank->device, slot_of(run, rank, SEND, 0),
                     used * run->problem->span);
    }
    settle(run);

    /* Like nccl-tests, one call more than -w asks for, so that a library never connects on the clock. */
    size_t slot = 0;
    for (int i = 0; i < run->warm_ups; i++)
        slot = issue(run, slot, 1);
    issue(run, 0, 1);
    settle(run);

    struct timing timing = options.graph_launches ? time_graph(run) : time_calls(run);
    const struct harness *harness = &run->worker->harness;
    struct spread spread = harness_spread(harness, timing.whole / (double)calls);
    const double statistics[] = {
        [TIME_OF_RANK_0] = spread.first,
        [TIME_MEAN] = spread.sum / harness->size,
        [TIME_MIN] = spread.least,
        [TIME_MAX] = spread.greatest,
    };
    return (struct timing){statistics[options.statistic], timing.cpu / (double)calls};
}

static void prepare_slot(const struct run *run, const struct rank *rank, size_t slot, uint64_t serial)
{
    const struct problem *problem = run->problem;
    shim_fill(&rank->device, slot_of(run, rank, RECV, slot), problem_has(problem, NORMALIZES) ? 0 : PATTERN_POISON,
              run->slot_bytes);
    if (!problem->in_place || !problem_has(problem, FROM_ROOT) || rank->number == problem->root)
        pattern_fill(rank->pattern, serial, &rank->device, input_of(run, rank, slot), problem_input_count(problem));
}

static uint64_t count_wrong(const struct run *run, struct rank *rank, size_t slot, uint64_t serial)
{
    const struct problem *problem = run->problem;
    struct piece *pieces = cli_alloc((size_t)problem->ranks, sizeof *pieces);
    int count = problem_output(problem, rank->number, pieces);
    const char *output = output_of(run, rank, slot), *next = output;
    struct mismatch mismatch = {0};
    for (int i = 0; i < count; i++) {
        pattern_check(rank->pattern, serial, &rank->device, next, &pieces[i], &mismatch);
        next += pieces[i].count * run->size;
    }
    free(pieces);

    struct in_library *own = &rank->in[run->which];
    if (mismatch.count && !own->was_wrong) {
        own->was_wrong = true;
        cli_warn("%s's first wrong result on rank %d (%zu bytes, %s, %s, %s): element %zu is 0x%" PRIx64
                 ", not 0x%" PRIx64,
                 library_name(run->which), rank->job_number, run->slot_bytes, options_type_name(problem->type),
                 options_op_name(problem->op), problem->in_place ? "in place" : "out of place",
                 (size_t)(mismatch.first - output) / run->size, mismatch.found, mismatch.expected);
    }
    return mismatch.count;
}

/* Runs one iteration the way that it was timed, with as many of its calls as have a slot of their own. */
static uint64_t check_once(const struct run *run)
{
    struct worker *worker = run->worker;
    size_t calls = MIN(run->slots, (size_t)options.aggregated);
    uint64_t serial = worker->serial + 1, wrong = 0;
    worker->serial += calls;
    for (int r = 0; r < options.ranks_per_thread; r++)
        for (size_t slot = 0; slot < calls; slot++)
            prepare_slot(run, &worker->ranks[r], slot, serial + slot);
    settle(run);

    if (options.graph_launches) {
        capture(run, 1, (int)calls);
        harness_synchronize(&worker->harness);
        each_graph(run, GRAPH_LAUNCH);
        settle(run);
        each_graph(run, GRAPH_DESTROY);
    } else {
        issue(run, 0, (int)calls);
        settle(run);
    }

    for (int r = 0; r < options.ranks_per_thread; r++)
        for (size_t slot = 0; slot < calls; slot++)
            wrong += count_wrong(run, &worker->ranks[r], slot, serial + slot);
    return (uint64_t)harness_spread(&worker->harness, (double)wrong).sum;
}

/* Receiving into a buffer that is being sent has no defined result, except in Tutti's all-to-all. */
static bool has_defined_result(const struct run *run)
{
    const struct problem *problem = run->problem;
    if (!problem->in_place)
        return true;
    if (problem_has(problem, NORMALIZES))
        return false;
    if (problem->collective->kind == TUTTI_SEND)
        return run->which == OURS || problem_has(problem, HYPERCUBE);
    return run->which == OURS || !problem_has(problem, WIDE_SEND) || !problem_has(problem, WIDE_RECV);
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
    size_t libraries = (size_t)setup.library_count, repeats = (size_t)options.repeats;
    struct run runs[MAX_LIBRARIES];
    for (size_t which = 0; which < libraries; which++)
        runs[which] = run_create(worker, problem, (int)which);

    /* The libraries take turns to go first, so that drift favours neither. */
    double *times = cli_alloc(libraries * repeats, sizeof *times);
    double *cpu_times = cli_alloc(libraries * repeats, sizeof *cpu_times);
    for (size_t repeat = 0; repeat < repeats; repeat++) {
        for (size_t turn = 0; turn < libraries; turn++) {
            size_t which = (turn + repeat) % libraries;
            const struct timing timing = time_once(&runs[which]);
            times[which * repeats + repeat] = timing.whole;
            cpu_times[which * repeats + repeat] = timing.cpu;
        }
    }

    for (size_t which = 0; which < libraries; which++) {
        struct result *result = &results[which];
        result->seconds = median(times + which * repeats, repeats);
        result->cpu_seconds = median(cpu_times + which * repeats, repeats);
        result->checked = options.checks > 0 && has_defined_result(&runs[which]);
        result->wrong = 0;
        for (int i = 0; result->checked && i < options.checks && result->wrong == 0; i++)
            result->wrong = check_once(&runs[which]);
        moe_close(runs[which].calls->moe);
        if (runs[which].calls->weight)
            shim_free(&worker->ranks->device, runs[which].calls->weight);
        free(runs[which].calls);
        free(runs[which].shares);
    }
    free(times);
    free(cpu_times);
}
