#include "health/watchdog.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "health/diagnosis.h"
#include "plan/plan.h"
#include "proxy/remote_port.h"

#define ANNOUNCE_AGAIN_AFTER SECOND
#define ANSWER_LASTS (3 * SECOND)
#define REPORTS_WITHIN SECOND /* a long wait that goes on reports at every tick */

/* In ticks of the bootstrap. */
enum {
    SLOW_TICKS = 1,
    QUIET_TICKS = 4,  /* without a byte from the network, after which nothing more will come from a rank that is gone */
    OPEN_TICKS = 150, /* the same while its link is open: the network may be slow, or sending lost packets again */
    BROKEN_TICKS = 12 /* after which a link has not failed merely because its peer has left */
};

struct notice {
    enum { NOTICE_WAITING, NOTICE_ABSENT, NOTICE_FAILED } kind;
    int32_t rank; /* that waits, is absent, or is to blame */
    uint64_t sequence, turn;
    struct signature signature;
};
static_assert(sizeof(struct notice) <= BOOTSTRAP_NOTICE_BYTES, "the bootstrap cannot carry a notice");

/* It is the bootstrap thread's, but for `info` and the atomics. */
struct watchdog {
    const struct rank_info *info;

    /* The slow ranks' notices of the latest two collectives, by their parity. */
    struct comparison {
        uint64_t sequence;
        uint64_t at, turn; /* of the latest notice */
        int count;         /* of different signatures */
        struct signature signatures[2];
        int ranks[2];
    } comparisons[2];
    atomic_uint_fast64_t absentee;  /* sequence << 16 | rank + 1 */
    atomic_uint_fast64_t absent_at; /* stored after it; pairs with the load in watchdog_blame() */

    int departed, first_departed; /* how many ranks will write no more */
    int written_off, published;   /* how many of them the port has been told of, and the kernels */
    bool has_failed_call;
    uint64_t failed_call; /* the first collective that cannot end */
    int culprit;

    uint64_t launch, moves; /* as they were at the last tick */
    int slow_ticks, quiet_ticks, broken_ticks;
    char link_failure[STATUS_TEXT_BYTES];

    _Atomic uint64_t late_at, warned_at; /* when a long wait was last reported, and last warned of; or 0 */
    uint64_t silent_since;               /* since when some peer has been, during such a wait; or 0 */
};

struct watchdog *watchdog_create(const struct rank_info *info)
{
    struct watchdog *watchdog = calloc(1, sizeof *watchdog);
    if (watchdog)
        watchdog->info = info;
    return watchdog;
}

/* Pairs with the kernels' stores of their progress in kernels/prims/remote.h. */
static uint64_t load(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static bool is_before(uint64_t sequence, uint64_t other)
{
    return (int64_t)(sequence - other) < 0;
}

static struct remote_words *words_of(const struct watchdog *watchdog)
{
    return remote_port_view(watchdog->info->remote_port)->words_on_host;
}

static bool has_port(const struct watchdog *watchdog)
{
    return atomic_load(&watchdog->info->ready) && watchdog->info->remote_port;
}

/* The key leaves out the rank. */
static void broadcast(const struct watchdog *watchdog, struct notice notice)
{
    unsigned char bytes[BOOTSTRAP_NOTICE_BYTES] = {0};
    uint64_t key = hash_mix(hash_mix(hash_mix(0, notice.kind), notice.sequence), notice.turn);
    key = hash_mix(hash_mix(key, notice.signature.what), notice.signature.count);
    bootstrap_spread(watchdog->info->bootstrap, key, memcpy(bytes, &notice, sizeof notice));
}

/* False if the kernels are in no collective, or have only half said which. */
static bool find_call(const struct watchdog *watchdog, struct fault *call)
{
    const struct remote_status *status = &words_of(watchdog)->status;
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

static struct comparison *comparison_of(struct watchdog *watchdog, uint64_t sequence)
{
    struct comparison *comparison = &watchdog->comparisons[sequence % 2];
    return comparison->count && comparison->sequence == sequence ? comparison : NULL;
}

/* ---- Calls that cannot end ---- */

static void mark_failed(struct watchdog *watchdog, uint64_t sequence, int culprit)
{
    if (watchdog->has_failed_call && !is_before(sequence, watchdog->failed_call))
        return;
    watchdog->has_failed_call = true;
    watchdog->failed_call = sequence;
    watchdog->culprit = culprit;
}

/* Whether the present collective cannot end. The culprit's departure may not be known yet. */
static bool find_fault(struct watchdog *watchdog, struct fault_record *record)
{
    struct fault fault;
    if (!find_call(watchdog, &fault))
        return false;
    const struct comparison *comparison = comparison_of(watchdog, fault.sequence);
    for (int i = 0; comparison && i < comparison->count && !fault.kind; i++)
        if (!is_same(comparison->signatures[i], fault.mine))
            fault = (struct fault){FAULT_MISMATCH, comparison->ranks[i], fault.sequence, fault.mine,
                                   comparison->signatures[i]};
    if (!fault.kind && watchdog->has_failed_call && !is_before(fault.sequence, watchdog->failed_call) &&
        has_departed(watchdog->info, watchdog->culprit)) {
        fault.kind = FAULT_GONE;
        fault.peer = watchdog->culprit;
    }
    *record = (struct fault_record){.wait = fault};
    return fault.kind != FAULT_NONE;
}

/* ---- The peers' notices ---- */

/* Nobody ends a collective before all have begun it. So a rank that is gone has not ended one that this has yet to. */
static void answer_if_absent(struct watchdog *watchdog, uint64_t sequence, uint64_t turn)
{
    if (is_before(sequence, load(&words_of(watchdog)->status.begun)))
        return;
    broadcast(watchdog, (struct notice){NOTICE_ABSENT, watchdog->info->rank, sequence, .turn = turn});
    if (watchdog->departed)
        broadcast(watchdog, (struct notice){NOTICE_FAILED, watchdog->first_departed, .sequence = sequence});
}

static void note_waiting(struct watchdog *watchdog, const struct notice *notice)
{
    struct comparison *comparison = &watchdog->comparisons[notice->sequence % 2];
    if (!comparison->count || is_before(comparison->sequence, notice->sequence))
        *comparison = (struct comparison){.sequence = notice->sequence};
    if (comparison->sequence != notice->sequence)
        return;
    comparison->at = clock_now();
    comparison->turn = greatest(comparison->turn, notice->turn);
    if (comparison->count == 0 || (comparison->count == 1 && !is_same(comparison->signatures[0], notice->signature))) {
        comparison->signatures[comparison->count] = notice->signature;
        comparison->ranks[comparison->count++] = notice->rank;
    }
}

bool watchdog_note_broadcast(struct watchdog *watchdog, const void *bytes, struct fault_record *fault)
{
    struct notice notice;
    memcpy(&notice, bytes, sizeof notice);
    if (notice.rank < 0 || notice.rank >= watchdog->info->size)
        return false;
    if (notice.kind == NOTICE_WAITING) {
        note_waiting(watchdog, &notice);
    } else if (notice.kind == NOTICE_FAILED) {
        mark_failed(watchdog, notice.sequence, notice.rank);
    } else {
        atomic_store(&watchdog->absentee, notice.sequence << 16 | (uint64_t)(notice.rank + 1));
        atomic_store(&watchdog->absent_at, clock_now());
    }
    if (!has_port(watchdog))
        return false;
    if (notice.kind == NOTICE_WAITING)
        answer_if_absent(watchdog, notice.sequence, notice.turn);
    return find_fault(watchdog, fault);
}

int watchdog_blame(const struct watchdog *watchdog, int collective, uint64_t sequence, int awaited)
{
    const uint64_t at = atomic_load(&watchdog->absent_at), absentee = atomic_load(&watchdog->absentee);
    const bool stands = at && clock_now() - at < ANSWER_LASTS && (uint32_t)(absentee >> 16) == (uint32_t)sequence;
    const int absent = (int)(absentee & 0xffff) - 1;
    return stands && !collective_is_p2p(collective) && absent != watchdog->info->rank ? absent : awaited;
}

/* ---- Ranks that are gone ---- */

void watchdog_note_departure(struct watchdog *watchdog, int rank)
{
    watchdog->first_departed = watchdog->departed++ ? watchdog->first_departed : rank;
    watchdog->quiet_ticks = 0;
}

void watchdog_give_up(const struct watchdog *watchdog)
{
    if (!has_port(watchdog))
        return;
    broadcast(watchdog, (struct notice){NOTICE_FAILED, watchdog->info->rank,
                                        .sequence = load(&words_of(watchdog)->status.finished)});
}

/* The notice of a departure can overtake the rank's last data. That is worth waiting for unless the job has met a
 * fault, which would otherwise take as long again at each hop. A rank that has aborted may keep its link open. */
static int ticks_to_wait_for(struct watchdog *watchdog, int rank)
{
    const tutti_status failure = atomic_load(&watchdog->info->departures[rank].failure);
    if (failure != TUTTI_OK)
        return failure == TUTTI_ERROR_ABORTED ? QUIET_TICKS : 0;
    const bool is_open = net_is_receiving_from(remote_port_lock_net(watchdog->info->remote_port), rank);
    remote_port_unlock_net(watchdog->info->remote_port);
    return is_open ? OPEN_TICKS : QUIET_TICKS;
}

/* The store pairs with the load in note_if_gone(). */
static void publish_departures(struct watchdog *watchdog)
{
    if (watchdog->published == watchdog->departed)
        return;
    mark_failed(watchdog, load(&words_of(watchdog)->status.begun), watchdog->first_departed);
    const uint64_t moves = remote_port_progress(watchdog->info->remote_port);
    watchdog->quiet_ticks = moves == watchdog->moves ? watchdog->quiet_ticks + 1 : 0;
    watchdog->moves = moves;
    if (watchdog->quiet_ticks < QUIET_TICKS && watchdog->written_off == watchdog->departed)
        return;
    watchdog->published = 0;
    for (int rank = 0; rank < watchdog->info->size; rank++) {
        if (!has_departed(watchdog->info, rank))
            continue;
        remote_port_give_up(watchdog->info->remote_port, rank);
        uint64_t *gone = &remote_peer_at(words_of(watchdog), rank)->gone;
        if (watchdog->quiet_ticks >= ticks_to_wait_for(watchdog, rank))
            __atomic_store_n(gone, 1, __ATOMIC_RELEASE);
        watchdog->published += (int)load(gone);
    }
    watchdog->written_off = watchdog->departed;
}

static bool find_broken_link(struct watchdog *watchdog, struct fault_record *fault)
{
    char *cause = watchdog->link_failure;
    const tutti_status status = remote_port_failure(watchdog->info->remote_port, cause, sizeof watchdog->link_failure);
    *fault = (struct fault_record){.status = status, .cause = cause};
    watchdog->broken_ticks = status == TUTTI_OK ? 0 : watchdog->broken_ticks + 1;
    return watchdog->broken_ticks == BROKEN_TICKS;
}

/* ---- Slow launches ---- */

static void signal_peer(struct watchdog *watchdog, int peer, size_t field, uint64_t value)
{
    const struct remote_words *words = words_of(watchdog);
    const char *own = (const char *)remote_peer_at(words_of(watchdog), watchdog->info->rank);
    remote_port_signal(watchdog->info->remote_port, peer, remote_offset(words, (const uint64_t *)(own + field)), value);
}

static void announce_slow_call(struct watchdog *watchdog, const struct fault *call)
{
    const struct comparison *comparison = comparison_of(watchdog, call->sequence);
    const bool is_due = !comparison || clock_now() - comparison->at > ANNOUNCE_AGAIN_AFTER;
    if (is_due || (comparison->count == 1 && !is_same(comparison->signatures[0], call->mine)))
        broadcast(watchdog, (struct notice){NOTICE_WAITING, watchdog->info->rank, call->sequence,
                                            comparison ? comparison->turn + is_due : 0, call->mine});
}

/* The answer follows all that this rank has sent, so the peer that reads it knows that its message will not move. */
static void answer_peers(struct watchdog *watchdog, const struct fault *call)
{
    for (int peer = 0; peer < watchdog->info->size; peer++) {
        uint64_t mark = remote_mark(call->sequence);
        if (!__atomic_compare_exchange_n(&remote_peer_at(words_of(watchdog), peer)->asked, &mark, 0, false,
                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            continue;
        signal_peer(watchdog, peer, offsetof(struct remote_peer, notice.what), call->mine.what);
        signal_peer(watchdog, peer, offsetof(struct remote_peer, notice.count), call->mine.count);
        signal_peer(watchdog, peer, offsetof(struct remote_peer, answered), mark);
    }
}

/* A message is slow while others wait in the next collective. Is its peer one of them? */
static void ask_peers(struct watchdog *watchdog)
{
    const uint64_t next = load(&words_of(watchdog)->status.begun);
    for (int peer = 0; peer < watchdog->info->size && comparison_of(watchdog, next); peer++)
        if (__atomic_exchange_n(&remote_peer_at(words_of(watchdog), peer)->awaited, 0, __ATOMIC_RELAXED) ==
            remote_mark(next))
            signal_peer(watchdog, peer, offsetof(struct remote_peer, asked), remote_mark(next));
}

bool watchdog_tick(struct watchdog *watchdog, struct fault_record *fault)
{
    if (!has_port(watchdog))
        return false;
    const struct remote_status *status = &words_of(watchdog)->status;
    const uint64_t launch = load(&status->started);
    watchdog->slow_ticks = launch == watchdog->launch && launch != load(&status->ended) ? watchdog->slow_ticks + 1 : 0;
    watchdog->launch = launch;
    publish_departures(watchdog);
    if (atomic_load(&watchdog->info->status) != TUTTI_OK) {
        if (load(&watchdog->info->status_page->fault.kind))
            remote_port_expect_nothing(watchdog->info->remote_port);
        return false;
    }
    if (find_broken_link(watchdog, fault))
        return true;
    struct fault call;
    if (watchdog->slow_ticks >= SLOW_TICKS && find_call(watchdog, &call)) {
        announce_slow_call(watchdog, &call);
        answer_peers(watchdog, &call);
    } else if (watchdog->slow_ticks >= SLOW_TICKS) {
        ask_peers(watchdog);
    }
    return find_fault(watchdog, fault);
}

/* ---- Long waits. These atomics, and those on the status page, order nothing. ---- */

static uint64_t timeout_of(const struct rank_info *info)
{
    return (uint64_t)(info->options->timeout * SECOND);
}

uint64_t watchdog_late_after(const struct rank_info *info)
{
    return info->options->flags & TUTTI_AWAIT_LATE_PEERS ? least(LATE_AFTER, timeout_of(info) / 2) : LATE_AFTER;
}

/* Call once for each report. */
static bool is_warning_due(struct watchdog *watchdog)
{
    const uint64_t now = clock_now();
    const bool is_new = now > atomic_exchange(&watchdog->late_at, now) + REPORTS_WITHIN;
    if (!is_new && now < atomic_load(&watchdog->warned_at) + least(10 * LATE_AFTER, timeout_of(watchdog->info)))
        return false;
    atomic_store(&watchdog->warned_at, now);
    return true;
}

void watchdog_warn_if_late(struct watchdog *watchdog)
{
    const struct rank_info *info = watchdog->info;
    const uint64_t late = __atomic_exchange_n(&info->status_page->late, 0, __ATOMIC_RELAXED);
    if (!late || diagnosis_is_pending(info->diagnosis) || !is_warning_due(watchdog))
        return;
    const uint64_t waited = diagnosis_read_waits(info).waited;
    const int collective = (int)(late >> 16 & 0xff);
    char hint[STATUS_TEXT_BYTES];
    log_alert("rank %d has waited over %.0f s for rank %d in %s%s", info->rank,
              (double)greatest(waited, watchdog_late_after(info)) / SECOND,
              watchdog_blame(watchdog, collective, late >> 24, (int)(late & 0xffff) - 1),
              call_text_collective(collective), fault_late_hint(info, hint));
}

void watchdog_note_late_channel(struct watchdog *watchdog, int peer, int channel)
{
    if (is_warning_due(watchdog))
        log_alert("a kernel of rank %d has waited over %.0f s for rank %d on channel %d", watchdog->info->rank,
                  (double)watchdog_late_after(watchdog->info) / SECOND, peer, channel);
}

static bool has_silent_peer(const struct rank_info *info)
{
    for (int rank = 0; rank < info->size; rank++)
        if (bootstrap_health(info->bootstrap, rank) != BOOTSTRAP_RUNNING)
            return true;
    return false;
}

/* A peer that is stopped or unreachable gets the whole timeout, even if the wait for it has been long already. */
void watchdog_set_clock(struct watchdog *watchdog)
{
    const struct rank_info *info = watchdog->info;
    const uint64_t now = clock_now(), seen = atomic_load(&watchdog->late_at);
    __atomic_store_n(&info->status_page->clock, now, __ATOMIC_RELAXED);
    if (!(info->options->flags & TUTTI_AWAIT_LATE_PEERS))
        return;
    if (!seen || now > seen + REPORTS_WITHIN || !has_silent_peer(info))
        watchdog->silent_since = 0;
    else if (!watchdog->silent_since)
        watchdog->silent_since = now;
    const bool expired =
        watchdog->silent_since && now - watchdog->silent_since >= timeout_of(info) - watchdog_late_after(info);
    __atomic_store_n(&info->status_page->awaits_late, !expired, __ATOMIC_RELAXED);
}
