/* How a collective opens. Most only announce themselves. But a scaled sum needs the peers' scales first, so that it can
 * multiply in the accumulator; and a rank that offers its buffers needs to know whether they all do. */
#ifndef TUTTI_KERNELS_PRIMS_ENCLOSURES_H
#define TUTTI_KERNELS_PRIMS_ENCLOSURES_H

#include "kernels/prims/call.h"

DEVICE_COLD uint64_t read_scale(const char *element, int type)
{
#define TYPE_BYTES(constant, name, bytes) type == (constant) ? (bytes):
    uint64_t scale = 0;
    ROLLED for (int i = 0; i < (FOR_EACH_TYPE(TYPE_BYTES) 0); i++) scale |= (uint64_t)(uint8_t)element[i] << 8 * i;
    return scale;
}

DEVICE bool has_lapsed(const struct team *team, const struct offer *offer)
{
    return peek(&team->context->state->generations[offer->slot]) != offer->generation;
}

/* Announces the call if this team leads it, and puts every rank's enclosures in the table. All threads get the same
 * answers. */
DEVICE bool trade_enclosures(const struct team *team, const struct work *work, struct call call, bool leads,
                             const struct offer *send, const struct offer *recv, bool *all_mapped)
{
    struct table *table = team->table;
    struct enclosures own = {true, work->scale, send, recv,
                             send && ((int)has_lapsed(team, send) | (int)has_lapsed(team, recv))};
    if (!team->width && work->scale_is_address)
        own.scale = read_scale((const char *)work->scale, work->type);
    if (team->size == 1 && team->thread == 0)
        table->scales[0] = own.scale;
    if (team->size > 1 && leads && is_herald(team)) {
        own.lapsed = !warp_all(!own.lapsed);
        announce(team, call, own);
    }

    bool ok = true, unmapped = false;
    FOR_EACH_BY_HERALD (team, rank, team->size > 1 ? team->size : 0) {
        if ((ok = ok && await_signature(call, rank, true))) {
            const struct announcement *announcement = announcement_at(team->context->heap, rank, call.sequence);
            table->scales[rank] = announcement->scale;
            table->mapped[0][rank] = (const char *)announcement->send;
            table->mapped[1][rank] = (const char *)announcement->recv;
            unmapped |= !(peek(&announcement->signature.what) & SIGNATURE_MAPPED);
        }
    }
    *all_mapped = !team_any(team, unmapped) && send;
    return !team_any(team, !ok);
}

/* `send` is NULL if this rank offers no buffers. Sets `*all_mapped` if every rank does. */
DEVICE bool open_call(const struct team *team, const struct work *work, struct call call, bool leads,
                      const struct offer *send, const struct offer *recv, bool *all_mapped)
{
    if (RARELY((!team->width && work->op == OP_SCALED_SUM) || send))
        return trade_enclosures(team, work, call, leads, send, recv, all_mapped);
    announce_plainly(team, call, leads);
    return true;
}

#endif
