/* An MoE exchange, as the host knows it. The API owns it and its window, and calls only borrow it. */
#ifndef TUTTI_ALGO_MOE_H
#define TUTTI_ALGO_MOE_H

#include "abi/moe.h"
#include "algo/resources.h"
#include "mem/window.h"

/* The window holds the slots, and then the tables of `network`. */
struct moe {
    struct moe_shape shape;
    struct moe_layout layout;
    struct moe_network network;
    int slots;
    int blocks;            /* the same in every call, since teams pair with the peers' */
    uint32_t message_tile; /* tokens in a message between domains; 0 if there is one domain */
    uint64_t bytes;        /* of the window */
    const struct window *window;
};

/* Completes one whose shape and slots are set, all ranks alike. Gives NULL, or why the machine cannot run it. */
const char *moe_lay_out(const struct machine *machine, struct moe *moe);

/* Gives it its window, of zeros. */
tutti_status moe_attach(const struct resources *resources, struct moe *moe, const struct window *window);

static inline char *moe_slot(const struct moe *moe, int member, int slot)
{
    return moe->window->of[member].address + (uint64_t)slot * moe->layout.bytes;
}

/* The arrays that the user gets. */
static inline const struct moe_rows *moe_output(const struct moe *moe)
{
    return moe->shape.by_expert ? &moe->layout.by_expert : &moe->layout.by_rank;
}

#endif
