/* A handle's low bits are its place in the communicator's table, and the rest tell it
 * from other communicators' and from those that had the place before. */
#include "api/ops.h"

#include <stdlib.h>
#include <string.h>

#include "api/group.h"

enum { PLACES = 1 << 16, SERIALS = INT32_MAX / PLACES };

struct scaled_sum {
    tutti_op handle; /* 0 for a free place */
    bool scale_is_address;
    tutti_type type;
    uint64_t scale;
};

static struct scaled_sum *find(const tutti_comm *comm, tutti_op op)
{
    bool listed = op >= PLACES && op % PLACES < comm->op_capacity;
    return listed && comm->ops[op % PLACES].handle == op ? &comm->ops[op % PLACES] : NULL;
}

tutti_status ops_resolve(const tutti_comm *comm, const char *function, struct call *call)
{
    if (op_is_bitwise(call->op) && type_is_float(call->type))
        return fail(TUTTI_ERROR_ARGUMENT, "%s: op is '%s', which takes only integers, but type is %s", function,
                    tutti_op_name(call->op), tutti_type_name(call->type));
    if ((unsigned)call->op < OP_SCALED_SUM)
        return TUTTI_OK;
    const struct scaled_sum *sum = find(comm, call->op);
    if (!sum)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: op is %d, which is neither built in nor one of this communicator's",
                    function, call->op);
    if (sum->type != call->type)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: op was made for %s, but type is %s", function,
                    tutti_type_name(sum->type), tutti_type_name(call->type));
    call->op = OP_SCALED_SUM;
    call->scale = sum->scale;
    call->scale_is_address = sum->scale_is_address;
    return TUTTI_OK;
}

static tutti_status add(tutti_comm *comm, struct scaled_sum sum, tutti_op *op)
{
    int index = 0;
    while (index < comm->op_capacity && comm->ops[index].handle)
        index++;
    if (index == PLACES)
        return fail(TUTTI_ERROR_USAGE, "the communicator has %d operators already; destroy some", PLACES);
    if (index == comm->op_capacity) {
        struct scaled_sum *ops = reallocarray(comm->ops, (size_t)index + 1, sizeof *ops);
        if (!ops)
            return fail_system("cannot allocate an operator");
        comm->ops = ops;
        comm->op_capacity++;
    }
    static atomic_uint made;
    *op = sum.handle = (int)(atomic_fetch_add(&made, 1) % SERIALS + 1) * PLACES + index;
    comm->ops[index] = sum;
    return TUTTI_OK;
}

static tutti_status create(tutti_comm *comm, const void *scale, tutti_type type, tutti_scale_source source,
                           tutti_op *op)
{
    const char *call = "tutti_op_create_scaled_sum";
    if (!scale || !op)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", call, scale ? "op" : "scale");
    if (!tutti_type_size(type))
        return fail(TUTTI_ERROR_ARGUMENT, "%s: type is %d, which is no tutti_type", call, (int)type);
    if ((unsigned)source > TUTTI_SCALE_ON_DEVICE)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: source is %d, which is no tutti_scale_source", call, (int)source);
    struct scaled_sum sum = {0, source == TUTTI_SCALE_ON_DEVICE, type, 0};
    if (sum.scale_is_address)
        sum.scale = (uintptr_t)scale;
    else
        memcpy(&sum.scale, scale, tutti_type_size(type));
    tutti_status status = comm_enter(comm, call);
    if (status == TUTTI_OK) {
        status = add(comm, sum, op);
        comm_leave(comm);
    }
    return status;
}

tutti_status tutti_op_create_scaled_sum(tutti_comm *comm, const void *scale, tutti_type type, tutti_scale_source source,
                                        tutti_op *op)
{
    return group_note(create(comm, scale, type, source, op));
}

tutti_status tutti_op_destroy(tutti_comm *comm, tutti_op op)
{
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return group_note(status);
    struct scaled_sum *sum = find(comm, op);
    if (sum)
        sum->handle = 0;
    else
        status = fail(TUTTI_ERROR_ARGUMENT, "%s: op is %d, which this communicator did not make", __func__, op);
    comm_leave(comm);
    return group_note(status);
}
