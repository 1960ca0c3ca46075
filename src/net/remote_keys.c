#include "net/remote_keys.h"

#include <string.h>

static const struct remote_key *find(struct net_link *link, struct remote_keys *keys, uint32_t region)
{
    for (uint64_t i = 0; i < least(keys->learned, REMOTE_KEYS); i++)
        if (keys->entries[i].region == region)
            return &keys->entries[i];
    if (!keys->asking)
        keys->asking = link_send_control(link, &region, sizeof region);
    return NULL;
}

bool remote_keys_find(struct net_link *link, struct remote_keys *keys, const struct net_piece *piece,
                      const struct remote_key **to)
{
    const struct piece_header *header = &piece->header;
    if (keys->asking &&
        link_receive_control(link, &keys->entries[keys->learned % REMOTE_KEYS], sizeof *keys->entries)) {
        keys->learned++;
        keys->asking = false;
    }
    const struct remote_key *signal = *to = NULL;
    return (!header->bytes || ((*to = find(link, keys, header->to.region)) &&
                               link_check_place(link, header->to, header->bytes, (*to)->extent))) &&
           (!header->signals || ((signal = find(link, keys, header->signal.region)) &&
                                 link_check_signal(link, header->signal, signal->extent)));
}

bool remote_keys_answer(struct net_link *link)
{
    struct remote_key entry = {0};
    if (!link_receive_control(link, &entry.region, sizeof entry.region))
        return false;
    const struct region *region = link_region(link, entry.region);
    entry.extent = region_extent(region);
    if (region)
        memcpy(entry.keys, region->keys, sizeof entry.keys);
    return link_send_control(link, &entry, sizeof entry);
}
