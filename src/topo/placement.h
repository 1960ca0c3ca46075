/* Where a communicator's ranks lie. Init fills it in, and the other layers only read it. */
#ifndef TUTTI_TOPO_PLACEMENT_H
#define TUTTI_TOPO_PLACEMENT_H

/* How the ranks of a domain reach each other's memory. Best first. */
enum path {
    PATH_FABRIC, /* GPUs of several hosts, by fabric handles */
    PATH_DIRECT, /* the devices' own memory, by descriptors; also that of a rank that is alone */
    PATH_HOST,   /* GPUs whose heaps lie in pinned host memory */
    PATH_COUNT
};

/* Domain d has the places from firsts[d] up to firsts[d + 1]. */
struct cluster {
    int domains;
    const int *firsts;
};

static inline int cluster_domain_of(struct cluster cluster, int place)
{
    int low = 0;
    for (int high = cluster.domains; high - low > 1;)
        *(cluster.firsts[(low + high) / 2] <= place ? &low : &high) = (low + high) / 2;
    return low;
}

/* Domains are cut into parts of so many ranks only if that divides them all, and makes several. Otherwise 1. */
static inline int cluster_part(struct cluster cluster, int part)
{
    for (int domain = 1; domain <= cluster.domains; domain++)
        if (part < 1 || part >= cluster.firsts[cluster.domains] || cluster.firsts[domain] % part)
            return 1;
    return part;
}

struct rank_place {
    int domain;
    int member;  /* its number in the domain */
    int ordinal; /* of its device */
};

struct placement {
    /* Domains have at most MAX_RANKS ranks, and are numbered by their lowest. `firsts` indexes the next two. */
    struct cluster cluster;
    int *members; /* ranks, ascending in each domain: the order of the heaps, and of the mesh's folds */
    int *ring;    /* the same, as a ring along the real links; equal places in two domains are on one rail */
    struct rank_place *places;

    /* This rank's. */
    int rank, size;
    int domain, member, member_count;
    const int *neighbours; /* its domain's part of `members` */
    enum path path;
    int ranks_on_device;
};

/* The rank's number in this one's domain, or -1. */
static inline int placement_member(const struct placement *placement, int rank)
{
    const struct rank_place *place = &placement->places[rank];
    return place->domain == placement->domain ? place->member : -1;
}

#endif
