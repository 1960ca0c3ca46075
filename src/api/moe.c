/* The MoE exchanges of tutti.h. One lies in a symmetric buffer, and like that it may outlive its communicator. */
#include <stdio.h>
#include <stdlib.h>

#include "algo/moe.h"
#include "api/calls.h"
#include "api/group.h"
#include "api/memory.h"
#include "base/sized_struct.h"

enum { MAX_ROW_BYTES = 1 << 26, MAX_ROWS = 1 << 28, MAX_ALIGNMENT = 1024 };

struct tutti_moe {
    struct moe moe;
    tutti_symmetric *buffer;
};

#define refuse(format, ...) fail(TUTTI_ERROR_ARGUMENT, "%s: " format, function, __VA_ARGS__)

/* ---- Making one ---- */

static tutti_status check_ranges(const char *function, const tutti_moe_options *options)
{
    const struct {
        const char *name;
        int value, least, most;
    } ranges[] = {
        {"experts", options->experts, 1, INT32_MAX},
        {"top_k", options->top_k, 1, MOE_MAX_TOP_K},
        {"hidden", options->hidden, 1, MAX_ROW_BYTES / sizeof(float)},
        {"max_tokens", options->max_tokens, 1, MAX_ROWS},
        {"layout", (int)options->layout, TUTTI_MOE_BY_RANK, TUTTI_MOE_BY_EXPERT},
        {"row_bytes", options->row_bytes, 0, MAX_ROW_BYTES},
        {"scale_bytes", options->scale_bytes, 0, MAX_ROW_BYTES},
        {"alignment", options->alignment, 0, options->layout == TUTTI_MOE_BY_EXPERT ? MAX_ALIGNMENT : 1},
        {"slots", options->slots, 1, MOE_MAX_SLOTS},
    };
    for (size_t i = 0; i < sizeof ranges / sizeof *ranges; i++)
        if (ranges[i].value < ranges[i].least || ranges[i].value > ranges[i].most)
            return refuse("%s is %d, but it must be from %d to %d", ranges[i].name, ranges[i].value, ranges[i].least,
                          ranges[i].most);
    if (options->alignment & (options->alignment - 1))
        return refuse("alignment is %d, which is no power of two", options->alignment);
    if (options->type != TUTTI_FLOAT16 && options->type != TUTTI_BFLOAT16 && options->type != TUTTI_FLOAT32)
        return refuse("type is %s, but results must be float16, bfloat16 or float32",
                      tutti_type_size(options->type) ? tutti_type_name(options->type) : "no tutti_type");
    return TUTTI_OK;
}

static tutti_status lay_out(const char *function, const tutti_comm *comm, const tutti_moe_options *options,
                            struct moe *moe)
{
    const bool by_expert = options->layout == TUTTI_MOE_BY_EXPERT;
    const uint32_t local = options->experts / comm->size, alignment = greatest(options->alignment, 1);
    if (options->experts % comm->size)
        return refuse("experts is %d, which is no multiple of the %d ranks", options->experts, comm->size);
    if (by_expert && local > MOE_MAX_GROUPS)
        return refuse("experts is %d, but rows can be grouped by at most %d on each rank", options->experts,
                      MOE_MAX_GROUPS);
    const uint64_t tokens = (uint64_t)comm->size * options->max_tokens, choices = tokens * options->top_k;
    if (choices > MAX_ROWS)
        return refuse("max_tokens is %d, but times top_k and the %d ranks it must be at most %d", options->max_tokens,
                      comm->size, MAX_ROWS);
    const uint32_t result_bytes = options->hidden * tutti_type_size(options->type);
    moe->slots = options->slots;
    moe->shape = (struct moe_shape){
        .ranks = comm->size,
        .local_experts = local,
        .top_k = options->top_k,
        .max_tokens = options->max_tokens,
        .rows = by_expert ? (choices + (uint64_t)local * (alignment - 1)) / alignment * alignment : tokens,
        .alignment = alignment,
        .field_bytes = {options->row_bytes ? (uint32_t)options->row_bytes : result_bytes, options->scale_bytes},
        .result_bytes = result_bytes,
        .type = options->type,
        .by_expert = by_expert,
    };
    const char *obstacle = moe_lay_out(&comm->machine, moe);
    if (moe->bytes > MAX_BUFFER_BYTES)
        return refuse("max_tokens is %d and hidden is %d, which is more than any machine addresses",
                      options->max_tokens, options->hidden);
    return obstacle ? fail(TUTTI_ERROR_UNSUPPORTED, "%s: hidden is %d, and %s", function, options->hidden, obstacle)
                    : TUTTI_OK;
}

static tutti_status set_up(const char *function, tutti_comm *comm, const tutti_moe_options *options, tutti_moe *made)
{
    tutti_status status = lay_out(function, comm, options, &made->moe);
    if (status != TUTTI_OK)
        return status;
    const struct moe_shape *shape = &made->moe.shape;
    char text[SET_UP_TEXT_BYTES] = "";
    snprintf(text, sizeof text,
             "%s(experts %d, top_k %d, hidden %d, max_tokens %d, %s, by %s, row_bytes %u, scale_bytes %d, alignment "
             "%u, slots %d)",
             function, options->experts, options->top_k, options->hidden, options->max_tokens,
             tutti_type_name(options->type), shape->by_expert ? "expert" : "rank", shape->field_bytes[MOE_ROW],
             options->scale_bytes, shape->alignment, options->slots);
    status = symmetric_set_up(comm, function, text, (struct mapping){NULL, made->moe.bytes}, &made->buffer);
    if (status != TUTTI_OK)
        return status;
    /* The peers may have returned, and count on this rank's calls. */
    if ((status = moe_attach(&comm->resources, &made->moe, &made->buffer->window)) != TUTTI_OK) {
        health_fail(comm->health, status, tutti_last_error());
        symmetric_destroy(made->buffer);
    }
    return status;
}

tutti_status tutti_moe_create(tutti_comm *comm, const tutti_moe_options *options, tutti_moe **moe)
{
    const char *function = __func__;
    if (!moe)
        return refuse("%s is NULL", "moe");
    *moe = NULL;
    tutti_moe_options own = TUTTI_MOE_OPTIONS_INIT;
    tutti_status status = struct_read(function, "options", options, &own);
    if (status != TUTTI_OK || (status = check_ranges(function, &own)) != TUTTI_OK ||
        (status = comm_enter(comm, function)) != TUTTI_OK)
        return status;
    tutti_moe *made = calloc(1, sizeof *made);
    status = made ? set_up(function, comm, &own, made) : fail_system("cannot allocate an MoE exchange");
    comm_leave(comm);
    if (status == TUTTI_OK)
        *moe = made;
    else
        free(made);
    return status;
}

/* A failure of the work that it waits for stays with the communicator. */
tutti_status tutti_moe_destroy(tutti_moe *moe)
{
    if (!moe || is_inherited(moe->buffer->generation))
        return TUTTI_OK;
    tutti_comm *comm = symmetric_hold_comm(moe->buffer);
    if (comm) {
        tutti_comm_synchronize(comm);
        comm_leave(comm);
    }
    symmetric_destroy(moe->buffer);
    free(moe);
    return TUTTI_OK;
}

/* ---- Using one ---- */

static tutti_status check_slot(const char *function, const tutti_moe *moe, int slot)
{
    if (!moe)
        return refuse("%s is NULL", "moe");
    if (is_inherited(moe->buffer->generation))
        return refuse_inherited(function);
    if (slot < 0 || slot >= moe->moe.slots)
        return refuse("slot is %d, but the slots are 0 to %d", slot, moe->moe.slots - 1);
    return TUTTI_OK;
}

static char *own_slot(const struct moe *moe, int slot)
{
    return moe_slot(moe, moe->window->member, slot);
}

tutti_status tutti_moe_query(const tutti_moe *moe, int slot, tutti_moe_arrays *arrays)
{
    tutti_status status = check_slot(__func__, moe, slot);
    if (status != TUTTI_OK || (status = struct_check(__func__, "arrays", arrays)) != TUTTI_OK)
        return status;
    const struct moe_shape *shape = &moe->moe.shape;
    const struct moe_layout *layout = &moe->moe.layout;
    const struct moe_rows *rows = moe_output(&moe->moe);
    char *memory = own_slot(&moe->moe, slot);
    const tutti_moe_arrays own = {
        .rows = shape->rows,
        .tokens = memory + rows->fields[MOE_ROW],
        .scales = shape->field_bytes[MOE_SCALES] ? memory + rows->fields[MOE_SCALES] : NULL,
        .expert_ids = (int32_t *)(memory + rows->ids),
        .weights = (float *)(memory + rows->weights),
        .counts = shape->by_expert ? (int32_t *)(memory + layout->counts) : NULL,
        .offsets = shape->by_expert ? (int32_t *)(memory + layout->offsets) : NULL,
        .results = memory + layout->results,
    };
    struct_fill(arrays, &own);
    return TUTTI_OK;
}

/* One of the user's own arrays. The call, or a peer's, writes the slot while it is in use. */
struct operand_check {
    const char *name;
    const void *address;
    uint64_t bytes, alignment;
};

static tutti_status check_operands(const char *function, const struct call *call, const struct operand_check *operands,
                                   size_t count)
{
    const struct moe *moe = call->moe.exchange;
    for (const struct operand_check *operand = operands; operand < operands + count; operand++) {
        if (operand->bytes && !operand->address)
            return refuse("%s is NULL", operand->name);
        if (operand->bytes && (uintptr_t)operand->address % operand->alignment)
            return refuse("%s is %p, which is not aligned to its elements", operand->name, operand->address);
        if (bytes_overlap(operand->address, operand->bytes, own_slot(moe, call->moe.slot), moe->layout.bytes))
            return refuse("%s overlaps the arrays of slot %d, which the call uses", operand->name, call->moe.slot);
    }
    return TUTTI_OK;
}

/* Fills in what both calls have. Ranks differ in their tokens, so the count that they compare is the most. */
static tutti_status begin_call(const char *function, const tutti_moe *moe, int slot, size_t tokens, struct call *call)
{
    const tutti_status status = check_slot(function, moe, slot);
    if (status != TUTTI_OK)
        return status;
    const struct moe_shape *shape = &moe->moe.shape;
    if (tokens > shape->max_tokens)
        return refuse("tokens is %zu, which is more than the %u of max_tokens", tokens, shape->max_tokens);
    call->type = shape->type;
    call->bytes = (uint64_t)shape->max_tokens * shape->result_bytes;
    call->count = call->bytes / tutti_type_size(call->type);
    call->root = (uint16_t)(moe->buffer->number * MOE_MAX_SLOTS + slot);
    call->is_checked = true;
    call->moe.exchange = &moe->moe;
    call->moe.slot = slot;
    call->moe.tokens = tokens;
    return TUTTI_OK;
}

static tutti_status submit(const char *function, const tutti_moe *moe, struct task *task)
{
    tutti_comm *comm = symmetric_hold_comm(moe->buffer);
    if (!comm)
        return group_note(fail(TUTTI_ERROR_ABORTED, "%s: the communicator was destroyed or aborted", function));
    const tutti_status status = call_submit(comm, task);
    comm_leave(comm);
    return status;
}

tutti_status tutti_moe_dispatch(tutti_moe *moe, int slot, const void *x, const void *scales, const int32_t *expert_ids,
                                const float *weights, size_t tokens, void *stream)
{
    struct task task = {.call = {.collective = TUTTI_MOE_DISPATCH,
                                 .send = x,
                                 .stream = stream,
                                 .moe = {.scales = scales, .ids = expert_ids, .weights = weights}}};
    struct call *call = &task.call;
    tutti_status status = begin_call(__func__, moe, slot, tokens, call);
    if (status != TUTTI_OK)
        return group_note(status);
    const struct moe_shape *shape = &moe->moe.shape;
    call->send_bytes = tokens * shape->field_bytes[MOE_ROW];
    call->recv = own_slot(&moe->moe, slot);
    call->recv_bytes = moe->moe.layout.output_bytes;
    const struct operand_check operands[] = {
        {"x", x, call->send_bytes, 1},
        {"scales", scales, tokens * shape->field_bytes[MOE_SCALES], 1},
        {"expert_ids", expert_ids, tokens * shape->top_k * sizeof *expert_ids, sizeof *expert_ids},
        {"weights", weights, weights ? tokens * shape->top_k * sizeof *weights : 0, sizeof *weights},
    };
    status = scales && !shape->field_bytes[MOE_SCALES]
                 ? fail(TUTTI_ERROR_ARGUMENT, "%s: scales is given, but the exchange has no scale_bytes", __func__)
                 : check_operands(__func__, call, operands, sizeof operands / sizeof *operands);
    return status == TUTTI_OK ? submit(__func__, moe, &task) : group_note(status);
}

tutti_status tutti_moe_combine(tutti_moe *moe, int slot, const void *results, void *y, size_t tokens, unsigned flags,
                               void *stream)
{
    struct task task = {.call = {.collective = TUTTI_MOE_COMBINE,
                                 .send = results,
                                 .recv = y,
                                 .op = flags & TUTTI_MOE_WEIGHTED ? OP_SCALED_SUM : TUTTI_SUM,
                                 .stream = stream}};
    struct call *call = &task.call;
    tutti_status status = begin_call(__func__, moe, slot, tokens, call);
    if (status != TUTTI_OK)
        return group_note(status);
    const struct moe_shape *shape = &moe->moe.shape;
    const char *memory = own_slot(&moe->moe, slot);
    const bool in_place =
        results == memory + moe->moe.layout.results || (results == memory + moe_output(&moe->moe)->fields[MOE_ROW] &&
                                                        shape->field_bytes[MOE_ROW] == shape->result_bytes);
    call->send_bytes = (uint64_t)shape->rows * shape->result_bytes;
    call->recv_bytes = tokens * shape->result_bytes;
    const struct operand_check operands[] = {
        {"results", results, in_place ? 0 : call->send_bytes, tutti_type_size(call->type)},
        {"y", y, call->recv_bytes, tutti_type_size(call->type)},
    };
    status = flags > TUTTI_MOE_WEIGHTED
                 ? fail(TUTTI_ERROR_ARGUMENT, "%s: flags is %u, but only TUTTI_MOE_WEIGHTED is known", __func__, flags)
                 : check_operands(__func__, call, operands, sizeof operands / sizeof *operands);
    return status == TUTTI_OK ? submit(__func__, moe, &task) : group_note(status);
}
