#include "net/keys.h"

#include <string.h>

static const struct remote_key *find_key(struct net_link *link, uint32_t region, keys_ask *ask)
{
    struct remote_keys *keys = &link->keys;
    for (uint64_t i = 0; i < least(keys->learned, REMOTE_KEYS); i++)
        if (keys->entries[i].region == region)
            return &keys->entries[i];
    if (!keys->asking)
        keys->asking = ask(link, region);
    return NULL;
}

bool keys_find(struct net_link *link, const struct net_piece *piece, keys_ask *ask, const struct remote_key **to)
{
    const struct piece_header *header = &piece->header;
    const struct remote_key *signal = *to = NULL;
    return (!header->bytes ||
            ((*to = find_key(link, header->to.region, ask)) && link_check_data(link, header, **to))) &&
           (!header->signals ||
            ((signal = find_key(link, header->signal.region, ask)) && link_check_signal(link, header, *signal)));
}

void keys_learn(struct net_link *link, struct remote_key answer)
{
    link->keys.entries[link->keys.learned++ % REMOTE_KEYS] = answer;
    link->keys.asking = false;
}

void keys_ask_again(struct net_link *link)
{
    link->keys.asking = false;
}

struct remote_key keys_answer(const struct transport *transport, uint32_t region)
{
    const struct region *found = region_find(transport, region);
    struct remote_key answer = link_describe_region(found);
    answer.region = region;
    if (found)
        memcpy(answer.keys, found->keys, sizeof answer.keys);
    return answer;
}
