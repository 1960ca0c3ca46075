#include "health/watchdog.h"

#include <stddef.h>
#include <string.h>

#include "health/fault.h"
#include "proxy/dock.h"

#define CALL_AGAIN_AFTER SECOND
#define ANSWER_LASTS (3 * SECOND)

/* In ticks of the control. */
enum {
    SLOW_TICKS = 1,
    QUIET_TICKS = 4,  /* without a byte from the network, after which nothing more will come from a rank that is gone */
    OPEN_TICKS = 150, /* the same while its link is open: the network may be slow, or sending lost packets again */
    BROKEN_TICKS = 12 /* after which a link has not failed merely because its peer has left */
};

struct notice {
    enum { NOTICE_WAITING, NOTICE_ABSENT, NOTICE_DOOMED } kind;
    int32_t rank; /* that waits, is absent, or is to blame */
    uint64_t sequence, turn;
    struct signature signature;
};
static_assert(sizeof(struct notice) <= BOOTSTRAP_NOTICE_BYTES, "the control cannot carry a notice");

static uint64_t load(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static bool is_before(uint64_t sequence, uint64_t other)
{
    return (int64_t)(sequence - other) < 0;
}

static struct remote_words *words_of(const tutti_comm *comm)
{
    return (struct remote_words *)dock_view(comm->dock)->words_on_host;
}

static bool has_dock(const tutti_comm *comm)
{
    return atomic_load(&comm->made) && comm->dock;
}

/* The key leaves out the rank. */
static void spread(tutti_comm *comm, struct notice notice)
{
    unsigned char bytes[BOOTSTRAP_NOTICE_BYTES] = {0};
    uint64_t key = hash_mix(hash_mix(hash_mix(0, notice.kind), notice.sequence), notice.turn);
    key = hash_mix(hash_mix(key, notice.signature.what), notice.signature.count);
    bootstrap_spread(comm->bootstrap, key, memcpy(bytes, &notice, sizeof notice));
}

/* False if the kernels are in no collective, or have only half said which. */
static bool find_call(const tutti_comm *comm, struct fault *call)
{
    const struct remote_status *status = &words_of(comm)->status;
    const uint64_t begun = load(&status->begun);
    const struct signature posted = {load(&status->call.what), load(&status->call.count)};
    *call = (struct fault){.sequence = begun - 1,
                           .mine = {posted.what & ~(uint64_t)SIGNATURE_TAG, posted.count & ~(uint64_t)SIGNATURE_TAG}};
    return load(&status->finished) == call->sequence &&
           signature_compare(call->mine, call->sequence, posted) == SAME_CALL;
}

static bool is_same(struct signature a, struct signature b)
{
    return a.what == b.what && a.count == b.count;
}

static struct hearing *hearing_of(struct roll *roll, uint64_t sequence)
{
    struct hearing *hearing = &roll->hearings[sequence % 2];
    return hearing->count && hearing->sequence == sequence ? hearing : NULL;
}

/* ---- Verdicts ---- */

static void doom(struct roll *roll, uint64_t sequence, int culprit)
{
    if (roll->is_doomed && !is_before(sequence, roll->doomed))
        return;
    roll->is_doomed = true;
    roll->doomed = sequence;
    roll->culprit = culprit;
}

/* Only this thread writes a departure, and the culprit's may still be on its way. */
static void judge(tutti_comm *comm)
{
    struct roll *roll = &comm->roll;
    struct fault fault;
    if (!find_call(comm, &fault))
        return;
    const struct hearing *hearing = hearing_of(roll, fault.sequence);
    for (int i = 0; hearing && i < hearing->count && !fault.kind; i++)
        if (!is_same(hearing->signatures[i], fault.mine))
            fault =
                (struct fault){FAULT_MISMATCH, hearing->ranks[i], fault.sequence, fault.mine, hearing->signatures[i]};
    if (!fault.kind && roll->is_doomed && !is_before(fault.sequence, roll->doomed) &&
        comm->departures[roll->culprit].text) {
        fault.kind = FAULT_GONE;
        fault.peer = roll->culprit;
    }
    if (fault.kind)
        fault_report(comm, &fault);
}

/* ---- Hearing ---- */

/* Nobody ends a collective before all have begun it. So a rank that is gone has not ended one that this has yet to. */
static void answer_if_absent(tutti_comm *comm, uint64_t sequence, uint64_t turn)
{
    const struct roll *roll = &comm->roll;
    if (is_before(sequence, load(&words_of(comm)->status.begun)))
        return;
    spread(comm, (struct notice){NOTICE_ABSENT, comm->rank, sequence, .turn = turn});
    if (roll->departed)
        spread(comm, (struct notice){NOTICE_DOOMED, roll->first_departed, .sequence = sequence});
}

static void note_waiting(struct roll *roll, const struct notice *notice)
{
    struct hearing *hearing = &roll->hearings[notice->sequence % 2];
    if (!hearing->count || is_before(hearing->sequence, notice->sequence))
        *hearing = (struct hearing){.sequence = notice->sequence};
    if (hearing->sequence != notice->sequence)
        return;
    hearing->at = clock_now();
    hearing->turn = greatest(hearing->turn, notice->turn);
    if (hearing->count == 0 || (hearing->count == 1 && !is_same(hearing->signatures[0], notice->signature))) {
        hearing->signatures[hearing->count] = notice->signature;
        hearing->ranks[hearing->count++] = notice->rank;
    }
}

void roll_hear(void *user, uint64_t key, const void *bytes)
{
    (void)key;
    tutti_comm *comm = user;
    struct roll *roll = &comm->roll;
    struct notice notice;
    memcpy(&notice, bytes, sizeof notice);
    if (notice.rank < 0 || notice.rank >= comm->size)
        return;
    if (notice.kind == NOTICE_WAITING) {
        note_waiting(roll, &notice);
    } else if (notice.kind == NOTICE_DOOMED) {
        doom(roll, notice.sequence, notice.rank);
    } else {
        atomic_store(&roll->absentee, notice.sequence << 16 | (uint64_t)(notice.rank + 1));
        atomic_store(&roll->absent_at, clock_now());
    }
    if (!has_dock(comm))
        return;
    if (notice.kind == NOTICE_WAITING)
        answer_if_absent(comm, notice.sequence, notice.turn);
    judge(comm);
}

int roll_blame(const tutti_comm *comm, uint64_t sequence, int awaited)
{
    const uint64_t at = atomic_load(&comm->roll.absent_at), absentee = atomic_load(&comm->roll.absentee);
    const bool stands = at && clock_now() - at < ANSWER_LASTS && (uint32_t)(absentee >> 16) == (uint32_t)sequence;
    return stands ? (int)(absentee & 0xffff) - 1 : awaited;
}

/* ---- Ranks that are gone ---- */

void roll_note_departure(tutti_comm *comm, int rank)
{
    struct roll *roll = &comm->roll;
    roll->first_departed = roll->departed++ ? roll->first_departed : rank;
    roll->quiet_ticks = 0;
}

void roll_give_up(tutti_comm *comm)
{
    if (!has_dock(comm))
        return;
    spread(comm, (struct notice){NOTICE_DOOMED, comm->rank, .sequence = load(&words_of(comm)->status.finished)});
}

/* The news of a departure can overtake the rank's last data. That is worth waiting for unless the job has met a fault,
 * which would otherwise take as long again at each hop. A rank that has aborted may keep its link open. */
static int ticks_to_wait_for(tutti_comm *comm, int rank)
{
    const tutti_status failure = comm->departures[rank].failure;
    if (failure != TUTTI_OK)
        return failure == TUTTI_ERROR_ABORTED ? QUIET_TICKS : 0;
    const bool is_open = net_hears(dock_lock(comm->dock), rank);
    dock_unlock(comm->dock);
    return is_open ? OPEN_TICKS : QUIET_TICKS;
}

/* The store pairs with the load in note_if_gone(). */
static void see_off(tutti_comm *comm)
{
    struct roll *roll = &comm->roll;
    if (roll->published == roll->departed)
        return;
    doom(roll, load(&words_of(comm)->status.begun), roll->first_departed);
    const uint64_t moves = dock_drive(comm->dock);
    roll->quiet_ticks = moves == roll->moves ? roll->quiet_ticks + 1 : 0;
    roll->moves = moves;
    if (roll->quiet_ticks < QUIET_TICKS && roll->written_off == roll->departed)
        return;
    roll->published = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        if (!comm->departures[rank].text)
            continue;
        dock_write_off(comm->dock, rank);
        uint64_t *gone = &remote_peer_at(words_of(comm), rank)->gone;
        if (roll->quiet_ticks >= ticks_to_wait_for(comm, rank))
            __atomic_store_n(gone, 1, __ATOMIC_RELEASE);
        roll->published += (int)load(gone);
    }
    roll->written_off = roll->departed;
}

static void check_links(tutti_comm *comm)
{
    char cause[STATUS_TEXT_BYTES];
    const int peer = dock_failure(comm->dock, cause, sizeof cause);
    comm->roll.broken_ticks = peer < 0 ? 0 : comm->roll.broken_ticks + 1;
    if (comm->roll.broken_ticks == BROKEN_TICKS)
        fault_raise(comm, dock_failure_status(comm->dock, peer), cause);
}

/* ---- Slow launches ---- */

static void signal_peer(tutti_comm *comm, int peer, size_t field, uint64_t value)
{
    const struct remote_words *words = words_of(comm);
    const char *own = (const char *)remote_peer_at(words_of(comm), comm->rank);
    dock_signal(comm->dock, peer, remote_offset(words, (const uint64_t *)(own + field)), value);
}

static void call_roll(tutti_comm *comm, const struct fault *call)
{
    const struct hearing *hearing = hearing_of(&comm->roll, call->sequence);
    const bool is_due = !hearing || clock_now() - hearing->at > CALL_AGAIN_AFTER;
    if (is_due || (hearing->count == 1 && !is_same(hearing->signatures[0], call->mine)))
        spread(comm, (struct notice){NOTICE_WAITING, comm->rank, call->sequence, hearing ? hearing->turn + is_due : 0,
                                     call->mine});
}

/* The answer follows all that this rank has sent, so the peer that reads it knows that its message will not move. */
static void answer_peers(tutti_comm *comm, const struct fault *call)
{
    for (int peer = 0; peer < comm->size; peer++) {
        uint64_t mark = remote_mark(call->sequence);
        if (!__atomic_compare_exchange_n(&remote_peer_at(words_of(comm), peer)->asked, &mark, 0, false,
                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            continue;
        signal_peer(comm, peer, offsetof(struct remote_peer, notice.what), call->mine.what);
        signal_peer(comm, peer, offsetof(struct remote_peer, notice.count), call->mine.count);
        signal_peer(comm, peer, offsetof(struct remote_peer, answered), mark);
    }
}

/* A message is slow while others wait in the next collective. Is its peer one of them? */
static void ask_peers(tutti_comm *comm)
{
    const uint64_t next = load(&words_of(comm)->status.begun);
    for (int peer = 0; peer < comm->size && hearing_of(&comm->roll, next); peer++)
        if (__atomic_exchange_n(&remote_peer_at(words_of(comm), peer)->awaited, 0, __ATOMIC_RELAXED) ==
            remote_mark(next))
            signal_peer(comm, peer, offsetof(struct remote_peer, asked), remote_mark(next));
}

void roll_tick(tutti_comm *comm)
{
    struct roll *roll = &comm->roll;
    if (!has_dock(comm))
        return;
    const struct remote_status *status = &words_of(comm)->status;
    const uint64_t launch = load(&status->started);
    roll->slow_ticks = launch == roll->launch && launch != load(&status->ended) ? roll->slow_ticks + 1 : 0;
    roll->launch = launch;
    see_off(comm);
    if (atomic_load(&comm->status) != TUTTI_OK) {
        if (load(&comm->watch->fault.kind))
            dock_expect_nothing(comm->dock);
        return;
    }
    check_links(comm);
    struct fault call;
    if (roll->slow_ticks >= SLOW_TICKS && find_call(comm, &call)) {
        call_roll(comm, &call);
        answer_peers(comm, &call);
    } else if (roll->slow_ticks >= SLOW_TICKS) {
        ask_peers(comm);
    }
    judge(comm);
}
