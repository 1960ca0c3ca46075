/* The survivors' agreement on who is lost. It needs no particular rank, and bears further deaths while it runs.
 *
 * Each rank tells all others its ballot: the set that it holds lost. That only grows, by what the rank finds and by the
 * ballots of those outside the set. A rank decides when all outside its set have cast that very set, or when one of
 * them has decided; it then casts no more. So of two ranks that decide differently, one has voted the other out: a
 * larger set would need a ballot from the rank that has stopped casting.
 *
 * To keep both from carrying on, a rank casts no ballot without a quorum. The ranks that it keeps must outnumber its
 * rivals: the listed ranks that may be, or may have been, in another set of survivors. Only a rank that is gone, and is
 * known to have joined no other set, is none. Of two disjoint sets, each counts all of the other as rivals, so at most
 * one has a quorum. Ranks that a decision has voted out can never have one, and count no more. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/state.h"

/* A ballot may list a dead rank before this rank has the proof. */
#define QUORUM_WITHIN (2 * SECOND)

struct vote {
    struct bootstrap *bootstrap;
    uint64_t number;  /* of the agreement */
    bool *is_listed;  /* for each rank; the peers' standings follow once there is a quorum */
    int *lost, count; /* the same, in order */
    bool silent_too, waits, warned;
};

/* Ballots of one rank grow in this order: by the agreement, by being a decision, by their count. */
#define DECIDED (UINT64_C(1) << 31)

static uint64_t version_of(const struct vote *vote, bool decided)
{
    return vote->number << 32 | (decided ? DECIDED : 0) | (uint64_t)vote->count;
}

static struct frame frame_of(const struct letter *ballot)
{
    return (struct frame){FRAME_BALLOT, (uint32_t)ballot->sender, ballot->head.round, ballot->bytes};
}

static int listed(const struct letter *ballot, size_t index)
{
    int rank = 0;
    memcpy(&rank, ballot->body + index * sizeof rank, sizeof rank);
    return rank;
}

static bool is_sound(const struct bootstrap *bootstrap, const struct letter *ballot)
{
    size_t count = ballot->head.round & (DECIDED - 1);
    bool sound = ballot->bytes == count * sizeof(int);
    for (size_t i = 0; i < count && sound; i++)
        sound = listed(ballot, i) > (i ? listed(ballot, i - 1) : -1) && listed(ballot, i) < bootstrap->size;
    return sound;
}

static bool lists(const struct letter *ballot, int rank)
{
    for (size_t i = 0; i < ballot->bytes / sizeof(int); i++)
        if (listed(ballot, i) == rank)
            return true;
    return false;
}

void ballot_note(struct bootstrap *bootstrap, int rank, uint64_t version, const void *body, size_t bytes)
{
    /* No rank is two agreements ahead of one that it has not voted out. */
    struct letter **kept = &bootstrap->peers[rank].ballots[version >> 32 & 1];
    if (*kept && (*kept)->head.round >= version)
        return;
    struct letter *ballot = letter_create(&(struct letter_head){.round = version}, rank, body, bytes, -1);
    if (!ballot) {
        bootstrap->deaf_error = ENOMEM;
    } else if (!is_sound(bootstrap, ballot)) {
        letter_free(ballot);
    } else {
        letter_free(*kept);
        *kept = ballot;
        bootstrap->peers[rank].accuses |= lists(ballot, bootstrap->rank);
        news_publish(bootstrap, frame_of(ballot), ballot->body, true);
        pthread_cond_broadcast(&bootstrap->news);
    }
}

void ballot_repeat(struct bootstrap *bootstrap, int rank, struct link *link)
{
    for (int i = 0; i < 2; i++) {
        const struct letter *ballot = bootstrap->peers[rank].ballots[i];
        if (ballot)
            link_put(bootstrap, link, frame_of(ballot), ballot->body, true);
    }
}

/* With the lock, which it drops for a while. Those that are lost get one try, in case they wake. Across hosts ballots
 * are news; but news of this rank's exit must not overtake its decision, nor what it holds of the lost, so those also
 * go to the doors of this host. */
static tutti_status cast(const struct vote *vote, bool decided, struct deadline deadline)
{
    struct bootstrap *bootstrap = vote->bootstrap;
    struct letter_head head = {.kind = LETTER_BALLOT, .round = version_of(vote, decided)};
    size_t bytes = (size_t)vote->count * sizeof(int);
    ballot_note(bootstrap, bootstrap->rank, head.round, vote->lost, bytes);
    links_flush(bootstrap);
    if (bootstrap->tcp_door && bytes > BOOTSTRAP_MAX_MAIL)
        return TUTTI_OK;
    if (bytes > BOOTSTRAP_MAX_MAIL)
        return fail(TUTTI_ERROR_UNSUPPORTED, "ranks of one host cannot agree on %d lost ranks", vote->count);
    pthread_mutex_unlock(&bootstrap->lock);
    tutti_status status = TUTTI_OK;
    for (int rank = 0; rank < bootstrap->size && status == TUTTI_OK; rank++) {
        if (rank == bootstrap->rank || !is_local(bootstrap, rank) ||
            (bootstrap->tcp_door && !decided && !vote->is_listed[rank]))
            continue;
        bool is_needed = !vote->is_listed[rank] && !bootstrap->tcp_door && vote->waits;
        enum sock_result result =
            mail_post(bootstrap, rank, head, vote->lost, bytes, -1, is_needed ? deadline : deadline_after(0, NULL));
        if (is_needed && result != SOCK_OK && result != SOCK_CLOSED)
            status = mail_post_failed(bootstrap, rank, result, deadline);
    }
    pthread_mutex_lock(&bootstrap->lock);
    return status;
}

static const struct letter *ballot_of(const struct vote *vote, int rank)
{
    const struct letter *ballot = vote->bootstrap->peers[rank].ballots[vote->number & 1];
    return ballot && ballot->head.round >> 32 == vote->number && !vote->is_listed[rank] ? ballot : NULL;
}

static bool is_silent(const struct bootstrap *bootstrap, int rank)
{
    return !bootstrap->peers[rank].parting && bootstrap_health(bootstrap, rank) != BOOTSTRAP_RUNNING;
}

bool ballot_has_accused(const struct bootstrap *bootstrap)
{
    for (int rank = 0; rank < bootstrap->size; rank++)
        if (!bootstrap->peers[rank].parting && bootstrap->peers[rank].standing != KEPT)
            return true;
    return false;
}

bool ballot_has_silent_peers(const struct bootstrap *bootstrap)
{
    for (int rank = 0; rank < bootstrap->size; rank++)
        if (is_silent(bootstrap, rank))
            return true;
    return ballot_has_accused(bootstrap);
}

/* Goes back to what this rank has committed itself to. Fails if a rank that it keeps has listed it. */
static tutti_status restart(struct vote *vote)
{
    const struct bootstrap *bootstrap = vote->bootstrap;
    for (int rank = 0; rank < bootstrap->size; rank++) {
        vote->is_listed[rank] = bootstrap->peers[rank].standing != KEPT;
        if (bootstrap->peers[rank].accuses && !vote->is_listed[rank])
            return fail(TUTTI_ERROR_PEER, "rank %d did not answer for too long, so rank %d counts it as lost",
                        bootstrap->rank, rank);
    }
    return TUTTI_OK;
}

static void merge_ballots(struct vote *vote)
{
    for (int rank = 0; rank < vote->bootstrap->size; rank++) {
        const struct letter *ballot = ballot_of(vote, rank);
        for (size_t i = 0; ballot && i < ballot->bytes / sizeof(int); i++)
            vote->is_listed[listed(ballot, i)] = true;
    }
}

/* Adds what this rank knows, and writes the list. */
static void widen(struct vote *vote)
{
    const struct bootstrap *bootstrap = vote->bootstrap;
    vote->count = 0;
    for (int rank = 0; rank < bootstrap->size; rank++) {
        if (rank != bootstrap->rank &&
            (bootstrap->peers[rank].gone || (vote->silent_too && is_silent(bootstrap, rank))))
            vote->is_listed[rank] = true;
        if (vote->is_listed[rank])
            vote->lost[vote->count++] = rank;
    }
}

/* Of two equal sides, that with the lowest rank has it. */
static bool has_quorum(const struct vote *vote, struct rank_list *rivals)
{
    struct rank_list kept = {0};
    *rivals = (struct rank_list){0};
    for (int rank = 0; rank < vote->bootstrap->size; rank++) {
        const struct peer *peer = &vote->bootstrap->peers[rank];
        if (!vote->is_listed[rank])
            rank_list_add(&kept, rank);
        else if (peer->standing != VOTED_OUT && (!peer->parting || peer->may_continue || peer->accuses))
            rank_list_add(rivals, rank);
    }
    return kept.count > rivals->count || (kept.count == rivals->count && kept.first[0] < rivals->first[0]);
}

static tutti_status word_no_quorum(const struct vote *vote, const struct rank_list *rivals)
{
    char text[RANK_LIST_BYTES], stopped[BOOTSTRAP_STOPPED_BYTES];
    return fail(TUTTI_ERROR_PEER, "rank %d has no quorum among the survivors: %s may have carried on without it%s",
                vote->bootstrap->rank, word_ranks(rivals, text), bootstrap_word_stopped(vote->bootstrap, stopped));
}

/* Returns whether that lists a rank anew which is not gone. */
static bool commit(const struct vote *vote, enum standing standing)
{
    bool accuses = false;
    for (int i = 0; i < vote->count; i++) {
        struct peer *peer = &vote->bootstrap->peers[vote->lost[i]];
        accuses |= peer->standing == KEPT && !peer->parting;
        if (peer->standing < standing)
            peer->standing = standing;
    }
    return accuses;
}

/* True if some rank has decided. */
static bool adopt(struct vote *vote)
{
    for (int rank = 0; rank < vote->bootstrap->size; rank++) {
        const struct letter *ballot = ballot_of(vote, rank);
        if (ballot && ballot->head.round & DECIDED) {
            vote->count = (int)(ballot->bytes / sizeof(int));
            memcpy(vote->lost, ballot->body, ballot->bytes);
            return true;
        }
    }
    return false;
}

static tutti_status decide(const struct vote *vote, struct deadline deadline)
{
    commit(vote, VOTED_OUT);
    vote->bootstrap->agreements = vote->number;
    return cast(vote, true, deadline);
}

static struct rank_list list_dissent(const struct vote *vote)
{
    struct rank_list awaited = {0};
    for (int rank = 0; rank < vote->bootstrap->size; rank++) {
        const struct letter *ballot = ballot_of(vote, rank);
        if (!vote->is_listed[rank] && (!ballot || ballot->head.round != version_of(vote, false) ||
                                       memcmp(ballot->body, vote->lost, ballot->bytes) != 0))
            rank_list_add(&awaited, rank);
    }
    return awaited;
}

static tutti_status await_quorum(struct vote *vote, const struct rank_list *rivals, struct deadline patience)
{
    if (deadline_passed(patience))
        return word_no_quorum(vote, rivals);
    /* Without an end, which would be worded as a timeout. */
    return mail_wait(vote->bootstrap, rivals, deadline_after(UINT64_MAX, patience.abort), &vote->warned);
}

static tutti_status agree(struct vote *vote, struct deadline deadline)
{
    struct deadline patience = deadline_after(QUORUM_WITHIN, deadline.abort);
    tutti_status status = TUTTI_OK;
    for (int cast_count = -1; status == TUTTI_OK && (status = restart(vote)) == TUTTI_OK;) {
        if (adopt(vote))
            return decide(vote, deadline);
        merge_ballots(vote);
        widen(vote);
        struct rank_list rivals, awaited = list_dissent(vote);
        if (!has_quorum(vote, &rivals)) {
            status = await_quorum(vote, &rivals, patience);
            continue;
        }
        if (vote->count != cast_count) {
            cast_count = vote->count;
            commit(vote, LISTED);
            status = cast(vote, false, deadline);
        } else if (!awaited.count) {
            return decide(vote, deadline);
        } else if (!vote->silent_too && deadline_passed(deadline)) {
            vote->silent_too = true;
            deadline = deadline_after(deadline.end - deadline.start, deadline.abort);
        } else {
            status = mail_wait(vote->bootstrap, &awaited, deadline, &vote->warned);
        }
        patience = deadline_after(QUORUM_WITHIN, deadline.abort);
    }
    return status;
}

/* The caller may shrink by this list without an agreement, so the list binds this rank as a ballot does. */
static tutti_status list_alone(struct vote *vote, struct deadline deadline)
{
    tutti_status status = restart(vote);
    if (status != TUTTI_OK)
        return status;
    widen(vote);
    struct rank_list rivals;
    if (!has_quorum(vote, &rivals))
        return word_no_quorum(vote, &rivals);
    return rivals.count && commit(vote, LISTED) ? cast(vote, false, deadline) : TUTTI_OK;
}

/* An agreement that fails keeps its number, so a rank that tries again meets the others. */
static tutti_status run(struct vote vote, int *lost, int *count, struct deadline deadline)
{
    struct bootstrap *bootstrap = vote.bootstrap;
    *count = 0;
    tutti_status status = bootstrap_check_owner(bootstrap);
    if (status != TUTTI_OK)
        return status;
    vote.lost = lost;
    vote.is_listed = calloc((size_t)bootstrap->size, sizeof *vote.is_listed);
    if (!vote.is_listed)
        return fail_system("rank %d cannot allocate %d bytes to find who is lost", bootstrap->rank, bootstrap->size);
    pthread_mutex_lock(&bootstrap->lock);
    vote.number = bootstrap->agreements + 1;
    status = vote.waits ? agree(&vote, deadline) : list_alone(&vote, deadline);
    pthread_mutex_unlock(&bootstrap->lock);
    free(vote.is_listed);
    *count = status == TUTTI_OK ? vote.count : 0;
    return status;
}

tutti_status bootstrap_agree_lost(struct bootstrap *bootstrap, bool silent_too, int *lost, int *count,
                                  struct deadline deadline)
{
    return run((struct vote){bootstrap, .silent_too = silent_too, .waits = true}, lost, count, deadline);
}

tutti_status bootstrap_list_lost(struct bootstrap *bootstrap, bool silent_too, int *lost, int *count)
{
    return run((struct vote){bootstrap, .silent_too = silent_too}, lost, count, deadline_after(0, NULL));
}
