#include "bootstrap/lineage.h"

#include <stdlib.h>

#include "base/global_lock.h"

/* How many ids have been derived for one list of members. */
struct child_count {
    struct child_count *next;
    struct secret members;
    uint64_t calls;
};

struct lineage_node {
    struct session *session;
    struct membership *membership;
    struct child_count *children;
    struct lineage_node *next; /* a lineage is a ring */
};

/* Guards the rings, and comes before any session's lock. */
static struct global_lock lock = GLOBAL_LOCK_RESET_ON_FORK(NULL);

struct lineage_node *lineage_node_create(struct session *session, struct membership *membership)
{
    struct lineage_node *node = malloc(sizeof *node);
    if (node)
        *node = (struct lineage_node){session, membership, .next = node};
    return node;
}

/* Members on several hosts meet at the parent's listener of the first. */
static struct id_info describe(const struct session *parent, const int *members, int count, struct secret secret)
{
    struct id_info info = {.key = secret};
    for (int i = 1; i < count && info.server == SERVER_NONE; i++) {
        if (session_host(parent, members[i]) == session_host(parent, members[0]))
            continue;
        info.server = SERVER_PARENT;
        info.ticket = secret_hash(secret, "ticket", 6) | 1; /* never that of a link */
        info.key = handshake_key(rendezvous_listener_secret(parent->secret, members[0]), info.ticket);
        info.endpoint = parent->roster->entries[members[0]].endpoint;
    }
    return info;
}

tutti_status lineage_derive_id(struct lineage_node *node, const int *members, int count, tutti_id *id)
{
    const struct session *parent = node->session;
    struct child_count **counts = &node->children;
    const struct secret children = secret_derive(secret_derive_text(parent->secret, "children"),
                                                 &parent->roster->session, sizeof parent->roster->session);
    const struct secret list = secret_derive(children, members, (size_t)count * sizeof *members);
    while (*counts && !secret_equals((*counts)->members, list))
        counts = &(*counts)->next;
    if (!*counts && !(*counts = calloc(1, sizeof **counts)))
        return fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for a new communicator's id", parent->rank);
    (*counts)->members = list;
    const uint64_t call = ++(*counts)->calls;
    const struct id_info info = describe(parent, members, count, secret_derive(list, &call, sizeof call));
    id_write(&info, id);
    return TUTTI_OK;
}

void lineage_note_shrink(struct lineage_node *parent, struct lineage_node *child, bool has_succeeded)
{
    global_lock_take(&lock);
    child->next = parent->next;
    parent->next = child;
    for (struct lineage_node *older = child->next; older != child && has_succeeded; older = older->next) {
        pthread_mutex_lock(&older->session->lock);
        membership_announce_shrink(older->membership);
        pthread_mutex_unlock(&older->session->lock);
    }
    global_lock_drop(&lock);
}

bool lineage_continues(const struct lineage_node *node)
{
    global_lock_take(&lock);
    const bool continues = node->next != node;
    global_lock_drop(&lock);
    return continues;
}

void lineage_node_destroy(struct lineage_node *node)
{
    if (!node)
        return;
    for (struct child_count *count; (count = node->children); free(count))
        node->children = count->next;
    global_lock_take(&lock);
    struct lineage_node *before = node;
    while (before->next != node)
        before = before->next;
    before->next = node->next;
    global_lock_drop(&lock);
    free(node);
}
