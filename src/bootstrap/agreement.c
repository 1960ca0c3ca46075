#include "bootstrap/agreement.h"

#include <stdlib.h>

#include "base/error.h"

/* A vote may list a dead rank before this rank has the proof. */
#define QUORUM_WITHIN (2 * SECOND)

/* A rank's votes grow in the order of their versions: by the agreement, by being a decision, by their count. */
#define DECIDED (UINT64_C(1) << 31)

struct vote {
    struct sock_message head;
    int lost[]; /* in order */
};

struct voter {
    struct vote *votes[2]; /* its latest, by the agreement's parity */
    bool accuses;          /* some vote of its has listed this rank */
    bool was_listed;       /* in a vote of this rank's, or by a decision; for good */
    bool voted_out;        /* by a decision */
};

struct agreement {
    struct session *session;
    struct local_peers *local;
    struct tcp_links *links;
    struct message_store *messages;
    struct membership *membership;
    uint64_t decisions;
    int members; /* the first so many ranks have grown it; or 0 */
    struct voter voters[];
};

/* This rank's part in one agreement. */
struct proposal {
    struct agreement *agreement;
    const struct session *session;
    uint64_t number;  /* of the agreement */
    bool *is_listed;  /* for each rank; the voters' `was_listed` follows once there is a quorum */
    int *lost, count; /* the same, in order */
    bool silent_too, waits;
};

struct agreement *agreement_create(struct session *session, struct local_peers *local, struct tcp_links *links,
                                   struct message_store *messages, struct membership *membership)
{
    struct agreement *agreement = calloc(1, sizeof *agreement + (size_t)session->size * sizeof(struct voter));
    if (agreement)
        *agreement = (struct agreement){session, local, links, messages, membership, .decisions = 0};
    return agreement;
}

void agreement_destroy(struct agreement *agreement)
{
    for (int rank = 0; agreement && rank < agreement->session->size; rank++) {
        free(agreement->voters[rank].votes[0]);
        free(agreement->voters[rank].votes[1]);
    }
    free(agreement);
}

void agreement_note_growth(struct agreement *agreement, int members)
{
    agreement->members = members;
}

static bool is_silent(const struct session *session, int rank)
{
    return !session_has_departed(session, rank) && session_health(session, rank) != BOOTSTRAP_RUNNING;
}

bool agreement_has_accused(const struct agreement *agreement)
{
    for (int rank = 0; rank < agreement->session->size; rank++)
        if (!session_has_proof(agreement->session, rank) && agreement->voters[rank].was_listed)
            return true;
    return false;
}

/* ---- Votes ---- */

static uint64_t version_of(const struct proposal *proposal, bool decided)
{
    return proposal->number << 32 | (decided ? DECIDED : 0) | (uint64_t)proposal->count;
}

static size_t count_of(const struct vote *vote)
{
    return vote->head.value & (DECIDED - 1);
}

static bool is_sound(const struct session *session, struct sock_message head, const int *lost)
{
    const size_t count = head.value & (DECIDED - 1);
    bool sound = head.number < (uint32_t)session->size && head.bytes == count * sizeof *lost;
    for (size_t i = 0; i < count && sound; i++)
        sound = lost[i] > (i ? lost[i - 1] : -1) && lost[i] < session->size;
    return sound;
}

static void note_vote(struct agreement *agreement, struct sock_message head, const int *lost)
{
    struct session *session = agreement->session;
    struct voter *voter = &agreement->voters[head.number];
    /* No rank is two agreements ahead of one that it has not voted out. */
    struct vote **kept = &voter->votes[head.value >> 32 & 1];
    if (*kept && (*kept)->head.value >= head.value)
        return;
    struct vote *vote = realloc(*kept, sizeof *vote + head.bytes);
    session->dropped_message |= !vote;
    if (!vote)
        return;
    *kept = vote;
    vote->head = head;
    memcpy(vote->lost, lost, head.bytes);
    for (size_t i = 0; i < count_of(vote); i++)
        voter->accuses |= lost[i] == session->rank;
    links_gossip(agreement->links, head, lost, true);
    pthread_cond_broadcast(&session->changed);
}

void agreement_receive(struct agreement *agreement, const struct sock_message *message)
{
    if (is_sound(agreement->session, *message, message_body(message)))
        note_vote(agreement, *message, message_body(message));
}

void agreement_replay(const struct agreement *agreement, struct tcp_link *link)
{
    for (const struct voter *voter = agreement->voters; voter < agreement->voters + agreement->session->size; voter++)
        for (int i = 0; i < 2; i++)
            if (voter->votes[i])
                link_put(link, voter->votes[i]->head, voter->votes[i]->lost);
}

/* It drops the lock for a while. Those that are lost get one try, in case they wake. Across hosts votes are gossip; but
 * the gossip of this rank's exit must not overtake its decision, nor what it holds of the lost, so those also go
 * straight to the ranks of this host. */
static tutti_status cast(const struct proposal *proposal, bool decided, struct deadline deadline)
{
    struct agreement *agreement = proposal->agreement;
    struct session *session = agreement->session;
    const struct sock_message head = {MESSAGE_VOTE, (uint32_t)session->rank, version_of(proposal, decided),
                                      (size_t)proposal->count * sizeof(int)};
    /* Across hosts this vote may never reach a rank that it lists, though the proof of this rank's exit does. */
    if (session->spans_hosts && !decided && agreement_has_accused(agreement))
        membership_announce_shrink(agreement->membership);
    note_vote(agreement, head, proposal->lost);
    links_flush(agreement->links);
    if (head.bytes > BOOTSTRAP_MAX_BYTES)
        return session->spans_hosts
                   ? TUTTI_OK
                   : fail(TUTTI_ERROR_UNSUPPORTED, "ranks of one host cannot agree on %d lost ranks", proposal->count);
    for (int rank = 0; rank < session->size; rank++) {
        if (rank == session->rank || !session_is_local(session, rank) ||
            (session->spans_hosts && !decided && !proposal->is_listed[rank]))
            continue;
        const bool is_needed = !proposal->is_listed[rank] && !session->spans_hosts && proposal->waits;
        const enum sock_result result = local_peers_send(agreement->local, rank, head, proposal->lost, -1,
                                                         is_needed ? deadline : deadline_after(0, NULL));
        if (is_needed && result != SOCK_OK && result != SOCK_CLOSED)
            return messages_report_unsent(session, rank, result, deadline);
    }
    return TUTTI_OK;
}

/* ---- One agreement ---- */

/* NULL if that rank has cast none in this agreement, or is listed. */
static const struct vote *vote_of(const struct proposal *proposal, int rank)
{
    const struct vote *vote = proposal->agreement->voters[rank].votes[proposal->number & 1];
    return vote && vote->head.value >> 32 == proposal->number && !proposal->is_listed[rank] ? vote : NULL;
}

/* Goes back to what this rank has committed itself to. Fails if a rank that it keeps has listed it. */
static tutti_status restart(struct proposal *proposal)
{
    for (int rank = 0; rank < proposal->session->size; rank++) {
        const struct voter *voter = &proposal->agreement->voters[rank];
        proposal->is_listed[rank] = voter->was_listed;
        if (voter->accuses && !voter->was_listed)
            return fail(TUTTI_ERROR_PEER, "rank %d did not answer for too long, so rank %d counts it as lost",
                        proposal->session->rank, rank);
    }
    return TUTTI_OK;
}

static void merge_votes(struct proposal *proposal)
{
    for (int rank = 0; rank < proposal->session->size; rank++) {
        const struct vote *vote = vote_of(proposal, rank);
        for (size_t i = 0; vote && i < count_of(vote); i++)
            proposal->is_listed[vote->lost[i]] = true;
    }
}

/* Adds what this rank knows, and writes the list. */
static void widen(struct proposal *proposal)
{
    const struct session *session = proposal->session;
    proposal->count = 0;
    for (int rank = 0; rank < session->size; rank++) {
        if (rank != session->rank && (session->ranks[rank].gone || (proposal->silent_too && is_silent(session, rank))))
            proposal->is_listed[rank] = true;
        if (proposal->is_listed[rank])
            proposal->lost[proposal->count++] = rank;
    }
}

/* Among the ranks below `end`. Of two equal sides, that with the lowest rank has it. */
static bool has_quorum_among(const struct proposal *proposal, int end, struct rank_list *rivals)
{
    const struct agreement *agreement = proposal->agreement;
    const struct session *session = proposal->session;
    struct rank_list kept = {0};
    *rivals = (struct rank_list){0};
    for (int rank = 0; rank < end; rank++) {
        if (!proposal->is_listed[rank])
            rank_list_add(&kept, rank);
        else if (!agreement->voters[rank].voted_out &&
                 (!session_has_proof(session, rank) || session->ranks[rank].may_continue ||
                  agreement->voters[rank].accuses))
            rank_list_add(rivals, rank);
    }
    return !rivals->count || kept.count > rivals->count ||
           (kept.count == rivals->count && kept.first[0] < rivals->first[0]);
}

static bool has_quorum(const struct proposal *proposal, struct rank_list *rivals)
{
    return has_quorum_among(proposal, proposal->agreement->members, rivals) &&
           has_quorum_among(proposal, proposal->session->size, rivals);
}

static tutti_status report_no_quorum(const struct session *session, const struct rank_list *rivals)
{
    char text[RANK_LIST_BYTES], silent[BOOTSTRAP_STOPPED_BYTES];
    return fail(TUTTI_ERROR_PEER, "rank %d has no quorum among the survivors: %s may have carried on without it%s",
                session->rank, text_ranks(rivals, text), session_describe_silent(session, silent));
}

/* Returns whether that lists a rank anew with no proof of its departure. */
static bool commit(const struct proposal *proposal, bool decided)
{
    struct agreement *agreement = proposal->agreement;
    bool accuses = false;
    for (int i = 0; i < proposal->count; i++) {
        const int rank = proposal->lost[i];
        accuses |= !agreement->voters[rank].was_listed && !session_has_proof(proposal->session, rank);
        agreement->voters[rank].was_listed = true;
        agreement->voters[rank].voted_out |= decided;
    }
    return accuses;
}

/* True if some rank has decided. */
static bool adopt(struct proposal *proposal)
{
    for (int rank = 0; rank < proposal->session->size; rank++) {
        const struct vote *vote = vote_of(proposal, rank);
        if (vote && vote->head.value & DECIDED) {
            proposal->count = (int)count_of(vote);
            memcpy(proposal->lost, vote->lost, vote->head.bytes);
            return true;
        }
    }
    return false;
}

static tutti_status decide(const struct proposal *proposal, struct deadline deadline)
{
    commit(proposal, true);
    proposal->agreement->decisions = proposal->number;
    return cast(proposal, true, deadline);
}

static struct rank_list list_dissent(const struct proposal *proposal)
{
    struct rank_list awaited = {0};
    for (int rank = 0; rank < proposal->session->size; rank++) {
        const struct vote *vote = vote_of(proposal, rank);
        if (!proposal->is_listed[rank] && (!vote || vote->head.value != version_of(proposal, false) ||
                                           memcmp(vote->lost, proposal->lost, vote->head.bytes) != 0))
            rank_list_add(&awaited, rank);
    }
    return awaited;
}

static tutti_status agree(struct proposal *proposal, struct deadline deadline)
{
    struct message_store *messages = proposal->agreement->messages;
    bool warned = false;
    struct deadline quorum_deadline = deadline_after(QUORUM_WITHIN, deadline.abort);
    tutti_status status = TUTTI_OK;
    for (int cast_count = -1; status == TUTTI_OK && (status = restart(proposal)) == TUTTI_OK;) {
        if (adopt(proposal))
            return decide(proposal, deadline);
        merge_votes(proposal);
        widen(proposal);
        struct rank_list rivals, awaited = list_dissent(proposal);
        if (!has_quorum(proposal, &rivals)) {
            if (deadline_passed(quorum_deadline))
                return report_no_quorum(proposal->session, &rivals);
            /* Without an end, which would be reported as a timeout. */
            status = messages_wait(messages, &rivals, deadline_after(UINT64_MAX, deadline.abort), &warned);
            continue;
        }
        if (proposal->count != cast_count) {
            cast_count = proposal->count;
            commit(proposal, false);
            status = cast(proposal, false, deadline);
        } else if (!awaited.count) {
            return decide(proposal, deadline);
        } else if (!proposal->silent_too && deadline_passed(deadline)) {
            proposal->silent_too = true;
            deadline = deadline_after(deadline.end - deadline.start, deadline.abort);
        } else {
            status = messages_wait(messages, &awaited, deadline, &warned);
        }
        quorum_deadline = deadline_after(QUORUM_WITHIN, deadline.abort);
    }
    return status;
}

/* The caller may shrink by this list without an agreement, so the list binds this rank as a vote does. */
static tutti_status list_alone(struct proposal *proposal, struct deadline deadline)
{
    tutti_status status = restart(proposal);
    if (status != TUTTI_OK)
        return status;
    widen(proposal);
    struct rank_list rivals;
    if (!has_quorum(proposal, &rivals))
        return report_no_quorum(proposal->session, &rivals);
    return rivals.count && commit(proposal, false) ? cast(proposal, false, deadline) : TUTTI_OK;
}

/* An agreement that fails keeps its number, so a rank that tries again meets the others. */
tutti_status agreement_run(struct agreement *agreement, bool waits, bool silent_too, int *lost, int *count,
                           struct deadline deadline)
{
    const struct session *session = agreement->session;
    struct proposal proposal = {agreement, session, agreement->decisions + 1, .silent_too = silent_too, .waits = waits};
    proposal.lost = lost;
    proposal.is_listed = calloc((size_t)session->size, sizeof *proposal.is_listed);
    if (!proposal.is_listed)
        return fail_system("rank %d cannot allocate %d bytes to find who is lost", session->rank, session->size);
    const tutti_status status = waits ? agree(&proposal, deadline) : list_alone(&proposal, deadline);
    free(proposal.is_listed);
    *count = status == TUTTI_OK ? proposal.count : 0;
    return status;
}
