/* The host's side of tutti_device.h: symmetric buffers, and the channels that kernels use them through.
 *
 * The collective calls here wait for the peers, and cannot be part of a group. Like any allocation on a GPU, they may
 * wait for the kernels that this process is running. */
#ifndef TUTTI_CHANNELS_H
#define TUTTI_CHANNELS_H

#include "tutti.h"
#include "tutti_device/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Memory of the communicator's device, of which every rank has a copy of the same size. It is registered, as by
 * tutti_register(), so large collectives on it skip staging. */
typedef struct tutti_symmetric tutti_symmetric;

/* Collective. The copies start as zeros, and are aligned to 4096 bytes. */
TUTTI_API tutti_status tutti_symmetric_create(tutti_comm *comm, size_t bytes, tutti_symmetric **buffer);

/* Collective. Registers each rank's `memory`, and makes it that rank's copy of a symmetric buffer, with its contents
 * kept. It must be aligned to 16 bytes, lie in one allocation that can be shared (as those of tutti_alloc() can), and
 * outlive the buffer. It may be registered already. If it cannot be shared, that rank gets TUTTI_ERROR_UNSUPPORTED and
 * the others TUTTI_ERROR_PEER, and the communicator stays usable. */
TUTTI_API tutti_status tutti_symmetric_register(tutti_comm *comm, void *memory, size_t bytes, tutti_symmetric **buffer);

/* A rank's copy, as this rank's kernels address it. NULL if that rank is in another domain or there is none such,
 * and in a forked child. */
TUTTI_API void *tutti_symmetric_data(const tutti_symmetric *buffer, int rank);

/* Copies between host memory and this rank's copy. Both are done when they return, and wait for no stream. */
TUTTI_API tutti_status tutti_symmetric_write(tutti_symmetric *buffer, size_t to, const void *from, size_t bytes);
TUTTI_API tutti_status tutti_symmetric_read(const tutti_symmetric *buffer, void *to, size_t from, size_t bytes);

/* Frees the buffer and its channels, once this rank's kernels have finished with them; it needs nothing from the peers.
 * It may come after the communicator's end, which makes waits fail but frees no buffer. Memory that was given to
 * tutti_symmetric_register() stays the caller's. NULL is allowed. */
TUTTI_API tutti_status tutti_symmetric_destroy(tutti_symmetric *buffer);

/* Collective. Opens `count` channels to every rank, of each of the `kinds`: any of TUTTI_MEMORY_CHANNELS,
 * TUTTI_PORT_CHANNELS and TUTTI_SWITCH_CHANNELS. Start `channels` from TUTTI_CHANNELS_INIT. Each call opens new ones,
 * which last as long as the buffer. `count` times the number of ranks is at most 65536.
 *
 * Where there is no multicast, switch channels give TUTTI_ERROR_UNSUPPORTED on every rank, with the reason, and the
 * communicator stays usable. */
TUTTI_API tutti_status tutti_channels_open(tutti_symmetric *buffer, unsigned kinds, int count,
                                           tutti_channels *channels);

#ifdef __cplusplus
}
#endif

#endif
