/* Preloaded, it makes every all-reduce succeed without doing anything. */
#include "tutti.h"

tutti_status tutti_all_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                              tutti_op op, void *stream)
{
    (void)comm, (void)send, (void)recv, (void)count, (void)type, (void)op, (void)stream;
    return TUTTI_OK;
}
