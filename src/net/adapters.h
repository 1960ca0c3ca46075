/* Which of a host's adapters a rank takes. */
#ifndef TUTTI_NET_ADAPTERS_H
#define TUTTI_NET_ADAPTERS_H

#include "net/transport.h"

struct net_adapter {
    int id;    /* the transport's */
    int index; /* in the list that adapters_choose() was given */
    char name[72];
    uint64_t megabits;
    struct net_nearness nearness;
};

struct net_adapter adapter_describe(const struct transport *transport, int id, const char *name, const char *pci_path,
                                    uint64_t megabits);

/* Moves this rank's share of the nearest ones to the front, and returns how many that is: 1 to MAX_ADAPTERS. Fills in
 * the traits' name after `network`, their speed, and gpu_direct if nothing but the transport could stand against it. */
int adapters_choose(struct transport *transport, struct net_adapter *adapters, int count);

#endif
