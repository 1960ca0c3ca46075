/* How a collective opens. Most only send their headers. But a scaled sum needs the peers' scales first, so that it can
 * multiply in the accumulator; and a rank that offers its buffers needs to know whether they all do. */
#ifndef TUTTI_KERNELS_PRIMS_OPEN_CALL_H
#define TUTTI_KERNELS_PRIMS_OPEN_CALL_H

#include "kernels/prims/call.h"

DEVICE_COLD uint64_t read_scale(const char *element, int type)
{
#define TYPE_BYTES(constant, name, bytes) type == (constant) ? (bytes):
    uint64_t scale = 0;
    ROLLED for (int i = 0; i < (FOR_EACH_TYPE(TYPE_BYTES) 0); i++) scale |= (uint64_t)(uint8_t)element[i] << 8 * i;
    return scale;
}

DEVICE bool is_deregistered(const struct team *team, const struct offer *offer)
{
    return peek(&team->context->state->generations[offer->slot]) != offer->generation;
}

/* Sends the header if this team leads the call, and puts what came with every rank's in the table. All threads get the
 * same answers. */
DEVICE bool exchange_headers(const struct team *team, const struct work *work, struct call_ref call, bool leads,
                             const struct offer *send, const struct offer *recv, bool *all_mapped)
{
    struct table *table = team->table;
    struct header_extras own = {true, work->scale, send, recv,
                                send && ((int)is_deregistered(team, send) | (int)is_deregistered(team, recv))};
    if (!team->width && work->scale_is_address)
        own.scale = read_scale((const char *)work->scale, work->type);
    if (team->size == 1 && team->thread == 0)
        table->scales[0] = own.scale;
    if (team->size > 1 && leads && is_signalling_warp(team)) {
        own.deregistered = !warp_all(!own.deregistered);
        send_header(team, call, own);
    }

    bool ok = true, unmapped = false;
    FOR_EACH_BY_LAST_WARP (team, rank, team->size > 1 ? team->size : 0) {
        if ((ok = ok && await_signature(call, rank, true))) {
            const struct call_header *call_header = call_header_at(team->context->heap, rank, call.sequence);
            table->scales[rank] = call_header->scale;
            table->mapped[0][rank] = (const char *)call_header->send;
            table->mapped[1][rank] = (const char *)call_header->recv;
            unmapped |= !(peek(&call_header->signature.what) & SIGNATURE_MAPPED);
        }
    }
    *all_mapped = !team_any(team, unmapped) && send;
    return !team_any(team, !ok);
}

/* `send` is NULL if this rank offers no buffers. Sets `*all_mapped` if every rank does. */
DEVICE bool open_call(const struct team *team, const struct work *work, struct call_ref call, bool leads,
                      const struct offer *send, const struct offer *recv, bool *all_mapped)
{
    if (RARELY((!team->width && work->op == OP_SCALED_SUM) || send))
        return exchange_headers(team, work, call, leads, send, recv, all_mapped);
    send_plain_header(team, call, leads);
    return true;
}

#endif
