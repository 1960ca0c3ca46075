#include "bootstrap/child_id.h"

#include <stdlib.h>

#include "base/error.h"
#include "bootstrap/rendezvous.h"
#include "sock/handshake.h"

struct child_count {
    struct child_count *next;
    struct secret members;
    uint64_t calls;
};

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

tutti_status child_id_derive(const struct session *parent, struct child_count **counts, const int *members, int count,
                             tutti_id *id)
{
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

void child_id_free(struct child_count *counts)
{
    for (struct child_count *next = NULL; counts; counts = next) {
        next = counts->next;
        free(counts);
    }
}
