#include "health/history.h"

#include <stdlib.h>

enum { QUEUED_CALLS = 2048 };

bool history_open(struct history *history, int size, bool asynchronous)
{
    history->size = size;
    history->mask = (asynchronous ? QUEUED_CALLS : RECORD_CALLS) - 1;
    history->calls = calloc(history->mask + 1, sizeof *history->calls);
    history->messages = calloc((size_t)size, sizeof *history->messages);
    return history->calls && history->messages;
}

void history_close(struct history *history)
{
    free(history->calls);
    free((void *)history->messages);
}

uint64_t history_next_order(void)
{
    static _Atomic uint64_t threads;
    static _Thread_local uint64_t order;
    if (!order)
        order = (atomic_fetch_add(&threads, 1) + 1) << THREAD_SHIFT;
    return ++order;
}

/* NULL if the peer is not listed. */
static struct begun_messages *listed(struct begun_calls *begun, int peer)
{
    for (int i = 0; i < begun->peer_count; i++)
        if (begun->peers[i].peer == peer)
            return &begun->peers[i];
    return NULL;
}

static void list_peer(const struct history *history, int peer, struct begun_calls *begun)
{
    const struct begun_messages made = {peer, .sends = (uint32_t)history->messages[peer][0],
                                        .receives = (uint32_t)history->messages[peer][1]};
    if ((made.sends || made.receives) && begun->peer_count < RECORD_PEERS && !listed(begun, peer))
        begun->peers[begun->peer_count++] = made;
}

static void leave_out(const struct past_call *call, struct begun_calls *begun)
{
    const int collective = signature_field((struct signature){call->what, 0}, FIELD_COLLECTIVE);
    struct begun_messages *messages = listed(begun, (int)call->number);
    if (!collective_is_p2p(collective))
        begun->collectives--;
    else if (messages)
        --*(collective == TUTTI_SEND ? &messages->sends : &messages->receives);
}

/* Two threads' calls may have reached a stream in either order. */
static bool lies_behind(const struct past_call *call, struct batch_place ahead)
{
    return ahead.stream && call->stream == ahead.stream && is_same_thread(call->order, ahead.order) &&
           call->order > ahead.order;
}

bool history_count_begun(const struct history *history, uint64_t launch, struct batch_place ahead,
                         struct status_record *record, struct batch_place *last)
{
    const uint64_t version = history->version, kept = least(history->call_count, history->mask + 1);
    struct begun_calls *begun = &record->begun;
    *begun = (struct begun_calls){.collectives = history->collectives};
    for (int i = 0; i < record->awaited_count; i++)
        list_peer(history, record->awaited[i].rank, begun);
    for (int peer = 0; peer < history->size; peer++)
        list_peer(history, peer, begun);

    uint64_t left_out = 0;
    for (uint64_t back = 0; back < kept; back++)
        if (history_call(history, back)->launches > launch || lies_behind(history_call(history, back), ahead))
            left_out = back + 1;
    for (uint64_t back = 0; back < left_out; back++)
        leave_out(history_call(history, back), begun);
    *last = (struct batch_place){history_call(history, left_out)->order, history_call(history, left_out)->stream};

    /* A kernel may run before its batch is written here; and the oldest call that is kept may not begin a batch. */
    const bool is_whole = (launch == NO_LAUNCH || launch < history->launches) && left_out <= history->mask;
    begun->known = is_whole && !history_has_graph(history) && version % 2 == 0 && version == history->version;
    return begun->known && left_out;
}
