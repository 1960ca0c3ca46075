/* The survivors' agreement on who is lost. It needs no particular rank, and bears further deaths while it runs.
 *
 * Each rank tells all others its ballot: the set that it holds lost. That only grows, by what the rank finds and by the
 * ballots of those outside the set. A rank decides when all outside its set have cast that very set, or when one of
 * them has decided; it then casts no more. So of two ranks that decide differently, one has voted the other out: a
 * larger set would need a ballot from the rank that has stopped casting.
 *
 * That can happen only where both sides of a cut network carry on. So the smaller side does not decide. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "control/state.h"

enum standing { KEPT, LOST, CUT_OFF };

struct vote {
    struct control *control;
    uint64_t number; /* of the agreement */
    unsigned char *standings;
    int *lost, count; /* in order */
    bool silent_too, warned;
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

static bool is_sound(const struct control *control, const struct letter *ballot)
{
    size_t count = ballot->head.round & (DECIDED - 1);
    bool sound = ballot->bytes == count * sizeof(int);
    for (size_t i = 0; i < count && sound; i++)
        sound = listed(ballot, i) > (i ? listed(ballot, i - 1) : -1) && listed(ballot, i) < control->size;
    return sound;
}

void ballot_note(struct control *control, int rank, uint64_t version, const void *body, size_t bytes)
{
    /* No rank is two agreements ahead of one that it has not voted out. */
    struct letter **kept = &control->peers[rank].ballots[version >> 32 & 1];
    if (*kept && (*kept)->head.round >= version)
        return;
    struct letter *ballot = letter_create(&(struct letter_head){.round = version}, rank, body, bytes, -1);
    if (!ballot) {
        control->deaf_error = ENOMEM;
    } else if (!is_sound(control, ballot)) {
        letter_free(ballot);
    } else {
        letter_free(*kept);
        *kept = ballot;
        news_publish(control, frame_of(ballot), ballot->body, true);
        pthread_cond_broadcast(&control->news);
    }
}

void ballot_repeat(struct control *control, int rank, struct link *link)
{
    for (int i = 0; i < 2; i++) {
        const struct letter *ballot = control->peers[rank].ballots[i];
        if (ballot)
            link_put(control, link, frame_of(ballot), ballot->body, true);
    }
}

/* With the lock, which it drops for a while. Those that are lost get one try, in case they wake. Across hosts ballots
 * are news; but a rank may leave once it has decided, so a decision also takes the way that its goodbye will. */
static tutti_status cast(const struct vote *vote, bool decided, struct deadline deadline)
{
    struct control *control = vote->control;
    struct letter_head head = {.kind = LETTER_BALLOT, .round = version_of(vote, decided)};
    size_t bytes = (size_t)vote->count * sizeof(int);
    ballot_note(control, control->rank, head.round, vote->lost, bytes);
    links_flush(control);
    if (control->tcp_door && (!decided || bytes > CONTROL_MAX_MAIL))
        return TUTTI_OK;
    if (bytes > CONTROL_MAX_MAIL)
        return fail(TUTTI_ERROR_UNSUPPORTED, "ranks of one host cannot agree on %d lost ranks", vote->count);
    pthread_mutex_unlock(&control->lock);
    tutti_status status = TUTTI_OK;
    for (int rank = 0; rank < control->size && status == TUTTI_OK; rank++) {
        if (rank == control->rank || !is_local(control, rank))
            continue;
        bool is_needed = vote->standings[rank] == KEPT && !control->tcp_door;
        enum sock_result result =
            mail_post(control, rank, head, vote->lost, bytes, -1, is_needed ? deadline : deadline_after(0, NULL));
        if (is_needed && result != SOCK_OK && result != SOCK_CLOSED)
            status = mail_post_failed(control, rank, result, deadline);
    }
    pthread_mutex_lock(&control->lock);
    return status;
}

static const struct letter *ballot_of(const struct vote *vote, int rank)
{
    const struct letter *ballot = vote->control->peers[rank].ballots[vote->number & 1];
    return ballot && ballot->head.round >> 32 == vote->number && vote->standings[rank] == KEPT ? ballot : NULL;
}

static bool is_lost(const struct control *control, int rank, bool silent_too)
{
    return control->peers[rank].gone || control->peers[rank].voted_out ||
           (silent_too && control_health(control, rank) != CONTROL_RUNNING);
}

static void vote_out(struct vote *vote, int rank)
{
    bool is_cut_off =
        !vote->control->peers[rank].voted_out && vote->control->peers[rank].health % HEALTHS == CONTROL_UNREACHABLE;
    if (vote->standings[rank] == KEPT)
        vote->standings[rank] = is_cut_off ? CUT_OFF : LOST;
}

/* Takes in the others' ballots and what this rank knows. Returns a rank that has voted this one out, or -1. */
static int widen(struct vote *vote)
{
    struct control *control = vote->control;
    for (int rank = 0; rank < control->size; rank++) {
        const struct letter *ballot = ballot_of(vote, rank);
        for (size_t i = 0; ballot && i < ballot->bytes / sizeof(int); i++) {
            if (listed(ballot, i) == control->rank)
                return rank;
            vote_out(vote, listed(ballot, i));
        }
    }
    vote->count = 0;
    for (int rank = 0; rank < control->size; rank++) {
        if (rank != control->rank && is_lost(control, rank, vote->silent_too))
            vote_out(vote, rank);
        if (vote->standings[rank] != KEPT)
            vote->lost[vote->count++] = rank;
    }
    return -1;
}

/* True if some rank has decided, on a set that leaves this one in. */
static bool adopt(struct vote *vote)
{
    for (int rank = 0; rank < vote->control->size; rank++) {
        const struct letter *ballot = ballot_of(vote, rank);
        bool serves = ballot && ballot->head.round & DECIDED;
        for (size_t i = 0; serves && i < ballot->bytes / sizeof(int); i++)
            serves = listed(ballot, i) != vote->control->rank;
        if (serves) {
            vote->count = (int)(ballot->bytes / sizeof(int));
            memcpy(vote->lost, ballot->body, ballot->bytes);
            return true;
        }
    }
    return false;
}

static struct rank_list list_dissent(const struct vote *vote)
{
    struct rank_list awaited = {0};
    for (int rank = 0; rank < vote->control->size; rank++) {
        const struct letter *ballot = ballot_of(vote, rank);
        if (vote->standings[rank] == KEPT && (!ballot || ballot->head.round != version_of(vote, false) ||
                                              memcmp(ballot->body, vote->lost, ballot->bytes) != 0))
            rank_list_add(&awaited, rank);
    }
    return awaited;
}

/* Of two equal sides, that with the lowest rank carries on. */
static tutti_status check_majority(const struct vote *vote)
{
    struct rank_list kept = {0}, cut_off = {0};
    for (int rank = 0; rank < vote->control->size; rank++)
        if (vote->standings[rank] != LOST)
            rank_list_add(vote->standings[rank] == KEPT ? &kept : &cut_off, rank);
    if (kept.count > cut_off.count || (kept.count == cut_off.count && kept.first[0] < cut_off.first[0]))
        return TUTTI_OK;
    char text[RANK_LIST_BYTES];
    return fail(TUTTI_ERROR_PEER,
                "rank %d is on the smaller side of a cut network, and %s may be carrying on without it",
                vote->control->rank, word_ranks(&cut_off, text));
}

static tutti_status run(struct vote *vote, struct deadline deadline)
{
    struct control *control = vote->control;
    for (int cast_count = -1;;) {
        if (adopt(vote))
            return cast(vote, true, deadline);
        int accuser = widen(vote);
        if (accuser >= 0)
            return fail(TUTTI_ERROR_PEER, "rank %d did not answer for too long, so rank %d counts it as lost",
                        control->rank, accuser);
        tutti_status status = TUTTI_OK;
        struct rank_list awaited = list_dissent(vote);
        if (vote->count != cast_count) {
            cast_count = vote->count;
            status = cast(vote, false, deadline);
        } else if (!awaited.count) {
            return (status = check_majority(vote)) == TUTTI_OK ? cast(vote, true, deadline) : status;
        } else if (!vote->silent_too && deadline_passed(deadline)) {
            vote->silent_too = true;
            deadline = deadline_after(deadline.end - deadline.start, deadline.abort);
        } else {
            status = mail_wait(control, &awaited, deadline, &vote->warned);
        }
        if (status != TUTTI_OK)
            return status;
    }
}

tutti_status control_agree_lost(struct control *control, bool silent_too, int *lost, int *count,
                                struct deadline deadline)
{
    tutti_status status = control_check_owner(control);
    if (status != TUTTI_OK)
        return status;
    struct vote vote = {control, .standings = calloc((size_t)control->size, 1), .silent_too = silent_too};
    if (!vote.standings)
        return fail_system("rank %d cannot allocate %d bytes to agree on who is lost", control->rank, control->size);
    vote.lost = lost;
    pthread_mutex_lock(&control->lock);
    vote.number = ++control->agreements;
    status = run(&vote, deadline);
    for (int i = 0; i < vote.count && status == TUTTI_OK; i++)
        control->peers[lost[i]].voted_out = true;
    pthread_mutex_unlock(&control->lock);
    free(vote.standings);
    *count = status == TUTTI_OK ? vote.count : 0;
    return status;
}

int control_list_lost(struct control *control, bool silent_too, int *lost)
{
    int count = 0;
    pthread_mutex_lock(&control->lock);
    for (int rank = 0; rank < control->size; rank++)
        if (rank != control->rank && is_lost(control, rank, silent_too))
            lost[count++] = rank;
    pthread_mutex_unlock(&control->lock);
    return count;
}
