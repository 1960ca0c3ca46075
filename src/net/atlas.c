#include "net/atlas.h"

#include <string.h>

static const struct atlas_entry *find(struct link *link, struct atlas *atlas, uint32_t region)
{
    for (uint64_t i = 0; i < least(atlas->learned, ATLAS_ENTRIES); i++)
        if (atlas->entries[i].region == region)
            return &atlas->entries[i];
    if (!atlas->asking)
        atlas->asking = link_say(link, &region, sizeof region);
    return NULL;
}

bool atlas_locate(struct link *link, struct atlas *atlas, const struct piece *piece, const struct atlas_entry **to)
{
    const struct notice *notice = &piece->notice;
    if (atlas->asking && link_hear(link, &atlas->entries[atlas->learned % ATLAS_ENTRIES], sizeof *atlas->entries)) {
        atlas->learned++;
        atlas->asking = false;
    }
    const struct atlas_entry *signal = *to = NULL;
    return (!notice->bytes || ((*to = find(link, atlas, notice->to.region)) &&
                               link_check_place(link, notice->to, notice->bytes, (*to)->extent))) &&
           (!notice->signals || ((signal = find(link, atlas, notice->signal.region)) &&
                                 link_check_signal(link, notice->signal, signal->extent)));
}

bool atlas_answer(struct link *link)
{
    struct atlas_entry entry = {0};
    if (!link_hear(link, &entry.region, sizeof entry.region))
        return false;
    const struct region *region = region_find(link->net, entry.region);
    entry.extent = region_extent(region);
    if (region)
        memcpy(entry.keys, region->keys, sizeof entry.keys);
    return link_say(link, &entry, sizeof entry);
}
