/* What the library's kernels ask of their port (proxy/remote_port.h), in a request whose route is the peer's rank. The
 * devices include this header too. */
#ifndef TUTTI_ABI_TRANSFER_H
#define TUTTI_ABI_TRANSFER_H

#include "base/arithmetic.h"

enum {
    VERB_TRANSFER = 128,
    VERB_CREDIT = VERB_TRANSFER | 1, /* nobody needs it once this rank has left, so a flush does not wait for it */
};

/* Bytes go from this rank's staging slots to the peer's, and then one of the peer's words gets a value. */
struct transfer {
    uint32_t to, from, bytes, word; /* offsets, but for `bytes` */
    uint64_t value;
};

SHARED_FUNCTION uint64_t transfer_pack(uint32_t low, uint32_t high)
{
    return (uint64_t)high << 32 | low;
}

SHARED_FUNCTION struct transfer transfer_unpack(const uint64_t words[3])
{
    struct transfer transfer = {(uint32_t)words[0], (uint32_t)(words[0] >> 32), (uint32_t)words[1],
                                (uint32_t)(words[1] >> 32), words[2]};
    return transfer;
}

#endif
