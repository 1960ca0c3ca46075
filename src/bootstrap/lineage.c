/* A lineage is one rank's controls that descend from each other by shrinks. The rank can carry on in any of them, and
 * peers that know only one must not take its exit from that one for the end of its part in the job. */
#include <stdlib.h>

#include "bootstrap/state.h"

struct listener {
    struct listener *next;
    struct tcp_door *door;
};

/* Its lock comes before any control's. */
struct lineage {
    pthread_mutex_t lock;
    struct bootstrap *controls;
    struct listener *listeners; /* of controls that have left */
};

static struct lineage *lineage_of(struct bootstrap *bootstrap)
{
    pthread_mutex_lock(&bootstrap->lock);
    if (!bootstrap->lineage && (bootstrap->lineage = calloc(1, sizeof *bootstrap->lineage))) {
        pthread_mutex_init(&bootstrap->lineage->lock, NULL);
        bootstrap->lineage->controls = bootstrap;
    }
    struct lineage *lineage = bootstrap->lineage;
    pthread_mutex_unlock(&bootstrap->lock);
    return lineage;
}

static void announce_successor(struct bootstrap *bootstrap)
{
    pthread_mutex_lock(&bootstrap->lock);
    if (!bootstrap->peers[bootstrap->rank].may_continue)
        watch_owe(bootstrap, LETTER_SUCCESSOR);
    news_successor(bootstrap, bootstrap->rank);
    links_flush(bootstrap);
    pthread_mutex_unlock(&bootstrap->lock);
    watch_pay_debts(bootstrap);
}

tutti_status bootstrap_note_shrink(struct bootstrap *parent, struct bootstrap *child, tutti_status status)
{
    struct lineage *lineage = lineage_of(parent);
    if (!lineage) {
        child->leaves_for_another = true;
        return status != TUTTI_OK ? status : fail_system("rank %d cannot record a shrink", parent->rank);
    }
    pthread_mutex_lock(&lineage->lock);
    for (struct bootstrap *older = lineage->controls; older && status == TUTTI_OK; older = older->next_in_lineage)
        announce_successor(older);
    child->lineage = lineage;
    child->next_in_lineage = lineage->controls;
    lineage->controls = child;
    pthread_mutex_unlock(&lineage->lock);
    return status;
}

/* The control stays counted, so that the lineage lasts until lineage_release(). */
void lineage_leave(struct bootstrap *bootstrap)
{
    /* Its goodbye may reach a rank that it has listed before its ballot does. */
    pthread_mutex_lock(&bootstrap->lock);
    bootstrap->leaves_for_another |= ballot_has_accused(bootstrap);
    pthread_mutex_unlock(&bootstrap->lock);
    struct lineage *lineage = bootstrap->lineage;
    if (!lineage)
        return;
    pthread_mutex_lock(&lineage->lock);
    bootstrap->leaves_for_another |= lineage->controls != bootstrap || bootstrap->next_in_lineage;
    pthread_mutex_unlock(&lineage->lock);
}

/* A peer that was paused with its clock cannot tell how long it was away. If it found this port closed, it would count
 * this rank as dead and carry on. At a port that accepts and never answers, it counts it as silent. */
static void keep_listening(struct lineage *lineage, struct bootstrap *bootstrap)
{
    pthread_mutex_lock(&bootstrap->lock);
    const bool is_needed = bootstrap->tcp_door && ballot_has_silent_peers(bootstrap);
    pthread_mutex_unlock(&bootstrap->lock);
    struct listener *listener = is_needed ? malloc(sizeof *listener) : NULL;
    if (!listener)
        return;
    *listener = (struct listener){lineage->listeners, bootstrap->tcp_door};
    lineage->listeners = listener;
    bootstrap->tcp_door = NULL;
}

void lineage_release(struct bootstrap *bootstrap)
{
    struct lineage *lineage = bootstrap->lineage;
    if (!lineage)
        return;
    pthread_mutex_lock(&lineage->lock);
    struct bootstrap **place = &lineage->controls;
    while (*place != bootstrap)
        place = &(*place)->next_in_lineage;
    *place = bootstrap->next_in_lineage;
    const bool is_last = !lineage->controls;
    if (!is_last)
        keep_listening(lineage, bootstrap);
    pthread_mutex_unlock(&lineage->lock);
    if (!is_last)
        return;
    for (struct listener *next = NULL; lineage->listeners; lineage->listeners = next) {
        next = lineage->listeners->next;
        tcp_door_close(lineage->listeners->door);
        free(lineage->listeners);
    }
    pthread_mutex_destroy(&lineage->lock);
    free(lineage);
}
