/* Works out where each communicator's time went, who kept the others waiting, and what the trace lacks. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "trace/trace.h"

enum { JSON_VERSION = 1, KINDS = TRACE_PROXY_COPY + 1, MOST_LISTED = 8 };

struct tally {
    uint64_t count, bytes;
    double time;
};

/* The ranks of one communicator that have files. */
struct communicator {
    struct job *job;
    const struct rank *first, *end;
    struct words title;
    struct tally kinds[KINDS]; /* of steps, and of the proxy's work */
    struct spans calls;        /* of all ranks, finished; each `start` is moved to hold its wait for the last rank */
    struct standing {
        struct tally calls, last; /* the second's time is what it cost each of the others, on average */
        struct losses losses;
    } *standings;

    /* While a track is walked. */
    const struct rank *rank;
    uint32_t track;
    bool stuck_in_messages;
};

static void count_in(struct tally *tally, double time, uint64_t bytes)
{
    *tally = (struct tally){tally->count + 1, tally->bytes + bytes, tally->time + time};
}

static void add_call(struct communicator *communicator, const struct rank *rank, struct span call, double waited)
{
    count_in(&communicator->standings[rank - communicator->first].calls, call.end - call.start, 0);
    call.end -= call.start;
    call.start = fmin(waited, call.end);
    spans_add(&communicator->calls, call);
}

/* Every launch of messages has a first team, which stands for it. */
static void count_span(void *user, const struct span *span)
{
    struct communicator *communicator = user;
    if (span->kind != TRACE_CALL && (int)span->kind < KINDS)
        count_in(&communicator->kinds[span->kind], span->end - span->start, span->amount);
    if (span->kind != TRACE_CALL || communicator->track < HOST_TRACKS || !span_is_message(span))
        return;
    communicator->stuck_in_messages |= !span->finished;
    if (span->finished && communicator->track == HOST_TRACKS)
        add_call(communicator, communicator->rank, *span, 0);
}

static void count_tracks(struct communicator *communicator, const struct rank *rank)
{
    struct losses *losses = &communicator->standings[rank - communicator->first].losses;
    communicator->rank = rank;
    communicator->stuck_in_messages = false;
    for (uint32_t track = 0; track < HOST_TRACKS + rank->header.teams; track++) {
        communicator->track = track;
        struct losses lost =
            track == TRACK_CLOCK ? (struct losses){0} : track_walk(rank, track, count_span, communicator);
        *losses = (struct losses){losses->dropped + lost.dropped, losses->damaged + lost.damaged};
    }
    if (communicator->stuck_in_messages)
        job_lacks(communicator->job, "In %s, rank %d never finished its last sends or receives",
                  communicator->title.text, rank->header.rank);
}

/* Only a call that every rank's ring still holds shows who came last. */
static void count_collective(struct communicator *communicator, uint64_t number)
{
    const struct rank *last = communicator->first;
    double latest = -INFINITY, sum = 0;
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        const struct span *call = rank_find_call(rank, number);
        if (!call || !call->finished)
            return;
        last = call->start > latest ? rank : last;
        latest = fmax(latest, call->start);
        sum += call->start;
    }
    const double ranks = (double)(communicator->end - communicator->first);
    if (ranks > 1)
        count_in(&communicator->standings[last - communicator->first].last, (ranks * latest - sum) / (ranks - 1), 0);
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        const struct span *call = rank_find_call(rank, number);
        add_call(communicator, rank, *call, latest - call->start);
    }
}

/* ---- What is missing ---- */

struct rank_list {
    struct words text;
    int count;
};

static void list_rank(struct rank_list *list, int rank)
{
    if (list->count++ < MOST_LISTED)
        list_add(&list->text, words("rank %d", rank).text);
}

static struct words word_ranks(const struct rank_list *list)
{
    return list->count > MOST_LISTED ? words("%s and %d more", list->text.text, list->count - MOST_LISTED) : list->text;
}

static void note_unfinished(const struct communicator *communicator)
{
    const struct span *first = NULL;
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++)
        for (size_t i = 0; i < rank->calls.count; i++)
            if (!rank->calls.items[i].finished && (!first || rank->calls.items[i].number < first->number))
                first = &rank->calls.items[i];
    if (!first)
        return;
    struct rank_list stuck = {0}, absent = {0};
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        const struct span *call = rank_find_call(rank, first->number);
        if (!call || !call->finished)
            list_rank(call ? &stuck : &absent, rank->header.rank);
    }
    job_lacks(communicator->job, "In %s, %s never finished collective %" PRIu64 ", %s%s%s%s", communicator->title.text,
              word_ranks(&stuck).text, first->number, span_name(first, HOST_TRACKS), absent.count ? "; " : "",
              word_ranks(&absent).text, absent.count ? " never began it" : "");
}

static void note_gaps(const struct communicator *communicator)
{
    struct job *job = communicator->job;
    const char *title = communicator->title.text;
    struct rank_list fileless = {0}, open = {0};
    struct losses losses = {0};
    const struct rank *rank = communicator->first, *failed = NULL;
    for (int number = 0; number < communicator->first->header.size; number++) {
        if (rank == communicator->end || rank->header.rank != number) {
            list_rank(&fileless, number);
            continue;
        }
        if (!rank->header.closed)
            list_rank(&open, number);
        failed = !failed && *rank->header.failure ? rank : failed;
        losses.dropped += communicator->standings[rank - communicator->first].losses.dropped;
        losses.damaged += communicator->standings[rank++ - communicator->first].losses.damaged;
    }
    if (fileless.count)
        job_lacks(job, "In %s, there is no trace of %s", title, word_ranks(&fileless).text);
    if (open.count)
        job_lacks(job, "In %s, %s never closed the trace: killed, still running, or gone without a destroy%s", title,
                  word_ranks(&open).text, communicator->first->clock ? ". A GPU's last 0.1 s may be lost" : "");
    if (failed)
        job_lacks(job, "In %s, rank %d failed: %s", title, failed->header.rank, failed->header.failure);
    if (losses.dropped)
        job_lacks(job, "In %s, the oldest %" PRIu64 " records were dropped; TUTTI_TRACE_EVENTS keeps more", title,
                  losses.dropped);
    if (losses.damaged)
        job_lacks(job, "In %s, %" PRIu64 " records are half written or damaged", title, losses.damaged);
}

/* ---- The document ---- */

static int by_shape(const void *first, const void *second)
{
    const struct span *a = first, *b = second;
    const int differences[] = {a->collective - b->collective, (a->amount > b->amount) - (a->amount < b->amount),
                               a->type - b->type, a->algorithm - b->algorithm};
    for (int i = 0; i < LENGTH(differences); i++)
        if (differences[i])
            return differences[i];
    return 0;
}

static int by_time(const void *first, const void *second)
{
    const double a = json_object_get_double(json_object_object_get(*(json_object *const *)first, "time_us"));
    const double b = json_object_get_double(json_object_object_get(*(json_object *const *)second, "time_us"));
    return (a < b) - (a > b);
}

/* Figures are a rank's, on average. */
static void put_calls(const struct communicator *communicator, json_object *list)
{
    const struct span *calls = communicator->calls.items;
    const size_t count = communicator->calls.count;
    const double ranks = (double)(communicator->end - communicator->first);
    if (count)
        qsort(communicator->calls.items, count, sizeof *calls, by_shape);
    for (size_t first = 0, end = 0; first < count; first = end) {
        const struct span *call = &calls[first];
        double time = 0, waited = 0;
        for (; end < count && by_shape(call, &calls[end]) == 0; end++) {
            time += calls[end].end;
            waited += calls[end].start;
        }
        json_object *entry = json_append(list, json_object_new_object());
        json_put_text(entry, "name", span_name(call, HOST_TRACKS));
        json_put_integer(entry, "count", (int64_t)call->amount);
        json_put_text(entry, "type", call->amount ? tutti_type_name(call->type) : NULL);
        json_put_text(entry, "algorithm", span_algorithm(communicator->first, call).text);
        json_put_number(entry, "calls", (double)(end - first) / ranks);
        json_put_number(entry, "time_us", time / ranks / 1e3);
        json_put_number(entry, "waiting_us", waited / ranks / 1e3);
    }
    json_object_array_sort(list, by_time);
}

static void put_kinds(const struct communicator *communicator, json_object *list, int from, int to)
{
    for (int kind = from; kind <= to; kind++) {
        const struct tally *tally = &communicator->kinds[kind];
        if (!tally->count)
            continue;
        json_object *entry = json_append(list, json_object_new_object());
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
    json_object *list = json_put(document, "ranks", json_object_new_array());
    const struct rank *slowest = NULL;
    double most = 0;
    for (const struct rank *rank = communicator->first; rank < communicator->end; rank++) {
        const struct standing *standing = &communicator->standings[rank - communicator->first];
        json_object *entry = json_append(list, json_object_new_object());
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
        job, first, end, words("%016" PRIx64 "%s%s", header->communicator, *header->name ? " " : "", header->name),
        .standings = cli_alloc((size_t)(end - first), sizeof *communicator.standings)};
    for (const struct rank *rank = first; rank < end; rank++)
        count_tracks(&communicator, rank);
    for (size_t i = 0; i < first->calls.count; i++)
        count_collective(&communicator, first->calls.items[i].number);
    note_unfinished(&communicator);
    note_gaps(&communicator);

    json_object *document = json_object_new_object();
    json_put_text(document, "id", words("%016" PRIx64, header->communicator).text);
    json_put_text(document, "name", *header->name ? header->name : NULL);
    json_put_integer(document, "size", header->size);
    json_put_text(document, "backend", header->backend);
    put_calls(&communicator, json_put(document, "calls", json_object_new_array()));
    put_kinds(&communicator, json_put(document, "steps", json_object_new_array()), TRACE_WAIT, TRACE_MOVE);
    put_kinds(&communicator, json_put(document, "proxy", json_object_new_array()), TRACE_PROXY_SEND, TRACE_PROXY_COPY);
    put_ranks(&communicator, document);
    free(communicator.standings);
    free(communicator.calls.items);
    return document;
}

json_object *job_sum_up(struct job *job)
{
    json_object *summary = json_object_new_object();
    json_put_integer(summary, "version", JSON_VERSION);
    json_object *list = json_put(summary, "communicators", json_object_new_array());
    for (const struct rank *first = job->ranks; first < job->ranks + job->count; first = communicator_end(job, first))
        json_append(list, sum_up(job, first, communicator_end(job, first)));
    json_put(summary, "clocks", json_object_get(job->clocks));
    json_put(summary, "missing", json_object_get(job->missing));
    return summary;
}
