#include "bootstrap/lineage.h"

#include <stdlib.h>

#include "base/error.h"

struct lineage_node {
    struct session *session;
    struct membership *membership;
    struct lineage *lineage;   /* or NULL; set once */
    bool is_unrecorded;        /* it comes from a shrink, but there was no memory for the lineage */
    struct lineage_node *next; /* under the lineage's lock */
    struct listener *listener; /* kept open after its bootstrap has left */
};

/* Its lock comes before any session's. */
struct lineage {
    pthread_mutex_t lock;
    struct lineage_node *live, *left;
};

struct lineage_node *lineage_node_create(struct session *session, struct membership *membership)
{
    struct lineage_node *node = malloc(sizeof *node);
    if (node)
        *node = (struct lineage_node){session, .membership = membership};
    return node;
}

static struct lineage *lineage_of(struct lineage_node *node)
{
    session_lock(node->session);
    if (!node->lineage && (node->lineage = calloc(1, sizeof *node->lineage))) {
        pthread_mutex_init(&node->lineage->lock, NULL);
        node->lineage->live = node;
    }
    struct lineage *lineage = node->lineage;
    session_unlock(node->session);
    return lineage;
}

tutti_status lineage_note_shrink(struct lineage_node *parent, struct lineage_node *child, tutti_status status)
{
    struct lineage *lineage = lineage_of(parent);
    if (!lineage) {
        child->is_unrecorded = true;
        return status != TUTTI_OK ? status : fail_system("rank %d cannot record a shrink", parent->session->rank);
    }
    pthread_mutex_lock(&lineage->lock);
    for (struct lineage_node *older = lineage->live; older && status == TUTTI_OK; older = older->next) {
        session_lock(older->session);
        membership_announce_shrink(older->membership);
        session_unlock(older->session);
    }
    child->lineage = lineage;
    child->next = lineage->live;
    lineage->live = child;
    pthread_mutex_unlock(&lineage->lock);
    return status;
}

bool lineage_continues(struct lineage_node *node)
{
    if (!node->lineage)
        return node->is_unrecorded;
    pthread_mutex_lock(&node->lineage->lock);
    const bool has_others = node->lineage->live != node || node->next;
    pthread_mutex_unlock(&node->lineage->lock);
    return has_others || node->is_unrecorded;
}

static void free_nodes(struct lineage_node *node)
{
    for (struct lineage_node *next = NULL; node; node = next) {
        next = node->next;
        listener_close(node->listener);
        free(node);
    }
}

void lineage_node_destroy(struct lineage_node *node, struct listener *listener)
{
    struct lineage *lineage = node ? node->lineage : NULL;
    if (!lineage) {
        listener_close(listener);
        free(node);
        return;
    }
    pthread_mutex_lock(&lineage->lock);
    struct lineage_node **place = &lineage->live;
    while (*place != node)
        place = &(*place)->next;
    *place = node->next;
    const bool is_last = !lineage->live;
    *node = (struct lineage_node){.next = lineage->left, .listener = listener};
    if (listener)
        lineage->left = node;
    else
        free(node);
    pthread_mutex_unlock(&lineage->lock);
    if (!is_last)
        return;
    free_nodes(lineage->left);
    pthread_mutex_destroy(&lineage->lock);
    free(lineage);
}
