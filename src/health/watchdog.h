/* The roll call. Across domains a kernel sees only its neighbours, so the ranks' control threads find what it cannot:
 * which ranks made different calls, which rank is absent, and which call can never end because a rank is gone.
 *
 * A rank whose collective is slow spreads its signature to all, and does so again every second. Those that are in the
 * same collective compare it with theirs. Those that have yet to begin it say so. All who say the same use one key, so
 * a roll call costs as much as one broadcast, however many wait. It does nothing in a communicator of one domain. */
#ifndef TUTTI_HEALTH_WATCHDOG_H
#define TUTTI_HEALTH_WATCHDOG_H

#include <stdatomic.h>

#include "abi/memory.h"

/* It starts as zeros. But for `absentee`, it is the control thread's. */
struct roll {
    /* What was heard of the latest two collectives, by their parity. */
    struct hearing {
        uint64_t sequence;
        uint64_t at, turn; /* of the latest call */
        int count;         /* of different signatures */
        struct signature signatures[2];
        int ranks[2];
    } hearings[2];
    atomic_uint_fast64_t absentee, absent_at; /* sequence << 16 | rank + 1 */

    int departed, first_departed; /* how many ranks will write no more */
    int written_off, published;   /* how many of them the dock has been told of, and the kernels */
    bool is_doomed;
    uint64_t doomed; /* the first collective that cannot end */
    int culprit;

    uint64_t launch, moves; /* as they were at the last tick */
    int slow_ticks, quiet_ticks, broken_ticks;
};

/* The control's events. */
void roll_tick(tutti_comm *comm);
void roll_hear(void *user, uint64_t key, const void *bytes);
void roll_note_departure(tutti_comm *comm, int rank);

/* From any thread: this rank has failed, and takes no part in that collective or any later one. */
void roll_give_up(tutti_comm *comm);

/* From any thread: who holds up a wait for `awaited` in that collective. */
int roll_blame(const tutti_comm *comm, uint64_t sequence, int awaited);

#endif
