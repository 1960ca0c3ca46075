/* MSCCL's XML: algo > gpu > tb > step. Other elements, and other attributes, are skipped. */
#include <expat.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/xml_text.h"
#include "plan/import/formats.h"

/* The messages that one of NCCL's connections holds. */
enum { CONNECTION_SLOTS = 8 };

enum { MAX_TAG_BYTES = 64 << 10 };

enum { READS_SOURCE = 1, READS_TARGET = 2, RECEIVES = 4, STORES = 8, SENDS = 16 };

static const struct {
    const char *name;
    unsigned does;
} types[] = {
    {"s", READS_SOURCE | SENDS},
    {"r", RECEIVES | STORES},
    {"rcs", RECEIVES | STORES | SENDS},
    {"rrs", READS_SOURCE | RECEIVES | SENDS},
    {"rrc", READS_SOURCE | RECEIVES | STORES},
    {"rrcs", READS_SOURCE | RECEIVES | STORES | SENDS},
    {"cpy", READS_SOURCE | STORES},
    {"re", READS_SOURCE | READS_TARGET | STORES},
    {"nop", 0},
};

struct msccl_reader {
    XML_Parser parser;
    struct plan *plan;
    tutti_status status;
    const char *element;
    const char **attributes;
    int depth, known; /* open elements, and how many of those are the format's */
    int rank, block, send, receive, channel;
    int64_t scratch;
    bool *seen;      /* for each rank */
    bool *announces; /* for each step: others can wait for it */
};

static uint32_t line(const struct msccl_reader *r)
{
    return (uint32_t)XML_GetCurrentLineNumber(r->parser);
}

#define REFUSE(r, ...) \
    ((r)->status = (r)->status != TUTTI_OK ? (r)->status : plan_fail((r)->plan, line(r), __VA_ARGS__))

static const char *find(const struct msccl_reader *r, const char *name)
{
    for (const char **each = r->attributes; *each; each += 2)
        if (strcmp(each[0], name) == 0)
            return each[1];
    return NULL;
}

static const char *text(struct msccl_reader *r, const char *name)
{
    const char *value = find(r, name);
    if (!value)
        REFUSE(r, "<%s> lacks the attribute %s", r->element, name);
    return value ? value : "";
}

static int64_t number(struct msccl_reader *r, const char *name, int64_t low, int64_t high)
{
    const char *digits = text(r, name);
    char *end;
    int64_t value = strtoll(digits, &end, strpbrk(digits, "xX") ? 16 : 10);
    if (end == digits || end[strspn(end, " ")] || value < low || value > high)
        REFUSE(r, "%s=\"%.40s\" in <%s> must be a number from %" PRId64 " to %" PRId64, name, digits, r->element, low,
               high);
    return r->status == TUTTI_OK ? value : low;
}

static int64_t number_or(struct msccl_reader *r, const char *name, int64_t low, int64_t high, int64_t absent)
{
    return find(r, name) ? number(r, name, low, high) : absent;
}

static void read_algo(struct msccl_reader *r)
{
    struct plan *plan = r->plan;
    const char *collective = text(r, "coll"), *protocol = text(r, "proto");
    plan->line = line(r);
    plan_name_collective(plan, collective);
    if (plan->collective == NO_COLLECTIVE && strcmp(collective, "custom") != 0 && strcmp(collective, "send") != 0 &&
        strcmp(collective, "recv") != 0 && strcmp(collective, "alltoallv") != 0)
        REFUSE(r, "coll=\"%.40s\" is no collective", collective);
    plan->packets = strcmp(protocol, "LL") == 0 || strcmp(protocol, "LL128") == 0;
    if (!plan->packets && strcmp(protocol, "Simple") != 0)
        REFUSE(r, "proto=\"%.40s\" must be Simple, LL or LL128", protocol);
    plan->ranks = (int)number(r, "ngpus", 1, PLAN_MAX_RANKS);
    const int64_t chunks = number(r, "nchunksperloop", 1, PLAN_MAX_CHUNKS);
    plan->chunks = chunks / slices_of(plan->collective, plan->ranks);
    if (chunks % slices_of(plan->collective, plan->ranks))
        REFUSE(r, "nchunksperloop is %" PRId64 ", which %d ranks cannot share evenly", chunks, plan->ranks);
    plan->in_place = number(r, "inplace", 0, 1);
    plan->out_of_place = number_or(r, "outofplace", 0, 1, !plan->in_place);
    plan->min_bytes = number_or(r, "minBytes", 0, INT64_MAX, 0);
    plan->max_bytes = number_or(r, "maxBytes", 0, INT64_MAX, 128 * MIB - 1);
    plan->max_bytes = plan->max_bytes ? plan->max_bytes : UINT64_MAX;
    plan->slots = CONNECTION_SLOTS;
}

static void read_gpu(struct msccl_reader *r)
{
    r->rank = (int)number(r, "id", 0, r->plan->ranks - 1);
    if (r->seen[r->rank])
        REFUSE(r, "there is a <gpu> with the id %d already", r->rank);
    r->seen[r->rank] = true;
    r->scratch = number(r, "s_chunks", 0, PLAN_MAX_CHUNKS);
    r->plan->scratch = greatest(r->plan->scratch, r->scratch);
}

static void read_tb(struct msccl_reader *r)
{
    r->block = (int)number(r, "id", 0, PLAN_MAX_STEPS);
    r->send = (int)number(r, "send", -1, r->plan->ranks - 1);
    r->receive = (int)number(r, "recv", -1, r->plan->ranks - 1);
    r->channel = (int)number(r, "chan", r->send < 0 && r->receive < 0 ? -1 : 0, INT32_MAX);
    plan_add_block(r->plan, r->rank, r->block);
}

#define REFUSE_STEP(r, format, ...)                                                                               \
    REFUSE(r, STEP_FORMAT ": " format, (r)->rank, (r)->block, (r)->plan->steps[(r)->plan->step_count - 1].number, \
           __VA_ARGS__)

static void add_buffer(struct msccl_reader *r, const char *buffer, const char *offset, int64_t count, bool is_source)
{
    static const char letters[] = {[PLACE_INPUT] = 'i', [PLACE_OUTPUT] = 'o', [PLACE_SCRATCH] = 's', 0};
    const char *name = text(r, buffer), *letter = name[0] && !name[1] ? strchr(letters, name[0]) : NULL;
    const int64_t index = number(r, offset, INT32_MIN, INT32_MAX);
    if (!letter)
        REFUSE_STEP(r, "%s=\"%.40s\" must be i, o or s", buffer, name);
    else if (index < 0)
        REFUSE_STEP(r, "out of bounds: %s is %" PRId64, offset, index);
    else if (*letter == 's' && index + count > r->scratch)
        REFUSE_STEP(r, "out of bounds: it uses scratch[%" PRId64 "], but there are %" PRId64 " chunks",
                    index + count - 1, r->scratch);
    else
        plan_add_operand(r->plan, is_source, letter - letters, r->rank, index);
}

static void add_channel(struct msccl_reader *r, bool receives)
{
    const int peer = receives ? r->receive : r->send;
    if (peer < 0)
        REFUSE_STEP(r, "its type needs a peer, but its <tb> has %s=\"-1\"", receives ? "recv" : "send");
    plan_add_operand(r->plan, receives, PLACE_CHANNEL, peer, r->channel);
}

static void read_step(struct msccl_reader *r)
{
    struct plan *plan = r->plan;
    const char *type = text(r, "type");
    size_t i = 0;
    while (i < sizeof types / sizeof *types && strcmp(type, types[i].name) != 0)
        i++;
    const unsigned does = i < sizeof types / sizeof *types ? types[i].does : 0;
    const int64_t count = does ? number(r, "cnt", 0, PLAN_MAX_CHUNKS) : 0, block = number(r, "depid", -1, INT32_MAX);
    if (!plan->overflowed)
        plan_add_step(plan, (struct plan_step){
                                .count = count, .number = plan->blocks[plan->block_count - 1].count, .line = line(r)});
    if (plan->overflowed) {
        REFUSE(r, "it is past the limit of %d steps", PLAN_MAX_STEPS);
        return;
    }
    if (i == sizeof types / sizeof *types)
        REFUSE_STEP(r, "type=\"%.40s\" must be s, r, rcs, rrs, rrc, rrcs, cpy, re or nop", type);
    r->announces[plan->step_count - 1] = number(r, "hasdep", 0, 1);
    if (block >= 0)
        plan_from(plan, PLACE_STEP, (int)block, number(r, "deps", 0, INT32_MAX));
    if (does & READS_TARGET)
        add_buffer(r, "dstbuf", "dstoff", count, true);
    if (does & READS_SOURCE)
        add_buffer(r, "srcbuf", "srcoff", count, true);
    if (does & RECEIVES)
        add_channel(r, true);
    if (does & SENDS)
        add_channel(r, false);
    if (does & STORES)
        add_buffer(r, "dstbuf", "dstoff", count, false);
}

static void open_element(void *reader, const char *name, const char **attributes)
{
    static const char *const levels[] = {"algo", "gpu", "tb", "step"};
    static void (*const readers[])(struct msccl_reader *) = {read_algo, read_gpu, read_tb, read_step};
    struct msccl_reader *r = reader;
    r->element = name;
    r->attributes = attributes;
    if (r->depth == r->known && r->known < 4 && strcmp(name, levels[r->known]) == 0)
        readers[r->known++](r);
    else if (r->depth == 0)
        REFUSE(r, "it is no MSCCL algorithm: its root is <%.40s>, not <algo>", name);
    if (++r->depth > PLAN_MAX_NESTING)
        REFUSE(r, "it is past the limit of %d levels of nesting", PLAN_MAX_NESTING);
    if (r->status != TUTTI_OK)
        XML_StopParser(r->parser, XML_FALSE);
}

static void close_element(void *reader, const char *name)
{
    struct msccl_reader *r = reader;
    (void)name;
    r->known -= r->depth-- == r->known;
}

static void refuse_subset(void *reader, const char *name, const char *system, const char *public, int has_subset)
{
    struct msccl_reader *r = reader;
    (void)name, (void)system, (void)public;
    if (has_subset) {
        REFUSE(r, "it declares entities or a document type of its own, which an algorithm has no use for");
        XML_StopParser(r->parser, XML_FALSE);
    }
}

/* In MSCCL only a step with `hasdep` says that it is done. */
static tutti_status check_dependencies(struct msccl_reader *r)
{
    struct plan *plan = r->plan;
    for (const struct plan_block *block = plan->blocks; block < plan->blocks + plan->block_count; block++) {
        for (const struct plan_step *step = plan->steps + block->first;
             step < plan->steps + block->first + block->count; step++) {
            const struct plan_operand *awaited = step->sources ? &plan->operands[step->first] : NULL;
            const struct plan_block *other =
                awaited && awaited->place == PLACE_STEP ? plan_find_block(plan, block->rank, awaited->rank) : NULL;
            if (other && awaited->index < other->count && !r->announces[other->first + awaited->index])
                return plan_fail(plan, step->line,
                                 STEP_FORMAT ": deadlock: it waits for step %u of block %d, which has "
                                             "hasdep=\"0\" and so never says that it is done",
                                 block->rank, block->id, step->number, awaited->index, awaited->rank);
        }
    }
    return TUTTI_OK;
}

/* Expat takes in all of a tag before it reports any of it, and one of millions of attributes takes it seconds. No tag
 * holds a '<', so only a long stretch without one can be too long. */
static tutti_status check_tag_lengths(const struct plan *plan, const char *xml, size_t bytes)
{
    const char *end = xml + bytes;
    for (const char *tag = memchr(xml, '<', bytes), *next; tag && end - tag > MAX_TAG_BYTES; tag = next) {
        if ((next = memchr(tag + 1, '<', end - tag - 1)) && next - tag <= MAX_TAG_BYTES)
            continue;
        const char *at = tag;
        for (char quote = 0; at < tag + MAX_TAG_BYTES && (quote || *at != '>'); at++)
            if (*at == '"' || *at == '\'')
                quote = (char)(!quote ? *at : quote == *at ? 0 : quote);
        if (at < tag + MAX_TAG_BYTES)
            continue;
        uint32_t number = 1;
        for (at = xml; at < tag; at++)
            number += *at == '\n';
        return plan_fail(plan, number, "a tag is past the limit of %d KiB", MAX_TAG_BYTES >> 10);
    }
    return TUTTI_OK;
}

static tutti_status parse(struct msccl_reader *r, const char *xml, size_t bytes)
{
    XML_SetUserData(r->parser, r);
    XML_SetElementHandler(r->parser, open_element, close_element);
    XML_SetStartDoctypeDeclHandler(r->parser, refuse_subset);
    char *copy = XML_GetBuffer(r->parser, (int)bytes);
    if (!copy)
        return fail_system("cannot allocate the memory to read %s", r->plan->name);
    xml_blank_comments(memcpy(copy, xml, bytes), bytes);
    if ((r->status = check_tag_lengths(r->plan, copy, bytes)) != TUTTI_OK)
        return r->status;
    if (XML_ParseBuffer(r->parser, (int)bytes, XML_TRUE) != XML_STATUS_OK) {
        const enum XML_Error error = XML_GetErrorCode(r->parser);
        const bool cut = r->depth && (error == XML_ERROR_NO_ELEMENTS || error == XML_ERROR_UNCLOSED_TOKEN);
        REFUSE(r, "bad XML: %s, at column %lu%s", cut ? "it ends too early" : XML_ErrorString(error),
               XML_GetCurrentColumnNumber(r->parser) + 1, r->element ? "" : "; nor is it JSON in UTF-8");
    }
    for (int rank = 0; rank < r->plan->ranks; rank++)
        if (!r->seen[rank])
            REFUSE(r, "ngpus is %d, but there is no <gpu> with the id %d", r->plan->ranks, rank);
    tutti_status status = r->status == TUTTI_OK ? plan_finish(r->plan) : r->status;
    return status == TUTTI_OK ? check_dependencies(r) : status;
}

tutti_status import_msccl(const char *xml, size_t bytes, struct plan *plan)
{
    bool seen[PLAN_MAX_RANKS] = {0};
    struct msccl_reader r = {XML_ParserCreate(NULL), plan, .seen = seen,
                             .announces = calloc(PLAN_MAX_STEPS, sizeof *r.announces)};
    tutti_status status =
        r.parser && r.announces ? parse(&r, xml, bytes) : fail_system("cannot allocate an XML parser");
    XML_ParserFree(r.parser);
    free(r.announces);
    return status;
}
