/* How a communicator fails. Kernels find the faults and the host words them; the host tells the kernels who is gone.
 * Any thread that is a user of the communicator may call. */
#ifndef TUTTI_HEALTH_FAULT_H
#define TUTTI_HEALTH_FAULT_H

#include "init/comm.h"

/* The sequence number of a communicator's first collective, the ticket of its dock's first request, and the byte that
 * its counters start from. */
#ifdef TUTTI_TEST_HOOKS
#define FIRST_SEQUENCE (UINT64_C(0) - 3 * CALL_SLOTS)
#define FIRST_TICKET (UINT64_C(0) - 1100)
#define FIRST_COUNTER_BYTE 0xff
#else
#define FIRST_SEQUENCE ((uint64_t)CALL_SLOTS)
#define FIRST_TICKET UINT64_C(0)
#define FIRST_COUNTER_BYTE 0
#endif

enum { CALL_TEXT_BYTES = 160 };

/* As in "reduce(count 10, float32, sum, root 2)". */
const char *fault_describe(struct signature signature, char text[CALL_TEXT_BYTES]);

/* For bootstrap_join(). */
struct bootstrap_events fault_events(tutti_comm *comm);

/* Reports what users' kernels have found, and tells them what the communicator knows. */
void fault_check_channels(tutti_comm *comm);

/* Words what the kernels have found, if that has yet to be done. */
void fault_check(tutti_comm *comm);

/* For a fault of a running call that the host has found: words and logs it, and fails the communicator. The second is
 * for one that is worded. */
void fault_report(tutti_comm *comm, const struct fault *fault);
void fault_raise(tutti_comm *comm, tutti_status status, const char *cause);

/* Fails the communicator if the peer of that send is known to be gone. A small send would never find that out. */
void fault_check_destination(tutti_comm *comm, int peer, struct signature send);

/* Once the domains are final: from now on the kernels are told which members of theirs are gone. */
void fault_seat(tutti_comm *comm);

/* The communicator's status. A failure's cause becomes the thread's last error. */
tutti_status fault_status(tutti_comm *comm);

/* Fails the communicator, unless it has failed already. Its kernels stop waiting, and its peers are told. */
void fault_record(tutti_comm *comm, tutti_status status, const char *cause);

/* The same at the user's wish; it also stops the making. `verb` is as in "revoked". */
void fault_stop(tutti_comm *comm, const char *verb);

/* Only makes the kernels stop waiting. */
void fault_alarm(tutti_comm *comm);

#endif
