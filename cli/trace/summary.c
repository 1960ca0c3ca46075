/* Works out where each communicator's time went, and who kept the others waiting. */
#include "trace/summary.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "cli.h"

enum { JSON_VERSION = 1 };

static void count_in(struct tally *tally, double time, uint64_t bytes)
{
    *tally = (struct tally){tally->count + 1, tally->bytes + bytes, tally->time + time};
}

static void add_call(struct communicator *communicator, const struct rank *rank, struct sample sample)
{
    count_in(&standing_of(communicator, rank)->calls, sample.call.end - sample.call.start, 0);
    if (sample.weight != 0)
        APPEND(communicator->samples, sample);
}

/* ---- Collectives ---- */

/* What the files hold of one. */
struct survey {
    const struct span *finished; /* on some rank */
    bool unfinished, disputed;
    int ranks;
    const struct rank *last;
    double latest, sum; /* of the starts */
};

static bool is_same_call(const struct span *a, const struct span *b)
{
    return a->collective == b->collective &&
           (a->collective == TUTTI_ALL_TO_ALL_V || (a->amount == b->amount && a->type == b->type));
}

static struct survey survey_collective(const struct communicator *communicator, uint64_t number)
{
    struct survey survey = {.latest = -INFINITY};
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        const struct span *call = rank_find_call(rank, number);
        survey.disputed |= rank->header.first_sequence != communicator->first->header.first_sequence;
        survey.unfinished |= call && !call->finished;
        if (!call || !call->finished)
            continue;
        survey.disputed |= survey.finished && !is_same_call(call, survey.finished);
        survey.finished = call;
        survey.ranks++;
        survey.last = call->start > survey.latest ? rank : survey.last;
        survey.latest = fmax(survey.latest, call->start);
        survey.sum += call->start;
    }
    return survey;
}

static void add_to(struct some *some, uint64_t number)
{
    some->first = some->count++ ? some->first : number;
}

/* A rank whose file has lost the call is like one with no file. But if a rank has not come to it, or a ring has dropped
 * it, it does not count: the rest would not show who came last. */
static void count_collective(struct communicator *communicator, uint64_t number, bool begun_by_all)
{
    const struct survey survey = survey_collective(communicator, number);
    if (!survey.finished)
        return;
    if (survey.disputed) {
        add_to(&communicator->disputed, number);
        return;
    }
    bool counts = !survey.unfinished;
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        if (rank_find_call(rank, number) || rank_has_gap_at(rank, number))
            continue;
        if (number >= rank->oldest_kept && (begun_by_all || (rank->header.closed && !survey.unfinished)))
            add_to(&standing_of(communicator, rank)->lacking, number);
        else
            counts = false;
    }
    if (!counts)
        return;
    if (survey.ranks > 1)
        count_in(&standing_of(communicator, survey.last)->last,
                 (survey.ranks * survey.latest - survey.sum) / (survey.ranks - 1), 0);
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        const struct span *call = rank_find_call(rank, number);
        if (call)
            add_call(communicator, rank,
                     (struct sample){*call, fmin(survey.latest, call->end) - call->start, 1.0 / survey.ranks});
    }
}

/* The first from `number` on that any rank holds, or UINT64_MAX. */
static uint64_t next_collective(const struct communicator *communicator, uint64_t number)
{
    uint64_t next = UINT64_MAX;
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        const struct span *call = rank_next_call(rank, number);
        next = call ? least(next, call->number) : next;
    }
    return next;
}

static void count_collectives(struct communicator *communicator)
{
    uint64_t reached_by_all = 0;
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++)
        for (size_t i = 0; i < rank->calls.count; i++)
            if (rank->calls.items[i].finished && span_needs_all_ranks(&rank->calls.items[i]))
                reached_by_all = greatest(reached_by_all, rank->calls.items[i].number);
    for (uint64_t number = 0; (number = next_collective(communicator, number)) != UINT64_MAX; number++)
        count_collective(communicator, number, number <= reached_by_all);
}

/* ---- Messages, steps and the proxy ---- */

static bool is_whole(const struct communicator *communicator, const struct rank *rank)
{
    return !rank->gaps.count && !standing_of(communicator, rank)->lacking.count;
}

/* Nobody knows how many a damaged file has lost, so the average is over the whole ones, if there are any. */
static double weight_of_messages(const struct communicator *communicator, const struct rank *rank)
{
    if (!communicator->whole_ranks)
        return 1.0 / (double)(communicator->end - communicator->first);
    return is_whole(communicator, rank) ? 1.0 / communicator->whole_ranks : 0;
}

/* Every launch of messages has a first team, which stands for it. */
static void count_span(void *user, const struct span *span)
{
    struct communicator *communicator = user;
    const struct rank *rank = communicator->rank;
    if (span->kind != TRACE_CALL && (int)span->kind < KINDS)
        count_in(&communicator->kinds[span->kind], span->end - span->start, span->amount);
    if (span->kind != TRACE_CALL || communicator->track < HOST_TRACKS || !span_is_message(span))
        return;
    standing_of(communicator, rank)->stuck_in_messages |= !span->finished;
    if (span->finished && communicator->track == HOST_TRACKS)
        add_call(communicator, rank, (struct sample){*span, 0, weight_of_messages(communicator, rank)});
}

static void count_tracks(struct communicator *communicator, const struct rank *rank)
{
    struct losses *losses = &standing_of(communicator, rank)->losses;
    communicator->rank = rank;
    for (uint32_t track = 0; track < tracks_in(&rank->header); track++) {
        communicator->track = track;
        const struct losses lost =
            track == TRACK_CLOCK ? track_read_clock(rank, NULL) : track_walk(rank, track, count_span, communicator);
        losses->dropped += track == TRACK_CLOCK ? 0 : lost.dropped;
        losses->damaged += lost.damaged;
        communicator->dropped_steps += is_step_track(rank, track) ? lost.dropped : 0;
    }
}

/* ---- The document ---- */

static int by_shape(const void *first, const void *second)
{
    const struct span *a = &((const struct sample *)first)->call, *b = &((const struct sample *)second)->call;
    const int differences[] = {a->collective - b->collective, (a->amount > b->amount) - (a->amount < b->amount),
                               a->type - b->type, a->algorithm - b->algorithm};
    for (int i = 0; i < LENGTH(differences); i++)
        if (differences[i])
            return differences[i];
    return 0;
}

static int by_time(const void *first, const void *second)
{
    const double a = json_number_in(*(json_object *const *)first, "time_us");
    const double b = json_number_in(*(json_object *const *)second, "time_us");
    return (a < b) - (a > b);
}

/* Figures are a rank's, on average. */
static void put_calls(const struct communicator *communicator, json_object *list)
{
    const struct sample *samples = communicator->samples.items;
    const size_t count = communicator->samples.count;
    if (count)
        qsort(communicator->samples.items, count, sizeof *samples, by_shape);
    for (size_t first = 0, end = 0; first < count; first = end) {
        const struct span *call = &samples[first].call;
        double calls = 0, time = 0, waited = 0;
        for (; end < count && by_shape(&samples[first], &samples[end]) == 0; end++) {
            calls += samples[end].weight;
            time += samples[end].weight * (samples[end].call.end - samples[end].call.start);
            waited += samples[end].weight * samples[end].waited;
        }
        json_object *entry = json_append_object(list);
        json_put_text(entry, "name", span_name(call, HOST_TRACKS));
        json_put_integer(entry, "count", (int64_t)call->amount);
        json_put_text(entry, "type", call->amount ? tutti_type_name(call->type) : NULL);
        json_put_text(entry, "algorithm", span_algorithm(communicator->first, call).text);
        json_put_number(entry, "calls", calls);
        json_put_number(entry, "time_us", time / 1e3);
        json_put_number(entry, "waiting_us", waited / 1e3);
    }
    json_object_array_sort(list, by_time);
}

static void put_kinds(const struct communicator *communicator, json_object *list, int from, int to)
{
    for (int kind = from; kind <= to; kind++) {
        const struct tally *tally = &communicator->kinds[kind];
        if (!tally->count)
            continue;
        json_object *entry = json_append_object(list);
        json_put_text(entry, "name", span_name(&(struct span){.kind = kind}, 0));
        json_put_integer(entry, "spans", (int64_t)tally->count);
        json_put_number(entry, "time_us", tally->time / 1e3);
        if (kind >= TRACE_PROXY_SEND)
            json_put_integer(entry, "bytes", (int64_t)tally->bytes);
    }
    json_object_array_sort(list, by_time);
}

static void put_ranks(const struct communicator *communicator, json_object *document)
{
    json_object *list = json_put_list(document, "ranks");
    const struct rank *slowest = NULL;
    double most = 0;
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        const struct standing *standing = standing_of(communicator, rank);
        json_object *entry = json_append_object(list);
        json_put_integer(entry, "rank", rank->header.rank);
        json_put_text(entry, "host", rank->header.host);
        json_put_integer(entry, "pid", rank->header.process);
        json_put(entry, "closed", json_object_new_boolean(rank->header.closed != 0));
        json_put_integer(entry, "calls", (int64_t)standing->calls.count);
        json_put_number(entry, "time_us", standing->calls.time / 1e3);
        json_put_integer(entry, "last", (int64_t)standing->last.count);
        json_put_number(entry, "kept_waiting_us", standing->last.time / 1e3);
        json_put_integer(entry, "dropped", (int64_t)standing->losses.dropped);
        slowest = standing->last.time > most ? rank : slowest;
        most = fmax(most, standing->last.time);
    }
    json_put(document, "straggler", slowest ? json_object_new_int(slowest->header.rank) : NULL);
}

static json_object *sum_up(struct job *job, const struct rank *first, const struct rank *end)
{
    const struct trace_header *header = &first->header;
    struct communicator communicator = {
        job, first, end, sprint("%016" PRIx64 "%s%s", header->communicator, *header->name ? " " : "", header->name),
        .standings = cli_alloc((size_t)(end - first), sizeof *communicator.standings)};
    count_collectives(&communicator);
    for (const struct rank *rank = first; rank < end; rank++)
        communicator.whole_ranks += is_whole(&communicator, rank);
    for (const struct rank *rank = first; rank < end; rank++) {
        count_tracks(&communicator, rank);
        if (rank->oldest_kept && rank->oldest_kept != UINT64_MAX)
            communicator.dropped_collectives = greatest(communicator.dropped_collectives, rank->oldest_kept - 1);
    }
    communicator_note_missing(&communicator);

    json_object *document = json_object_new_object();
    json_put_text(document, "id", sprint("%016" PRIx64, header->communicator).text);
    json_put_text(document, "name", *header->name ? header->name : NULL);
    json_put_integer(document, "size", header->size);
    json_put_text(document, "backend", header->backend);
    json_put_integer(document, "dropped_collectives", (int64_t)communicator.dropped_collectives);
    put_calls(&communicator, json_put_list(document, "calls"));
    put_kinds(&communicator, json_put_list(document, "steps"), TRACE_WAIT, TRACE_MOVE);
    put_kinds(&communicator, json_put_list(document, "proxy"), TRACE_PROXY_SEND, TRACE_PROXY_COPY);
    put_ranks(&communicator, document);
    free(communicator.standings);
    free(communicator.samples.items);
    return document;
}

json_object *job_sum_up(struct job *job)
{
    json_object *summary = json_object_new_object();
    json_put_integer(summary, "version", JSON_VERSION);
    json_object *list = json_put_list(summary, "communicators");
    for (const struct rank *first = job->ranks; first < job->ranks + job->count; first = communicator_end(job, first))
        json_append(list, sum_up(job, first, communicator_end(job, first)));
    json_put(summary, "clocks", json_object_get(job->clocks));
    json_put(summary, "missing", json_object_get(job->missing));
    return summary;
}
