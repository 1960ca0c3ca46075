/* Small collectives. On one host every rank writes to every other, so that each knows at first hand who is late or
 * gone. Across hosts they take relay.c. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/state.h"

struct round {
    struct letter_head head;
    const void *mine;
    size_t bytes;
    unsigned char *all;
};

/* Returns the first peer that could not be reached, or -1. One that is gone shows when its letter is awaited. */
static int post_to_all(struct bootstrap *bootstrap, struct round *round, struct deadline deadline,
                       enum sock_result *result)
{
    pthread_mutex_lock(&bootstrap->lock);
    round->head.round = ++bootstrap->round;
    pthread_mutex_unlock(&bootstrap->lock);
    int unreached = -1;
    int error = 0;
    for (int step = 1; step < bootstrap->size; step++) {
        int peer = (bootstrap->rank + step) % bootstrap->size;
        enum sock_result posted = mail_post(bootstrap, peer, round->head, round->mine, round->bytes, -1, deadline);
        if (posted != SOCK_OK && posted != SOCK_CLOSED && unreached < 0) {
            unreached = peer;
            *result = posted;
            error = errno;
        }
    }
    errno = error;
    return unreached;
}

tutti_status collective_mismatch(const struct bootstrap *bootstrap, int sender, bool agrees, size_t bytes,
                                 bool we_agree, size_t our_bytes)
{
    return fail(TUTTI_ERROR_MISMATCH, "rank %d is in another call than rank %d: it sent %zu bytes to %s, not %zu to %s",
                sender, bootstrap->rank, bytes, agrees ? "agree" : "gather", our_bytes, we_agree ? "agree" : "gather");
}

static tutti_status read_letter(struct bootstrap *bootstrap, struct round *round, const struct letter *letter)
{
    if (letter->head.kind == LETTER_AGREE && letter->head.number != TUTTI_OK) {
        char cause[STATUS_TEXT_BYTES];
        word_copy(cause, sizeof cause, letter->body, letter->bytes);
        return fail(TUTTI_ERROR_PEER, "rank %d failed: %s", letter->sender, cause);
    }
    if (letter->head.kind != round->head.kind || letter->bytes != round->bytes)
        return collective_mismatch(bootstrap, letter->sender, letter->head.kind == LETTER_AGREE, letter->bytes,
                                   round->head.kind == LETTER_AGREE, round->bytes);
    if (round->bytes)
        memcpy(round->all + (size_t)letter->sender * round->bytes, letter->body, round->bytes);
    bootstrap->peers[letter->sender].last_round = round->head.round;
    return TUTTI_OK;
}

static tutti_status read_letters(struct bootstrap *bootstrap, struct round *round, struct rank_list *awaited)
{
    tutti_status status = TUTTI_OK;
    while (status == TUTTI_OK) {
        struct letter *letter = mailbox_take(&bootstrap->collective_mail, BOOTSTRAP_ANY_RANK, round->head.round);
        if (!letter)
            break;
        /* Older ones are left from rounds that failed. */
        if (letter->head.round == round->head.round)
            status = read_letter(bootstrap, round, letter);
        letter_free(letter);
    }
    *awaited = (struct rank_list){0};
    for (int rank = 0; status == TUTTI_OK && rank < bootstrap->size; rank++) {
        if (rank == bootstrap->rank || bootstrap->peers[rank].last_round == round->head.round)
            continue;
        rank_list_add(awaited, rank);
        if (bootstrap->peers[rank].gone)
            status = mail_peer_gone(bootstrap, rank);
    }
    return status;
}

static tutti_status exchange(struct bootstrap *bootstrap, struct round *round, struct deadline deadline)
{
    tutti_status status = bootstrap_check_owner(bootstrap);
    if (status != TUTTI_OK)
        return status;
    if (bootstrap->tcp_door)
        return relay_gather(bootstrap, round->head.kind == LETTER_AGREE ? FRAME_AGREE : FRAME_GATHER, round->mine,
                            round->bytes, round->all, deadline);
    enum sock_result result = SOCK_OK;
    int unreached = post_to_all(bootstrap, round, deadline, &result);
    if (unreached >= 0)
        return mail_post_failed(bootstrap, unreached, result, deadline);
    if (round->bytes)
        memmove(round->all + (size_t)bootstrap->rank * round->bytes, round->mine, round->bytes);
    bool warned = false;
    struct rank_list awaited;
    pthread_mutex_lock(&bootstrap->lock);
    while (status == TUTTI_OK && (status = read_letters(bootstrap, round, &awaited)) == TUTTI_OK && awaited.count)
        status = mail_wait(bootstrap, &awaited, deadline, &warned);
    pthread_mutex_unlock(&bootstrap->lock);
    return status;
}

tutti_status bootstrap_all_gather(struct bootstrap *bootstrap, const void *mine, size_t bytes, void *all,
                                  struct deadline deadline)
{
    if (bytes > BOOTSTRAP_MAX_MAIL)
        return fail(TUTTI_ERROR_INTERNAL, "cannot gather %zu bytes from a rank; the limit is %d", bytes,
                    BOOTSTRAP_MAX_MAIL);
    struct round round = {.head.kind = LETTER_GATHER, .mine = mine, .bytes = bytes, .all = all};
    return exchange(bootstrap, &round, deadline);
}

tutti_status bootstrap_agree(struct bootstrap *bootstrap, tutti_status mine, struct deadline deadline)
{
    struct round round = {.head = {.kind = LETTER_AGREE, .number = mine}};
    if (mine == TUTTI_OK)
        return exchange(bootstrap, &round, deadline);
    round.mine = tutti_last_error();
    round.bytes = strlen(round.mine);
    enum sock_result result = SOCK_OK;
    if (bootstrap_is_ours(bootstrap) && bootstrap->tcp_door)
        relay_fail(bootstrap, round.mine);
    else if (bootstrap_is_ours(bootstrap))
        post_to_all(bootstrap, &round, deadline, &result);
    return mine;
}

/* Members on several hosts meet at the parent's door of the first. */
static struct invitation invite(const struct bootstrap *parent, const int *members, int count, struct secret secret)
{
    struct invitation invitation = {.key = secret};
    for (int i = 1; i < count && invitation.venue == VENUE_NONE; i++) {
        if (bootstrap_host(parent, members[i]) == bootstrap_host(parent, members[0]))
            continue;
        invitation.venue = VENUE_PARENT;
        invitation.ticket = secret_hash(secret, "ticket", 6) | 1;
        invitation.key = tcp_key(join_door_secret(parent->secret, members[0]), invitation.ticket);
        invitation.endpoint = parent->roster->entries[members[0]].endpoint;
    }
    return invitation;
}

tutti_status bootstrap_derive_id(struct bootstrap *parent, const int *members, int count, struct deadline deadline,
                                 tutti_id *id)
{
    (void)deadline;
    tutti_status status = bootstrap_check_owner(parent);
    if (status != TUTTI_OK)
        return status;
    struct secret children =
        secret_derive(secret_derive_text(parent->secret, "children"), &parent->session, sizeof parent->session);
    struct secret list = secret_derive(children, members, (size_t)count * sizeof *members);
    pthread_mutex_lock(&parent->lock);
    struct derivation **link = &parent->derivations;
    while (*link && memcmp(&(*link)->members, &list, sizeof list) != 0)
        link = &(*link)->next;
    if (!*link)
        *link = calloc(1, sizeof **link);
    uint64_t call = 0;
    if (*link) {
        (*link)->members = list;
        call = ++(*link)->calls;
    }
    pthread_mutex_unlock(&parent->lock);
    if (!call)
        return fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for a new communicator's id", parent->rank);
    struct invitation invitation = invite(parent, members, count, secret_derive(list, &call, sizeof call));
    id_write(&invitation, id);
    return TUTTI_OK;
}
