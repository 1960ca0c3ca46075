/* MSCCL++'s JSON. An operation becomes one step or a few. A pipeline is read as one turn of its loop, which is how it
 * runs on a message of one unit; and where blocks share an operation, all chunks are cut finer so that each has its
 * own. */
#include <stdlib.h>
#include <string.h>

#include "plan/import/formats.h"

enum channel_type { MEMORY, PORT, SWITCH, NO_CHANNEL, CHANNEL_TYPES };
enum { MAX_TABLE = 4096, MAX_BARRIERS = 64, MAX_BARRIER_BLOCKS = 1024, MAX_FINENESS = 1 << 12 };

/* A signal's index is its number among those of its kind, times this, plus the kind. MEMORY and PORT are two. */
enum { SEMAPHORE = 2, BARRIER_ARRIVAL, BARRIER_RELEASE, SIGNAL_KINDS };

enum action { MOVES_EACH, MOVES_ALL, SIGNALS, WAITS, RELEASES, ACQUIRES, SYNCS, BARRIER, NOTHING, REPEATS };

/* The operands from these places on are packets. */
enum { NEVER = MAX_TABLE };

static const struct operation {
    const char *name;
    enum action action;
    size_t packet_sources, packet_targets;
    uint32_t flags;
    bool signals; /* on a port channel */
} operations[] = {
    {"nop", .action = SYNCS},
    {"barrier", .action = BARRIER},
    {"signal", .action = SIGNALS},
    {"wait", .action = WAITS},
    {"rlxsignal", SIGNALS, .flags = STEP_RELAXED},
    {"rlxwait", WAITS, .flags = STEP_RELAXED},
    {"flush", .action = NOTHING},
    {"sem_acquire", .action = ACQUIRES},
    {"sem_release", .action = RELEASES},
    {"pipeline", .action = REPEATS},
    {"copy", MOVES_EACH, NEVER, NEVER, STEP_LOOSE, false},
    {"put", MOVES_EACH, NEVER, NEVER, STEP_LOOSE, false},
    {"get", MOVES_EACH, NEVER, NEVER, STEP_LOOSE, false},
    {"pws", MOVES_EACH, NEVER, NEVER, STEP_LOOSE, true},
    {"pwsf", MOVES_EACH, NEVER, NEVER, STEP_LOOSE, true},
    {"re", MOVES_ALL, NEVER, NEVER, STEP_LOOSE, false},
    {"res", MOVES_ALL, NEVER, NEVER, STEP_LOOSE, false},
    {"rre", MOVES_ALL, NEVER, NEVER, STEP_LOOSE, false},
    {"rres", MOVES_ALL, NEVER, NEVER, STEP_LOOSE, false},
    {"cpkt", MOVES_EACH, NEVER, 0, STEP_LOOSE, false},
    {"upkt", MOVES_EACH, 0, NEVER, STEP_LOOSE, false},
    {"ppkt", MOVES_EACH, NEVER, 0, STEP_LOOSE, false},
    {"rppkt", MOVES_EACH, 0, 0, STEP_LOOSE, false},
    {"repkt", MOVES_ALL, 1, 1, STEP_LOOSE, false},
    {"respkt", MOVES_ALL, 1, 1, STEP_LOOSE, false},
    {"recpkt", MOVES_ALL, 1, 1, STEP_LOOSE, false},
    {"recspkt", MOVES_ALL, 1, 1, STEP_LOOSE, false},
    {"glres", MOVES_ALL, NEVER, NEVER, STEP_LOOSE, false},
    {"gstore", MOVES_ALL, NEVER, NEVER, STEP_LOOSE, false},
    {"gstorepkt", MOVES_ALL, 0, 0, STEP_LOOSE, false},
};

struct mscclpp_channel {
    int peer;
    uint32_t number;                  /* among the rank's of its type to that peer, which pairs it with the peer's */
    const struct json *entry, *ranks; /* of a switch channel */
};

struct mscclpp_barrier {
    uint32_t count;
    uint32_t blocks[MAX_BARRIER_BLOCKS];
};

struct mscclpp_semaphore {
    uint32_t spare;           /* what is left of its first value */
    uint32_t acquires, block; /* how many there are, and the block of the latest */
    bool is_shared;           /* several blocks acquire it */
};

struct mscclpp_reader {
    struct document *document;
    struct plan *plan;
    uint32_t fineness;
    int rank;
    uint32_t block, number;
    const struct json *remote_buffers, *threadblock;
    struct mscclpp_channel channels[NO_CHANNEL][MAX_TABLE];
    uint32_t channel_counts[NO_CHANNEL];
    uint32_t semaphore_count;
    struct mscclpp_semaphore semaphores[MAX_TABLE];
    struct mscclpp_barrier barriers[MAX_BARRIERS];
};

static bool is_ok(const struct mscclpp_reader *r)
{
    return r->document->status == TUTTI_OK;
}

#define REFUSE_OP(r, op, format, ...) \
    document_fail((r)->document, op, STEP_FORMAT ": " format, (r)->rank, (int)(r)->block, (r)->number, __VA_ARGS__)

static int choose(struct mscclpp_reader *r, const struct json *object, const char *key, const char *const *words,
                  int count)
{
    const char *word = get_text(r->document, object, key);
    for (int i = 0; i < count; i++)
        if (strcmp(word, words[i]) == 0)
            return i;
    document_fail(r->document, object, "\"%s\" is \"%.40s\", not one such as \"%s\" or \"%s\"", key, word, words[0],
                  words[1]);
    return 0;
}

static enum channel_type channel_type(struct mscclpp_reader *r, const struct json *object, const char *key)
{
    static const char *const names[CHANNEL_TYPES] = {"memory", "port", "switch", "none"};
    return has_key(object, key) ? choose(r, object, key, names, CHANNEL_TYPES) : NO_CHANNEL;
}

static enum plan_place buffer_type(struct mscclpp_reader *r, const struct json *object, const char *key)
{
    static const char *const names[] = {[PLACE_INPUT] = "i", [PLACE_OUTPUT] = "o", [PLACE_SCRATCH] = "s"};
    return choose(r, object, key, names, 3);
}

/* An operation's ids count along its block's lists, whose entries count along the rank's tables. */
static uint32_t through_block(struct mscclpp_reader *r, const struct json *op, const char *const keys[3],
                              enum channel_type type, uint64_t id, uint64_t bound)
{
    struct document *d = r->document;
    const struct json *lists = get_array_if_any(d, r->threadblock, keys[0]);
    for (size_t i = 0, passed = 0; i < least(count_items(d, lists), MAX_BARRIERS); i++) {
        const struct json *list = get_item(d, lists, i, json_type_object),
                          *ids = get_value(d, list, keys[2], json_type_array);
        if (channel_type(r, list, keys[1]) != type)
            continue;
        if (id - passed < count_items(d, ids))
            return get_index(d, ids, id - passed, bound, "entry in the rank's table with the number");
        passed += count_items(d, ids);
    }
    REFUSE_OP(r, op, "its block has no entry %u of that type in \"%s\"", (unsigned)id, keys[0]);
    return 0;
}

static const struct mscclpp_channel *channel_of(struct mscclpp_reader *r, const struct json *op, enum channel_type type,
                                                uint64_t id)
{
    static const char *const keys[] = {"channels", "channel_type", "channel_ids"};
    type = type == NO_CHANNEL ? MEMORY : type;
    return &r->channels[type][through_block(r, op, keys, type, id, r->channel_counts[type])];
}

static void begin(struct mscclpp_reader *r, const struct json *op, uint32_t count, uint32_t flags)
{
    plan_add_step(r->plan,
                  (struct plan_step){.count = count, .number = r->number, .line = line_of(op), .flags = flags});
    if (r->plan->overflowed)
        document_fail(r->document, op, "it is past the limit of %d steps and %d operands", PLAN_MAX_STEPS,
                      PLAN_MAX_OPERANDS);
}

/* ---- Data ---- */

/* The share of an operation that this block does, in fine chunks. */
struct block_share {
    uint64_t size, skipped, count;
};

static struct block_share share_of(struct mscclpp_reader *r, const struct json *op, const struct json *operand)
{
    struct document *d = r->document;
    const struct json *group = has_key(op, "tbg_info") ? get_value(d, op, "tbg_info", json_type_object) : NULL;
    const uint64_t size = get_number(d, operand, "size", 0, PLAN_MAX_CHUNKS / r->fineness);
    const uint64_t blocks = group ? get_number(d, group, "tbg_size", 1, MAX_FINENESS) : 1;
    const uint64_t count = size * r->fineness / blocks;
    return (struct block_share){size, group ? count * get_number(d, group, "tb_id", 0, blocks - 1) : 0, count};
}

/* A multicast of packets reaches its own source too, and leaves it as it is. */
static bool is_first_source(const struct plan *plan, struct plan_operand operand)
{
    const struct plan_step *step = &plan->steps[plan->step_count - 1];
    const struct plan_operand *first = step->sources ? &plan->operands[step->first] : NULL;
    return first && first->place == operand.place && first->rank == operand.rank && first->index == operand.index;
}

static void add_operand(struct mscclpp_reader *r, const struct json *op, const struct json *operand,
                        struct block_share share, bool is_source, bool packets)
{
    static const char *const keys[] = {"remote_buffer_refs", "access_channel_type", "remote_buffer_ids"};
    struct document *d = r->document;
    const uint64_t index = get_number(d, operand, "index", 0, PLAN_MAX_CHUNKS / r->fineness);
    const struct json *ranks = NULL;
    enum plan_place place;
    int rank = r->rank;
    if (has_key(operand, "switch_channel_id")) {
        const struct mscclpp_channel *channel =
            channel_of(r, op, SWITCH, get_number(d, operand, "switch_channel_id", 0, MAX_TABLE));
        place = is_ok(r) ? buffer_type(r, channel->entry, has_key(channel->entry, "buff") ? "buff" : "buffer_type")
                         : PLACE_INPUT;
        ranks = channel->ranks;
        r->plan->needs_switch = true;
    } else if (has_key(operand, "buffer_id")) {
        uint32_t entry =
            through_block(r, op, keys, channel_type(r, op, "channel_type"),
                          get_number(d, operand, "buffer_id", 0, MAX_TABLE), count_items(d, r->remote_buffers));
        const struct json *buffer = get_item(d, r->remote_buffers, entry, json_type_object);
        place = buffer_type(r, buffer, "type");
        rank = (int)get_number(d, buffer, "rank", 0, r->plan->ranks - 1);
    } else {
        place = buffer_type(r, operand, "type");
    }
    if (packets && place != PLACE_SCRATCH)
        REFUSE_OP(r, op, "%s", "packets must lie in scratch");
    if (get_number(d, operand, "size", 0, UINT32_MAX) != share.size)
        REFUSE_OP(r, op, "%s", "its operands differ in size");
    for (size_t i = 0; i < (ranks ? count_items(d, ranks) : is_ok(r)) && !r->plan->overflowed; i++) {
        const struct plan_operand next = {packets ? PLACE_PACKETS : place,
                                          ranks ? (int)get_index(d, ranks, i, r->plan->ranks, "rank") : rank,
                                          .index = index * r->fineness + share.skipped};
        if (is_source || !packets || !is_first_source(r->plan, next))
            plan_add_operand(r->plan, is_source, next.place, next.rank, next.index);
    }
}

static void add_signals(struct mscclpp_reader *r, const struct json *op, bool waits)
{
    const enum channel_type type = channel_type(r, op, "channel_type");
    const struct json *ids = get_value(r->document, op, "channel_ids", json_type_array);
    for (size_t i = 0; type <= PORT && i < count_items(r->document, ids); i++) {
        const struct mscclpp_channel *channel =
            channel_of(r, op, type, get_index(r->document, ids, i, MAX_TABLE, "channel"));
        plan_add_operand(r->plan, waits, PLACE_SIGNAL, channel->peer, channel->number * SIGNAL_KINDS + type);
    }
}

/* On a port channel, the threads that signal are those that put, and packets are sent as they lie. */
static void read_move(struct mscclpp_reader *r, const struct json *op, struct operation operation)
{
    struct document *d = r->document;
    const struct json *sources = get_value(d, op, "src_buff", json_type_array);
    const struct json *targets = get_value(d, op, "dst_buff", json_type_array);
    const bool each = operation.action == MOVES_EACH, port = channel_type(r, op, "channel_type") == PORT;
    const size_t source_count = count_items(d, sources), target_count = count_items(d, targets);
    if (!source_count || !target_count || (each && source_count != target_count && source_count != 1))
        REFUSE_OP(r, op, "it has %zu sources and %zu targets", source_count, target_count);
    if (port && operation.packet_targets == 0)
        operation.packet_sources = 0;
    for (size_t n = 0; is_ok(r) && n < (each ? target_count : 1); n++) {
        const size_t first = each && source_count > 1 ? n : 0;
        const struct block_share share = share_of(r, op, get_item(d, sources, first, json_type_object));
        begin(r, op, share.count, port ? 0 : operation.flags);
        for (size_t i = first; i < (each ? first + 1 : count_items(d, sources)); i++)
            add_operand(r, op, get_item(d, sources, i, json_type_object), share, true, i >= operation.packet_sources);
        for (size_t i = n; i < (each ? n + 1 : count_items(d, targets)); i++)
            add_operand(r, op, get_item(d, targets, i, json_type_object), share, false, i >= operation.packet_targets);
    }
    if (port && operation.signals) {
        begin(r, op, 0, 0);
        add_signals(r, op, false);
    }
}

/* ---- Ordering within a rank ---- */

static void add_semaphores(struct mscclpp_reader *r, const struct json *op, bool acquires)
{
    const struct json *ids = get_value(r->document, op, "semaphore_ids", json_type_array);
    for (size_t i = 0; i < count_items(r->document, ids); i++) {
        const uint32_t id = get_index(r->document, ids, i, r->semaphore_count, "semaphore");
        if (acquires && r->semaphores[id].spare)
            r->semaphores[id].spare--;
        else
            plan_add_operand(r->plan, acquires, PLACE_SIGNAL, r->rank, id * SIGNAL_KINDS + SEMAPHORE);
    }
}

static void note_acquires(struct mscclpp_reader *r, const struct json *op)
{
    if (strcmp(get_text(r->document, op, "name"), "sem_acquire") != 0)
        return;
    const struct json *ids = get_value(r->document, op, "semaphore_ids", json_type_array);
    for (size_t i = 0; i < count_items(r->document, ids); i++) {
        struct mscclpp_semaphore *semaphore =
            &r->semaphores[get_index(r->document, ids, i, r->semaphore_count, "semaphore")];
        semaphore->is_shared |= semaphore->acquires++ && semaphore->block != r->block;
        semaphore->block = r->block;
    }
}

/* Any of several blocks may be the one that gets a first value. So the rank's first block begins by signalling it. */
static void signal_first_values(struct mscclpp_reader *r)
{
    for (uint32_t id = 0; id < r->semaphore_count; id++) {
        struct mscclpp_semaphore *semaphore = &r->semaphores[id];
        if (!semaphore->is_shared || !semaphore->spare)
            continue;
        begin(r, r->threadblock, 0, 0);
        for (uint32_t i = 0; i < least(semaphore->spare, semaphore->acquires); i++)
            plan_add_operand(r->plan, false, PLACE_SIGNAL, r->rank, id * SIGNAL_KINDS + SEMAPHORE);
        semaphore->spare = 0;
    }
}

/* The barrier's first block waits for the others, and then lets them go. */
static void read_barrier(struct mscclpp_reader *r, const struct json *op)
{
    const uint32_t id = get_number(r->document, op, "barrier_id", 0, MAX_BARRIERS - 1);
    const uint32_t count = get_number(r->document, op, "num_threadblocks", 1, MAX_BARRIER_BLOCKS);
    const struct mscclpp_barrier *barrier = &r->barriers[id];
    if (count != barrier->count)
        REFUSE_OP(r, op, "%s: barrier %u is for %u blocks, but %u use it", count > barrier->count ? "deadlock" : "race",
                  id, count, barrier->count);
    const bool leads = barrier->blocks[0] == r->block;
    for (int kind = BARRIER_ARRIVAL; kind <= BARRIER_RELEASE && is_ok(r); kind++) {
        begin(r, op, 0, STEP_SYNCS);
        for (uint32_t i = 1; i < count; i++)
            if (leads || barrier->blocks[i] == r->block)
                plan_add_operand(r->plan, leads == (kind == BARRIER_ARRIVAL), PLACE_SIGNAL, r->rank,
                                 (i * MAX_BARRIERS + id) * SIGNAL_KINDS + kind);
    }
}

/* ---- Blocks ---- */

static void read_op(struct mscclpp_reader *r, const struct json *op)
{
    const char *name = get_text(r->document, op, "name");
    const struct operation *operation = operations, *end = operations + sizeof operations / sizeof *operations;
    while (operation < end && strcmp(name, operation->name) != 0)
        operation++;
    if (operation == end) {
        REFUSE_OP(r, op, "there is no operation \"%.40s\"", name);
    } else if (operation->action == MOVES_EACH || operation->action == MOVES_ALL) {
        read_move(r, op, *operation);
    } else if (operation->action == BARRIER) {
        read_barrier(r, op);
    } else if (operation->action != REPEATS) {
        begin(r, op, 0, operation->action == SYNCS ? STEP_SYNCS : operation->flags);
        if (operation->action == SIGNALS || operation->action == WAITS)
            add_signals(r, op, operation->action == WAITS);
        else if (operation->action == RELEASES || operation->action == ACQUIRES)
            add_semaphores(r, op, operation->action == ACQUIRES);
    }
    r->number++;
}

static void note_barrier(struct mscclpp_reader *r, const struct json *op)
{
    if (!has_key(op, "barrier_id"))
        return;
    struct mscclpp_barrier *barrier = &r->barriers[get_number(r->document, op, "barrier_id", 0, MAX_BARRIERS - 1)];
    if (barrier->count < MAX_BARRIER_BLOCKS && (!barrier->count || barrier->blocks[barrier->count - 1] != r->block))
        barrier->blocks[barrier->count++] = r->block;
}

static void note_fineness(struct mscclpp_reader *r, const struct json *op)
{
    if (!has_key(op, "tbg_info"))
        return;
    const struct json *group = get_value(r->document, op, "tbg_info", json_type_object);
    const uint32_t blocks = get_number(r->document, group, "tbg_size", 1, MAX_FINENESS), before = r->fineness;
    while (r->fineness % blocks && r->fineness + before <= MAX_FINENESS)
        r->fineness += before;
    if (r->fineness % blocks)
        document_fail(r->document, op, "its groups of blocks cut a chunk into more than %d parts", MAX_FINENESS);
}

static void visit_ops(struct mscclpp_reader *r, const struct json *holder,
                      void (*visit)(struct mscclpp_reader *r, const struct json *op))
{
    const struct json *ops = get_value(r->document, holder, "ops", json_type_array);
    for (size_t i = 0; i < count_items(r->document, ops); i++) {
        const struct json *op = get_item(r->document, ops, i, json_type_object);
        visit(r, op);
        if (strcmp(get_text(r->document, op, "name"), "pipeline") == 0)
            visit_ops(r, op, visit);
    }
}

static void visit_blocks(struct mscclpp_reader *r, const struct json *gpu,
                         void (*visit)(struct mscclpp_reader *r, const struct json *op))
{
    const struct json *blocks = get_value(r->document, gpu, "threadblocks", json_type_array);
    for (size_t i = 0; i < count_items(r->document, blocks); i++) {
        r->threadblock = get_item(r->document, blocks, i, json_type_object);
        r->block = get_number(r->document, r->threadblock, "id", 0, PLAN_MAX_STEPS);
        r->number = 0;
        if (visit == read_op)
            plan_add_block(r->plan, r->rank, (int)r->block);
        if (visit == read_op && i == 0)
            signal_first_values(r);
        visit_ops(r, r->threadblock, visit);
    }
}

/* ---- Ranks ---- */

static void read_channels(struct mscclpp_reader *r, const struct json *entries)
{
    struct document *d = r->document;
    uint16_t to_peer[SWITCH][PLAN_MAX_RANKS] = {0};
    memset(r->channel_counts, 0, sizeof r->channel_counts);
    for (size_t i = 0; i < count_items(d, entries); i++) {
        const struct json *entry = get_item(d, entries, i, json_type_object);
        const enum channel_type type = channel_type(r, entry, "channel_type");
        const struct json *list = get_value(d, entry, type == SWITCH ? "rank_groups" : "connected_to", json_type_array);
        for (size_t k = 0; type != NO_CHANNEL && k < count_items(d, list); k++) {
            struct mscclpp_channel channel = {.entry = entry};
            if (type == SWITCH) {
                channel.ranks = get_value(d, get_item(d, list, k, json_type_object), "ranks", json_type_array);
            } else {
                channel.peer = (int)get_index(d, list, k, r->plan->ranks, "rank");
                channel.number = to_peer[type][channel.peer]++;
            }
            if (r->channel_counts[type] == MAX_TABLE)
                document_fail(d, entry, "rank %d is past the limit of %d channels", r->rank, MAX_TABLE);
            else
                r->channels[type][r->channel_counts[type]++] = channel;
        }
    }
}

static void read_chunk_counts(struct mscclpp_reader *r, const struct json *gpu)
{
    struct plan *plan = r->plan;
    if (has_key(gpu, "inputChunks"))
        document_fail_at(r->document, gpu, "inputChunks",
                         "it has the layout of msccl-tools, which MSCCL++ no longer reads either: write it again with "
                         "mscclpp.language");
    const uint64_t most = PLAN_MAX_CHUNKS / r->fineness;
    const uint64_t inputs = get_number(r->document, gpu, "input_chunks", 0, most) * r->fineness;
    const uint64_t outputs = get_number(r->document, gpu, "output_chunks", 0, most) * r->fineness;
    plan->scratch = greatest(plan->scratch, get_number(r->document, gpu, "scratch_chunks", 0, most) * r->fineness);
    if (plan->collective == NO_COLLECTIVE) {
        plan->chunks = greatest(greatest(plan->chunks, 1), greatest(inputs, outputs));
        return;
    }
    if (r->rank == 0)
        plan->chunks = inputs ? inputs / (input_is_sliced(plan->collective) ? plan->ranks : 1)
                              : outputs / (output_is_sliced(plan->collective) ? plan->ranks : 1);
    if (!plan->chunks || (inputs && inputs != plan_buffer_chunks(plan, PLACE_INPUT)) ||
        (outputs && outputs != plan_buffer_chunks(plan, PLACE_OUTPUT)))
        document_fail(r->document, gpu, "the input_chunks and output_chunks of rank %d do not fit %s on %d ranks",
                      r->rank, tutti_collective_name(plan->collective), plan->ranks);
}

static void read_gpu(struct mscclpp_reader *r, const struct json *gpu)
{
    struct document *d = r->document;
    get_number(d, gpu, "id", r->rank, r->rank);
    read_chunk_counts(r, gpu);
    read_channels(r, get_array_if_any(d, gpu, "channels"));
    r->remote_buffers = get_array_if_any(d, gpu, "remote_buffers");
    const struct json *semaphores = get_array_if_any(d, gpu, "semaphores");
    r->semaphore_count = least(count_items(d, semaphores), MAX_TABLE);
    for (uint32_t id = 0; id < r->semaphore_count; id++)
        r->semaphores[id] = (struct mscclpp_semaphore){
            .spare = get_number(d, get_item(d, semaphores, id, json_type_object), "init_value", 0, INT32_MAX)};
    for (int id = 0; id < MAX_BARRIERS; id++)
        r->barriers[id].count = 0;
    visit_blocks(r, gpu, note_barrier);
    visit_blocks(r, gpu, note_acquires);
    visit_blocks(r, gpu, read_op);
}

void import_mscclpp(struct document *document, struct plan *plan)
{
    const struct json *root = document->root, *gpus = get_value(document, root, "gpus", json_type_array);
    plan_name_collective(plan, get_text(document, root, "collective"));
    plan->packets = strcmp(get_text(document, root, "protocol"), "LL") == 0;
    plan->in_place = get_boolean(document, root, "inplace");
    plan->out_of_place = !plan->in_place;
    plan->min_bytes = get_number_or(document, root, "min_message_size", UINT64_MAX, 0);
    plan->max_bytes = get_number_or(document, root, "max_message_size", UINT64_MAX, UINT64_MAX);
    plan->ranks = (int)count_items(document, gpus);
    if (plan->ranks < 1 || plan->ranks > PLAN_MAX_RANKS)
        document_fail(document, root, "it has %d gpus; there must be 1 to %d", plan->ranks, PLAN_MAX_RANKS);
    struct mscclpp_reader *r = calloc(1, sizeof *r);
    if (!r) {
        document->status = fail_system("cannot allocate the memory to read %s", plan->name);
        return;
    }
    r->document = document;
    r->plan = plan;
    r->fineness = 1;
    for (size_t rank = 0; rank < count_items(document, gpus); rank++)
        visit_blocks(r, get_item(document, gpus, rank, json_type_object), note_fineness);
    for (r->rank = 0; r->rank < (int)count_items(document, gpus); r->rank++)
        read_gpu(r, get_item(document, gpus, r->rank, json_type_object));
    plan->fineness = r->fineness;
    free(r);
}
