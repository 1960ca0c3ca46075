#include "health/call_text.h"

#include <inttypes.h>
#include <stdio.h>

#include "abi/plan.h"

enum { UNUSED = -1 };

/* The user's arguments. Those that the collective ignores are UNUSED, as is the type if only bytes count. */
struct user_call {
    int collective, type, op, root;
    int64_t count;
};

static struct user_call decode(struct signature signature)
{
    const int collective = signature_field(signature, FIELD_COLLECTIVE), op = signature_field(signature, FIELD_OP);
    const int type = signature_field(signature, FIELD_TYPE);
    if (collective == TUTTI_BARRIER)
        return (struct user_call){collective, UNUSED, UNUSED, UNUSED, UNUSED};
    const uint64_t count = signature_count(signature) / (is_p2p(collective) ? greatest(tutti_type_size(type), 1) : 1);
    return (struct user_call){
        .collective = collective,
        .type = op == OP_COPY ? UNUSED : type,
        .op = collective_reduces(collective) ? op : UNUSED,
        .root = collective_has_root(collective) || collective == TUTTI_ALL_REDUCE_RMS_NORM
                    ? signature_field(signature, FIELD_ROOT)
                    : UNUSED,
        .count = collective == TUTTI_ALL_TO_ALL_V ? UNUSED : (int64_t)count,
    };
}

bool same_user_call(struct signature a, struct signature b)
{
    const struct user_call x = decode(a), y = decode(b);
    return x.collective == y.collective && x.type == y.type && x.op == y.op && x.root == y.root && x.count == y.count;
}

static const char *or_unknown(const char *name)
{
    return name ? name : "unknown";
}

const char *call_text_collective(int collective)
{
    return or_unknown(tutti_collective_name(collective));
}

const char *call_text(struct signature signature, char text[CALL_TEXT_BYTES])
{
    const struct user_call call = decode(signature);
    char count[40] = "", op[24] = "", root[24] = "";
    if (call.count != UNUSED)
        snprintf(count, sizeof count, call.type == UNUSED ? "%" PRId64 " " : "count %" PRId64 ", ", call.count);
    if (call.op != UNUSED)
        snprintf(op, sizeof op, ", %s", call.op == OP_SCALED_SUM ? "scaled sum" : or_unknown(tutti_op_name(call.op)));
    if (call.root != UNUSED)
        snprintf(root, sizeof root, ", %s %d", collective_has_root(call.collective) ? "root" : "hidden", call.root);
    snprintf(text, CALL_TEXT_BYTES, call.collective == TUTTI_BARRIER ? "%s" : "%s(%s%s%s%s)",
             call_text_collective(call.collective), count,
             call.type == UNUSED ? "bytes" : or_unknown(tutti_type_name(call.type)), op, root);
    return text;
}
