/* MoE exchanges whose every input is a function of a seed, so that each rank knows what all the others give; and the
 * reference that judges their results. */
#ifndef TUTTI_TESTS_MOE_MODEL_H
#define TUTTI_TESTS_MOE_MODEL_H

#include "collectives/team.h"

enum routing { EVEN, SPARSE, TO_ONE_RANK, ROUTINGS };
enum place { IN_OWN_MEMORY, IN_RESULTS, IN_TOKENS, PLACES };
enum { MOST_CHOICES = 64 };

struct exchange {
    struct team *team;
    tutti_moe_options options;
    tutti_moe *moe;
    size_t width, row_bytes, result_bytes;
    int local; /* experts */
};

/* One dispatch and its combine. */
struct step {
    const struct exchange *exchange;
    int slot;
    uint64_t seed;
    enum routing routing;
    int tokens; /* of every rank, or -1 for numbers that differ */
    enum place place;
    bool weighted, misaligned;

    tutti_moe_arrays arrays;
    char *x, *scales, *ids, *weights, *results, *y;
};

char *image_of(const struct team *team, const char *memory);

/* What is at that address of the device. It lasts until the next call with the same `at`. */
const void *download(struct team *team, size_t at, const void *memory, size_t bytes);

tutti_moe_options options_of(int experts, int top_k, int hidden, int max_tokens, tutti_moe_layout layout);

/* Buffers then start from the beginning of the team's memory. */
struct exchange open_exchange(struct team *team, tutti_moe_options options);

/* Places the step's buffers, and writes its inputs. */
struct step prepare(struct step step);

/* Ranks may differ in where their results are, and in their alignment. */
struct step random_step(const struct exchange *exchange, int slot);

void write_inputs(const struct step *step);

tutti_status dispatch(const struct step *step);

/* Writes the experts' results, with NaN in the empty rows; and first, if it `checks`, checks what they were given. */
void run_experts(const struct step *step, bool checks);

tutti_status combine(const struct step *step);

void check_y(const struct step *step);

/* After a dispatch: runs the experts, combines, and checks both. It overwrites the results as soon as it may. */
void finish(const struct step *step);

#endif
