/* What a rank says it is calling, in two words. Each word's low byte is left for a tag of the call's sequence number,
 * so that either can be recognised as fresh by itself. */
#ifndef TUTTI_ABI_SIGNATURE_H
#define TUTTI_ABI_SIGNATURE_H

#include <stdbool.h>

#include "base/arithmetic.h"
#include "base/types.h"

struct signature {
    uint64_t what, count;
};

enum {
    SIGNATURE_TAG = 0xff,
    SIGNATURE_MAPPED = 0x100, /* not compared: all of the rank's buffers are registered */
};

/* The bits that are left over in each word tell loaded plans apart. */
#define SIGNATURE_PLAN_WHAT UINT64_C(0xfe00)
#define SIGNATURE_BLOCKS_SHIFT 9 /* the staged mesh has its blocks in the same bits */
#define SIGNATURE_PLAN_COUNT (UINT64_C(0xff) << 56)

enum signature_field { FIELD_COLLECTIVE = 16, FIELD_TYPE = 24, FIELD_OP = 32, FIELD_ROOT = 40, FIELD_VARIANT = 56 };

SHARED_FUNCTION struct signature signature_make(int collective, uint64_t count, int type, int op, int root, int variant)
{
    struct signature signature = {(uint64_t)collective << FIELD_COLLECTIVE | (uint64_t)type << FIELD_TYPE |
                                      (uint64_t)op << FIELD_OP | (uint64_t)root << FIELD_ROOT |
                                      (uint64_t)variant << FIELD_VARIANT,
                                  count << 8};
    return signature;
}

SHARED_FUNCTION int signature_field(struct signature signature, enum signature_field field)
{
    return (int)(signature.what >> field & (field == FIELD_ROOT ? 0xffff : 0xff));
}

/* For a send or a receive it is in bytes. */
SHARED_FUNCTION uint64_t signature_count(struct signature signature)
{
    return (signature.count & ~SIGNATURE_PLAN_COUNT) >> 8;
}

/* Every call rewrites its slot, so the tag need only differ from that of the lap before, and from fresh memory. */
SHARED_FUNCTION struct signature signature_tagged(struct signature signature, uint64_t sequence)
{
    uint64_t tag = (sequence | 0x80) & SIGNATURE_TAG;
    signature.what |= tag;
    signature.count |= tag;
    return signature;
}

enum likeness { SAME_CALL, NOT_YET, OTHER_CALL };

SHARED_FUNCTION enum likeness signature_compare(struct signature mine, uint64_t sequence, struct signature posted)
{
    mine = signature_tagged(mine, sequence);
    uint64_t difference = ((mine.what ^ posted.what) & ~(uint64_t)SIGNATURE_MAPPED) | (mine.count ^ posted.count);
    return difference == 0 ? SAME_CALL : difference & SIGNATURE_TAG ? NOT_YET : OTHER_CALL;
}

#endif
