/* Plans from files: MSCCL's XML, MSCCL++'s JSON, and our own JSON. The content tells which it is. Reading does not
 * check; plan/check.h does. Each function fills a plan of zeros, which the caller clears in any case. */
#ifndef TUTTI_PLAN_READ_H
#define TUTTI_PLAN_READ_H

#include "plan/plan.h"

tutti_status plan_read_file(const char *path, struct plan *plan);
tutti_status plan_read(const char *path, const char *text, size_t bytes, struct plan *plan);

/* The caller frees `*text` in any case. */
tutti_status read_whole_file(const char *path, char **text, size_t *bytes);

#endif
