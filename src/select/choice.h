/* Which way runs a call. The first of these that can serve it decides, and the cost model picks among what it leaves:
 * what the program forced; a loaded plan; a tuner plugin; a tuning table; the settings; and last, anything at all.
 * Where reductions must be reproducible, a way with an order of its own cannot serve them, whoever asks for it.
 * A chooser needs no peer and no hardware, so one can also stand for a cluster that is not there. */
#ifndef TUTTI_SELECT_CHOICE_H
#define TUTTI_SELECT_CHOICE_H

#include "algo/ways.h"
#include "device/device.h"
#include "select/table.h"

enum { REMEMBERED_CHOICES = 32, MAX_LOADED_PLANS = 4096, CHOSEN_COLLECTIVES = TUTTI_ALL_TO_ALL + 1 };

enum { TERMS_OF_CHOICE = 9 };

enum reason { BY_MODEL, BY_SETTINGS, BY_TABLE, BY_TUNER, BY_FILE, BY_PROGRAM };

enum nvls_wish { NVLS_OFF, NVLS_ON, NVLS_EMULATED };

/* The ways from `first` up to `end`. */
struct way_range {
    int first, end;
};

struct loaded_plan {
    tutti_plan *source; /* from when a setting's file is read until the chooser starts */
    struct plan direct;
    struct switched *switched; /* for each rank, if it runs in the switch; or NULL */
    uint64_t hash;
    bool offered; /* it serves the sizes that it asks for, without being forced */
    char way_names[2][PLAN_NAME_BYTES + 16];
};

/* A setting that all ranks must share, and a number that stands for its effect. */
struct term_of_choice {
    const char *setting;
    uint64_t value;
};

struct chooser {
    struct domain domain;
    struct cluster cluster;
    int one_domain[2];

    /* From the settings. */
    uint32_t algorithms[COLLECTIVE_COUNT], protocols[COLLECTIVE_COUNT]; /* a bit for each built-in way */
    uint64_t mesh_limit; /* it serves larger buffers only if nothing else can */
    bool mesh_is_off;
    bool one_order, plans_first;
    enum nvls_wish nvls;
    uint16_t nvls_allowed, plans_allowed; /* by NCCL_ALGO: a bit for each collective */
    struct term_of_choice terms[TERMS_OF_CHOICE];
    uint64_t plans_hash;

    bool is_model;                /* then it warns of files that it has no use for */
    bool has_switch, forces_nvls; /* see nvls.h */
    struct way_range forced;
    struct loaded_plan **loaded;
    int loaded_count;
    struct tuning_table table;
    struct tuner *tuner;

    uint16_t told; /* the collectives for which the log has said that a wish was passed over */
    struct outline outlines[GENERATOR_COUNT][CHOSEN_COLLECTIVES]; /* zeros until they are needed */
    struct remembered {
        uint64_t key; /* 0 for none */
        int root;
        struct schedule schedule;
    } remembered[REMEMBERED_CHOICES];
};

/* `bytes` is that of the call's count. */
struct question {
    tutti_collective collective;
    uint64_t bytes;
    int root;
};

/* ---- Its life (chooser.c). It starts as zeros, and is closed in any case. ---- */

/* Reads the settings, and the files that they name. */
tutti_status chooser_read_settings(struct chooser *chooser, int ranks);

/* Once `domain` is set, and `cluster` unless it is that one domain. `device` is NULL for one that is not there. */
tutti_status chooser_start(struct chooser *chooser, const struct device *device, uint64_t comm_hash);
void chooser_close(struct chooser *chooser);

/* Each is 0 unless it is in use. */
struct advisers {
    uint64_t table, tuner;
};

/* The second takes every rank's, and drops what any lacks. Every rank gets the same status. */
struct advisers chooser_advisers(const struct chooser *chooser);
tutti_status chooser_keep_advisers(struct chooser *chooser, const struct advisers *all);

/* Gives the plan's place among the loaded ones. One that is there already is not added again. */
tutti_status chooser_add_plan(struct chooser *chooser, const tutti_plan *plan, bool offered, int *place);

/* What a tuning table must have been measured on. */
void describe_hardware(const struct domain *domain, const struct device *device, char text[HARDWARE_BYTES]);

/* ---- Choosing (choice.c), for any collective but all_to_all_v ---- */

/* Valid until the next call. One of no blocks means that nothing can serve it. */
const struct schedule *chooser_pick(struct chooser *chooser, struct question question);
void chooser_forget(struct chooser *chooser);

/* The same without the memory, and with `forced` for the program's wish. False if no way can serve the call. */
bool chooser_decide(struct chooser *chooser, struct question question, struct way_range forced, struct schedule *best);

/* Why the switch is not to take over a sum or a copy that has this schedule; or NULL. It takes those that the cost
 * model would stage, unless it is named. Packets are quicker for the rest. */
const char *chooser_objection_to_switch(const struct chooser *chooser, tutti_collective collective,
                                        const struct schedule *schedule);

/* Why the way cannot run the call; or NULL, with its schedule. */
const char *chooser_try(struct chooser *chooser, struct question question, int way, struct schedule *schedule);

/* Why a way that can run the call is not to, unless it is forced; or NULL. */
const char *chooser_objection(const struct chooser *chooser, struct question question, int way);

const char *chooser_way_name(const struct chooser *chooser, int way);
struct recipe chooser_recipe(const struct chooser *chooser, enum generator generator, struct question question);

/* Bytes that hold all the programs that a rank could need for the built-in plans, in any calls with any roots. It needs
 * only the settings, `domain` and `cluster`. */
uint64_t chooser_program_room(const struct chooser *chooser);

/* Of a plan's way. NULL if it is too large to build. */
const struct outline *chooser_outline(struct chooser *chooser, tutti_collective collective, int way);

static inline int chooser_ranks(const struct chooser *chooser)
{
    return chooser->cluster.firsts[chooser->cluster.domains];
}

static inline struct loaded_plan *chooser_loaded(const struct chooser *chooser, int way)
{
    return chooser->loaded[(way - FIRST_LOADED_WAY) / 2];
}

static inline struct way_range loaded_ways(int place)
{
    return (struct way_range){FIRST_LOADED_WAY + 2 * place, FIRST_LOADED_WAY + 2 * place + 2};
}

#endif
