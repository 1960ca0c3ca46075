/* A lineage is one rank's controls that descend from each other by shrinks. The rank can carry on in any of them, and
 * peers that know only one must not take its exit from that one for the end of its part in the job. */
#include <stdlib.h>

#include "control/state.h"

struct listener {
    struct listener *next;
    struct tcp_door *door;
};

/* Its lock comes before any control's. */
struct lineage {
    pthread_mutex_t lock;
    struct control *controls;
    struct listener *listeners; /* of controls that have left */
};

static struct lineage *lineage_of(struct control *control)
{
    pthread_mutex_lock(&control->lock);
    if (!control->lineage && (control->lineage = calloc(1, sizeof *control->lineage))) {
        pthread_mutex_init(&control->lineage->lock, NULL);
        control->lineage->controls = control;
    }
    struct lineage *lineage = control->lineage;
    pthread_mutex_unlock(&control->lock);
    return lineage;
}

static void announce_successor(struct control *control)
{
    pthread_mutex_lock(&control->lock);
    if (!control->peers[control->rank].may_continue)
        watch_owe(control, LETTER_SUCCESSOR);
    news_successor(control, control->rank);
    links_flush(control);
    pthread_mutex_unlock(&control->lock);
    watch_pay_debts(control);
}

tutti_status control_note_shrink(struct control *parent, struct control *child, tutti_status status)
{
    struct lineage *lineage = lineage_of(parent);
    if (!lineage) {
        child->leaves_for_another = true;
        return status != TUTTI_OK ? status : fail_system("rank %d cannot record a shrink", parent->rank);
    }
    pthread_mutex_lock(&lineage->lock);
    for (struct control *older = lineage->controls; older && status == TUTTI_OK; older = older->next_in_lineage)
        announce_successor(older);
    child->lineage = lineage;
    child->next_in_lineage = lineage->controls;
    lineage->controls = child;
    pthread_mutex_unlock(&lineage->lock);
    return status;
}

/* The control stays counted, so that the lineage lasts until lineage_release(). */
void lineage_leave(struct control *control)
{
    /* Its goodbye may reach a rank that it has listed before its ballot does. */
    pthread_mutex_lock(&control->lock);
    control->leaves_for_another |= ballot_has_accused(control);
    pthread_mutex_unlock(&control->lock);
    struct lineage *lineage = control->lineage;
    if (!lineage)
        return;
    pthread_mutex_lock(&lineage->lock);
    control->leaves_for_another |= lineage->controls != control || control->next_in_lineage;
    pthread_mutex_unlock(&lineage->lock);
}

/* A peer that was paused with its clock cannot tell how long it was away. If it found this port closed, it would count
 * this rank as dead and carry on. At a port that accepts and never answers, it counts it as silent. */
static void keep_listening(struct lineage *lineage, struct control *control)
{
    pthread_mutex_lock(&control->lock);
    const bool is_needed = control->tcp_door && ballot_has_silent_peers(control);
    pthread_mutex_unlock(&control->lock);
    struct listener *listener = is_needed ? malloc(sizeof *listener) : NULL;
    if (!listener)
        return;
    *listener = (struct listener){lineage->listeners, control->tcp_door};
    lineage->listeners = listener;
    control->tcp_door = NULL;
}

void lineage_release(struct control *control)
{
    struct lineage *lineage = control->lineage;
    if (!lineage)
        return;
    pthread_mutex_lock(&lineage->lock);
    struct control **place = &lineage->controls;
    while (*place != control)
        place = &(*place)->next_in_lineage;
    *place = control->next_in_lineage;
    const bool is_last = !lineage->controls;
    if (!is_last)
        keep_listening(lineage, control);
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
