#include "bootstrap/registry.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/wording.h"
#include "sock/line.h"

/* How long a verdict waits for ranks that have yet to come: the default of TUTTI_TIMEOUT. */
#define KEEP_VERDICT (1800 * SECOND)

/* A hub that is stopped would never close its end. */
#define CLOSE_WITHIN (3 * SECOND)

struct gathering {
    struct gathering *next;
    uint64_t ticket;
    int size, first; /* as the first rank to come said, and that rank */
    int arrived, expected;
    int host_count;
    int maker; /* its rank, or -1 */
    tutti_status verdict;
    uint64_t condemned;
    char cause[STATUS_TEXT_BYTES];
    bool *present;
    struct roster *roster;
};

/* One host's hub. */
struct delegate {
    struct delegate *next;
    struct line line;
    uint64_t ticket;
    int rank, host;
    int place;                   /* among the polls, or -1 */
    struct gathering *gathering; /* while it waits there */
    bool dismissed;
    uint64_t finished; /* when all had been said to it, or 0 */
};

static void dismiss(struct delegate *delegate)
{
    line_flush(&delegate->line);
    delegate->gathering = NULL;
    delegate->dismissed = true;
}

static void forget(struct registry *registry, struct gathering *gathering)
{
    for (struct delegate *delegate = registry->delegates; delegate; delegate = delegate->next)
        if (delegate->gathering == gathering)
            dismiss(delegate);
    struct gathering **link = &registry->gatherings;
    while (*link != gathering)
        link = &(*link)->next;
    *link = gathering->next;
    if (registry->ended)
        registry->ended(registry, gathering->ticket);
    free(gathering->present);
    free(gathering->roster);
    free(gathering);
}

static void tell_all(const struct registry *registry, const struct gathering *gathering, struct frame frame,
                     const void *body)
{
    for (struct delegate *delegate = registry->delegates; delegate; delegate = delegate->next)
        if (delegate->gathering == gathering)
            line_put(&delegate->line, frame, body);
}

static struct frame verdict_of(const struct gathering *gathering)
{
    return (struct frame){REPORT_VERDICT, gathering->verdict, .bytes = strlen(gathering->cause)};
}

__attribute__((format(printf, 4, 5))) static void condemn(struct registry *registry, struct gathering *gathering,
                                                          tutti_status verdict, const char *format, ...)
{
    if (gathering->verdict != TUTTI_OK)
        return;
    gathering->verdict = verdict;
    gathering->condemned = clock_now();
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(gathering->cause, sizeof gathering->cause, format, arguments);
    va_end(arguments);
    tell_all(registry, gathering, verdict_of(gathering), gathering->cause);
    for (struct delegate *delegate = registry->delegates; delegate; delegate = delegate->next)
        if (delegate->gathering == gathering)
            dismiss(delegate);
}

static struct gathering *find(const struct registry *registry, uint64_t ticket)
{
    struct gathering *gathering = registry->gatherings;
    while (gathering && gathering->ticket != ticket)
        gathering = gathering->next;
    return gathering;
}

static struct gathering *convene(struct registry *registry, uint64_t ticket, int rank, int size)
{
    struct gathering *gathering = malloc(sizeof *gathering);
    if (!gathering)
        return NULL;
    *gathering = (struct gathering){registry->gatherings, ticket, size, rank, .expected = size, .maker = -1};
    registry->gatherings = gathering;
    gathering->present = calloc((size_t)size, sizeof(bool));
    gathering->roster = calloc(1, roster_bytes(size));
    struct secret session;
    if (!gathering->present || !gathering->roster || secret_create(&session) != TUTTI_OK) {
        forget(registry, gathering);
        return NULL;
    }
    gathering->roster->session = session.words[0];
    return gathering;
}

/* A hub that has all the ranks needs no roster. */
static void conclude(struct registry *registry, struct gathering *gathering)
{
    struct roster *roster = gathering->roster;
    int *numbers = gathering->host_count > 1 ? calloc((size_t)gathering->host_count, sizeof *numbers) : NULL;
    for (int rank = 0; numbers && rank < gathering->size; rank++) {
        int *number = &numbers[roster->entries[rank].host];
        if (!*number)
            *number = (int)++roster->host_count;
        roster->entries[rank].host = (uint32_t)*number - 1;
    }
    if (numbers)
        tell_all(registry, gathering, (struct frame){REPORT_ROSTER, .bytes = roster_bytes(gathering->size)}, roster);
    free(numbers);
    forget(registry, gathering);
}

static bool is_present(const struct gathering *gathering, int rank)
{
    return rank < gathering->size && gathering->present[rank];
}

/* Where this rank belongs, or NULL. One that comes again after a verdict begins a new attempt with the same id. */
static struct gathering *seat(struct registry *registry, struct delegate *delegate, int rank,
                              const struct arrival *arrival)
{
    struct gathering *gathering = find(registry, delegate->ticket);
    if (delegate->dismissed)
        return gathering && gathering->verdict != TUTTI_OK ? gathering : NULL;
    if (gathering && gathering->verdict != TUTTI_OK && is_present(gathering, rank) && !arrival->is_twin) {
        forget(registry, gathering);
        gathering = NULL;
    }
    if (!gathering)
        gathering = convene(registry, delegate->ticket, rank, arrival->size);
    if (gathering && gathering->verdict != TUTTI_OK)
        line_put(&delegate->line, verdict_of(gathering), gathering->cause);
    if (!gathering || gathering->verdict != TUTTI_OK) {
        dismiss(delegate);
    } else if (!delegate->gathering) {
        delegate->gathering = gathering;
        delegate->host = gathering->host_count++;
        if (gathering->maker >= 0)
            line_put(&delegate->line, (struct frame){REPORT_MAKER, .number = (uint32_t)gathering->maker}, NULL);
    }
    return gathering;
}

static void note_arrival(struct registry *registry, struct delegate *delegate, int rank, const struct arrival *arrival)
{
    struct gathering *gathering = seat(registry, delegate, rank, arrival);
    if (!gathering)
        return;
    bool is_twin = arrival->is_twin || is_present(gathering, rank);
    if (arrival->size > gathering->expected)
        gathering->expected = arrival->size;
    if (arrival->size != gathering->size)
        condemn(registry, gathering, TUTTI_ERROR_MISMATCH, OTHER_SIZE, rank, arrival->size, gathering->first,
                gathering->size);
    else if (is_twin)
        condemn(registry, gathering, TUTTI_ERROR_USAGE, JOINED_TWICE, rank);
    gathering->arrived += !is_twin;
    if (rank < gathering->size && !is_twin) {
        gathering->present[rank] = true;
        gathering->roster->entries[rank] = arrival->entry;
        gathering->roster->entries[rank].host = (uint32_t)delegate->host;
    }
    if (arrival->is_maker && gathering->maker < 0) {
        gathering->maker = rank;
        tell_all(registry, gathering, (struct frame){REPORT_MAKER, .number = (uint32_t)rank}, NULL);
    }
    if (gathering->arrived >= gathering->expected)
        (gathering->verdict == TUTTI_OK ? conclude : forget)(registry, gathering);
}

static void hear(struct registry *registry, struct delegate *delegate, const struct frame *frame)
{
    struct gathering *gathering = delegate->gathering;
    const struct arrival *arrival = frame_body(frame);
    char text[STATUS_TEXT_BYTES];
    if (frame->kind == REPORT_ARRIVAL && frame->bytes == sizeof *arrival && arrival->size > 0 &&
        arrival->size <= BOOTSTRAP_MOST_RANKS && frame->number < (uint32_t)arrival->size) {
        note_arrival(registry, delegate, (int)frame->number, arrival);
    } else if (gathering && frame->kind == REPORT_ASK) {
        line_put_text(&delegate->line, (struct frame){.kind = REPORT_MISSING},
                      word_absent_ranks(gathering->present, gathering->size, text));
    } else if (gathering && frame->kind == REPORT_VERDICT) {
        word_copy(text, sizeof text, frame_body(frame), frame->bytes);
        condemn(registry, gathering, word_status(frame->number), "%s", text);
        if (!frame->value)
            forget(registry, gathering);
    } else if (gathering) {
        condemn(registry, gathering, TUTTI_ERROR_INTERNAL, GARBLED_IN_INIT, delegate->rank);
    }
}

void registry_admit(struct registry *registry, const struct tcp_caller *caller)
{
    if (caller->version != WIRE_VERSION) {
        /* Its size is unknown, so if it is the first, its gathering waits for ranks of any number. */
        struct gathering *gathering = find(registry, caller->ticket);
        if (!gathering && (gathering = convene(registry, caller->ticket, caller->sender, 1)))
            gathering->expected = BOOTSTRAP_MOST_RANKS;
        if (gathering)
            condemn(registry, gathering, TUTTI_ERROR_MISMATCH,
                    "rank %d has wire version %u, but others have %d: use one release of Tutti on all ranks",
                    caller->sender, caller->version, WIRE_VERSION);
        return;
    }
    struct delegate *delegate = malloc(sizeof *delegate);
    if (!delegate) {
        tcp_close(caller->connection);
        return;
    }
    *delegate = (struct delegate){
        registry->delegates, {.connection = caller->connection}, caller->ticket, caller->sender, .place = -1};
    registry->delegates = delegate;
}

void registry_polls(struct registry *registry, struct polls *polls)
{
    for (struct delegate *delegate = registry->delegates; delegate; delegate = delegate->next) {
        struct pollfd poll = line_poll(&delegate->line);
        delegate->place = polls_add(polls, &poll, 1);
    }
}

/* A hub with a verdict waits for the end of its line before it returns, and its process may then exit with this thread
 * in it. So the lines end only here, after every hub has been told. */
static void sweep(struct registry *registry)
{
    for (struct delegate **link = &registry->delegates; *link;) {
        struct delegate *delegate = *link;
        line_flush(&delegate->line);
        if (delegate->dismissed && !delegate->finished && !line_backlog(&delegate->line)) {
            line_finish(&delegate->line);
            delegate->finished = clock_now();
        }
        if (!delegate->line.ended && !(delegate->finished && clock_now() - delegate->finished > CLOSE_WITHIN)) {
            link = &delegate->next;
            continue;
        }
        *link = delegate->next;
        line_close(&delegate->line);
        free(delegate);
    }
    for (struct gathering *gathering = registry->gatherings, *next = NULL; gathering; gathering = next) {
        next = gathering->next;
        if (gathering->verdict != TUTTI_OK && clock_now() - gathering->condemned > KEEP_VERDICT)
            forget(registry, gathering);
    }
}

void registry_serve(struct registry *registry, const struct polls *polls)
{
    for (struct delegate *delegate = registry->delegates; delegate; delegate = delegate->next) {
        if (delegate->place < 0 || !polls_ready(polls, delegate->place, 1))
            continue;
        for (const struct frame *frame; (frame = line_next(&delegate->line, STATUS_TEXT_BYTES));)
            hear(registry, delegate, frame);
        if (delegate->line.ended && delegate->gathering)
            condemn(registry, delegate->gathering, TUTTI_ERROR_PEER, DIED_IN_INIT, delegate->rank);
    }
    sweep(registry);
}

void registry_close(struct registry *registry)
{
    while (registry->gatherings)
        forget(registry, registry->gatherings);
    for (struct delegate *delegate = registry->delegates; delegate; delegate = delegate->next)
        delegate->line.ended = true;
    sweep(registry);
}
