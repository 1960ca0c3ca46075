/* Threads that each run a rendezvous server on a TCP listener of its own. One serves all the ids that this process
 * makes, and one each fixed address at which it is rank 0. They belong to the process, and last only while a rank can
 * come: until each id has been used, and every rank of a failed init has heard why. Any thread may call. */
#ifndef TUTTI_BOOTSTRAP_SERVER_THREAD_H
#define TUTTI_BOOTSTRAP_SERVER_THREAD_H

#include "bootstrap/id.h"

/* Fills in a new key, its ticket and the endpoint, and listens until that id has been used. */
tutti_status server_thread_add_id(struct id_info *info);

/* Makes a fixed rendezvous address with a new key. Its port stays reserved for the life of the process. */
tutti_status server_thread_reserve(struct id_info *info);

/* Listens at the id's fixed rendezvous address, until server_thread_release(). */
tutti_status server_thread_start(const struct id_info *info);

/* A rank of this process is done with the id. Does nothing unless this process listens for it. */
void server_thread_release(const struct id_info *info, bool has_failed);

#endif
