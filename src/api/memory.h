/* Symmetric buffers, for the calls that keep their memory in one. */
#ifndef TUTTI_API_MEMORY_H
#define TUTTI_API_MEMORY_H

#include "mem/windows.h"

enum { SET_UP_TEXT_BYTES = 192 };

/* Collective, by a user of the communicator. It fails on every rank unless all bring the same text, which describes
 * the call and its arguments. */
tutti_status symmetric_set_up(tutti_comm *comm, const char *call, const char text[SET_UP_TEXT_BYTES],
                              struct mapping memory, tutti_symmetric **buffer);

/* The buffer's communicator, for comm_leave(); or NULL if that is gone. */
tutti_comm *symmetric_hold_comm(const tutti_symmetric *buffer);

#endif
