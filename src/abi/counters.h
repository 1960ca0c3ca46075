/* Where a communicator's counters start. In tests they start just before they wrap. */
#ifndef TUTTI_ABI_COUNTERS_H
#define TUTTI_ABI_COUNTERS_H

#include "abi/memory.h"

/* The sequence number of its first collective, the ticket of its port's first request, and the byte that the other
 * counters are filled with. */
#ifdef TUTTI_TEST_HOOKS
#define FIRST_SEQUENCE (UINT64_C(0) - 3 * CALL_SLOTS)
#define FIRST_TICKET (UINT64_C(0) - 1100)
#define FIRST_COUNTER_BYTE 0xff
#else
#define FIRST_SEQUENCE ((uint64_t)CALL_SLOTS)
#define FIRST_TICKET UINT64_C(0)
#define FIRST_COUNTER_BYTE 0
#endif

#endif
