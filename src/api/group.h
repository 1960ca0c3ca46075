/* The calling thread's group. */
#ifndef TUTTI_API_GROUP_H
#define TUTTI_API_GROUP_H

#include "algo/request.h"
#include "init/create.h"

bool group_is_open(void);

/* The first copies the request and its arrays. The second takes over the making, unless it fails. */
tutti_status group_add_request(const struct request *request);
tutti_status group_add_making(struct making *making, bool nonblocking);

/* Passes `status` on. A failure, with the thread's last error, fails the open group too. */
tutti_status group_note(tutti_status status);

#endif
