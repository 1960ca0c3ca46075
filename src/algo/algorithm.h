/* The table of algorithms. Each has one row, and one file in this folder with all that the host knows of it. Selection
 * finds a row by id, in algorithm_try_id(), or by a rule of its own; the chosen row then builds its launches. */
#ifndef TUTTI_ALGO_ALGORITHM_H
#define TUTTI_ALGO_ALGORITHM_H

#include "abi/kernels.h"
#include "abi/mesh.h"
#include "abi/moe.h"
#include "abi/p2p.h"
#include "algo/call.h"
#include "algo/resources.h"

/* Who decided, in rising order of precedence. */
enum choice_source { BY_MODEL, BY_SETTINGS, BY_TABLE, BY_TUNER, BY_FILE, BY_PROGRAM };

/* How a call is to run. All ranks make the same one. */
struct choice {
    const struct algorithm *algorithm;
    const struct loaded_plan *loaded; /* NULL if it is built in */
    uint16_t id;
    uint8_t source;
    bool passed_over; /* what was forced could not serve the call */
    int blocks;
    double microseconds;

    /* What the row's estimate() leaves for its build(). */
    const struct outline *outline; /* of a plan */
    int teams, threads;            /* in each block */
    uint32_t piece;                /* bytes of each slice that a team moves at a time */
    uint32_t pieces;               /* how many times it does */
    uint32_t row;                  /* bytes that a slot keeps for each sender */
    bool small;                    /* its packets fit a small slot, so it can share a launch */
    uint8_t instances;             /* of a plan: how many run side by side */
    uint32_t rows;                 /* in a piece, if the mesh fuses the call's epilogue; otherwise 0 */
    /* The unrolled kernel's grid, or zeros. `moving_threads` of a block's threads move data. */
    uint16_t unrolled_blocks, unrolled_threads, moving_threads;
    uint16_t stagger; /* nanoseconds between the starts of a block's teams there */
};

/* A call and its choice, until they are launched. In an array of them, the sends and receives come last. */
struct task {
    struct call call;
    struct choice choice;
    int position;       /* in its group */
    bool is_summed;     /* only its epilogue's launch is left */
    void *launch_event; /* the user's, or NULL */

    /* The row's own. They start as zeros. */
    const struct program *program;
    uint64_t progress; /* where it takes several launches */
    bool bounces;      /* a receive lands at `bounce` first: see algo/bounce.h */
    char *bounce;
};

struct kernel_launch {
    int kernel;
    struct grid grid; /* of no blocks if there is nothing to do */
    double microseconds;
    const char *remark; /* build() may set it, for the log. It begins with a comma */
    union {
        char arguments; /* where they begin, whichever they are */
        struct packets_arguments packets;
        struct batch_arguments batch;
        struct direct_arguments direct;
        struct norm_arguments norm;
        struct norm_packets_arguments norm_packets;
        struct norm_staged_arguments norm_staged;
        struct plan_arguments plan;
        struct messages_arguments messages;
        struct upload_arguments upload;
        struct small_p2p_arguments small_p2p;
        struct moe_arguments moe;
    };
};

struct algorithm {
    /* Both are pure, and give the reason why the algorithm cannot run the call, or NULL. `choice` comes with its id,
     * and estimate() adds the grid and the time. They read no buffer's address, and nothing that differs between ranks.
     * selector_choose() caches their answer. */
    const char *(*supports)(const struct machine *machine, const struct call *call, const struct choice *choice);
    const char *(*estimate)(const struct machine *machine, const struct call *call, struct choice *choice);

    /* Builds the next launch of the first task, which those after it may share. Returns how many tasks it completes. */
    int (*build)(struct resources *resources, struct task *tasks, int count, struct kernel_launch *launch);

    /* The rest may be NULL. prepare() does what could fail or wait, before any of the tasks is launched. It is called
     * for each collective, and once for all sends and receives. */
    tutti_status (*prepare)(struct resources *resources, struct task *tasks, int count);
    tutti_status (*open)(struct resources *resources);
    void (*close)(struct resources *resources);
    const char *log_name; /* of a row without a cost model. The log then gives the launch's grid, and no time */
};

#define DECLARE_ROW(constant, row, ...) extern const struct algorithm row##_algorithm;
FOR_EACH_VARIANT(DECLARE_ROW)
extern const struct algorithm plan_algorithm, nvls_algorithm, p2p_algorithm, moe_algorithm;

/* At init and at the end. Resources of zeros may be closed. */
tutti_status algorithms_open(struct resources *resources);
void algorithms_close(struct resources *resources);

/* Why the choice's row cannot run the call; or NULL, with the choice complete. */
const char *algorithm_try(const struct machine *machine, const struct call *call, struct choice *choice);

/* The same, starting from the id of a variant or of a plan. */
const char *algorithm_try_id(const struct machine *machine, const struct call *call, int id, struct choice *choice);

const char *choice_name(const struct choice *choice);

/* Whether a machine's reductions follow a tree of several levels. If not, the mesh's order is the machine's. */
static inline bool machine_has_levels(const struct machine *machine)
{
    return machine->cluster.domains > 1 || machine->domain.part > 1;
}

/* The built-in ids that reduce in the machine's order. Between them they serve every size. */
uint64_t ids_in_order(const struct machine *machine);

/* The machine's domain, with its bounds on blocks narrowed to what the call demands. */
static inline struct domain domain_for(const struct machine *machine, const struct call *call)
{
    struct domain domain = machine->domain;
    if (call->constraints.blocks)
        domain.min_blocks = domain.max_blocks =
            (int)clamp(call->constraints.blocks, domain.min_blocks, domain.max_blocks);
    return domain;
}

#define NO_FORM "it has no form for this collective"
#define NO_PEERS "one rank has nothing to send"
#define NO_ROOM_FOR_PACKETS "its packets do not fit the heap"

#endif
