#include "init/net_setup.h"

#include <stdlib.h>

#include "health/fault.h"
#include "init/log_lines.h"
#include "proxy/dock.h"

struct card {
    struct net_card net;
    uint64_t megabits;
};

/* What orders a kernel's read of a box before the network's write two calls later may run through other processes
 * alone, where ThreadSanitizer cannot follow. */
static void excuse_inboxes(const struct remote *remote)
{
#ifdef __SANITIZE_THREAD__
    void AnnotateBenignRaceSized(const char *file, int line, const void *memory, size_t bytes, const char *name);
    AnnotateBenignRaceSized(__FILE__, __LINE__, remote->boxes, remote_outbox(&remote->layout), "inboxes");
#else
    (void)remote;
#endif
}

static void start_counters(struct remote_words *words, const struct remote_layout *layout)
{
    words->status.begun = words->status.finished = FIRST_SEQUENCE;
    for (size_t i = 0; FIRST_COUNTER_BYTE && i < (size_t)layout->ranks << layout->lane_shift; i++) {
        struct remote_lane *lane = remote_lane_at(words, layout, 0, 0) + i;
        lane->credits = lane->sent = lane->received = UINT64_MAX;
    }
}

static tutti_status open_dock(tutti_comm *comm, struct card *card)
{
    const struct remote_layout *layout = &comm->remote.layout;
    const struct dock_options options = {
        .net = {.rank = comm->rank,
                .ranks = comm->size,
                .secret = secret_derive_text(bootstrap_secret(comm->bootstrap), "network"),
                .device = comm->device,
                .slot = comm->paths.slot,
                .slots = comm->paths.slots,
                .patience = (uint64_t)(comm->options.timeout * SECOND),
                .nearness = paths_nearness,
                .context = comm},
        .word_bytes = remote_word_bytes(layout),
        .box_bytes = remote_bytes(layout),
        .first_ticket = FIRST_TICKET,
        .tickets = comm->context.state->tickets,
        .trace = comm->trace,
    };
    const tutti_status status = dock_open(&options, &comm->dock, &card->net);
    if (status != TUTTI_OK)
        return status;
    const struct dock_view *view = dock_view(comm->dock);
    start_counters((struct remote_words *)view->words_on_host, layout);
    comm->remote.words = (struct remote_words *)view->words;
    comm->remote.boxes = view->boxes;
    comm->remote.queue = view->queue;
    excuse_inboxes(&comm->remote);
    const struct net_traits *traits = net_traits(dock_lock(comm->dock));
    card->megabits = traits->megabits;
    log_network(traits);
    dock_unlock(comm->dock);
    return TUTTI_OK;
}

/* Every rank must model the same network, so the slowest adapters count. Meeting makes sure of one kind. */
static tutti_status meet_peers(tutti_comm *comm, const struct card *cards)
{
    struct domain *domain = &comm->machine.domain;
    struct net *net = dock_lock(comm->dock);
    tutti_status status = TUTTI_OK;
    uint64_t megabits = UINT64_MAX;
    for (int rank = 0; rank < comm->size && status == TUTTI_OK; rank++) {
        megabits = least(megabits, cards[rank].megabits);
        if (placement_member(&comm->paths.placement, rank) < 0)
            status = net_meet(net, rank, &cards[rank].net);
    }
    const struct net_traits *traits = net_traits(net);
    domain->network = traits->kind == NET_TCP ? NETWORK_TCP : NETWORK_RDMA;
    if (megabits && (traits->kind == NET_TCP || domain->adapter_rate <= 0))
        domain->adapter_rate = (double)megabits / 8;
    dock_unlock(comm->dock);
    return status;
}

static void plan_meeting(tutti_comm *comm)
{
    const struct paths *paths = &comm->paths;
    const int domains = paths->placement.cluster.domains;
    struct meeting *meeting = &comm->meeting;
    for (int reach = 1; reach < domains; reach *= 2, meeting->stages++) {
        meeting->to[meeting->stages] =
            paths->placement.members[paths->placement.cluster.firsts[(paths->placement.domain + reach) % domains]];
        meeting->from[meeting->stages] =
            paths->placement
                .members[paths->placement.cluster.firsts[(paths->placement.domain + domains - reach) % domains]];
    }
}

tutti_status docking_open(tutti_comm *comm, struct deadline deadline)
{
    struct card own = {0}, *cards = calloc(comm->size, sizeof *cards);
    tutti_status status = cards ? open_dock(comm, &own) : fail_system("rank %d cannot allocate its cards", comm->rank);
    if (status == TUTTI_OK)
        status = bootstrap_all_gather(comm->bootstrap, &own, sizeof own, cards, deadline);
    if (status == TUTTI_OK)
        status = meet_peers(comm, cards);
    free(cards);
    pthread_t proxy;
    if (status == TUTTI_OK && (status = dock_start(comm->dock, &proxy)) == TUTTI_OK)
        paths_settle(&comm->paths, proxy);
    plan_meeting(comm);
    return status;
}
