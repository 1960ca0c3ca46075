#include "plan/write.h"

#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "plan/order.h"

#define EACH_BLOCK(plan, block)                      \
    const struct plan_block *block = (plan)->blocks; \
    block < (plan)->blocks + (plan)->block_count;    \
    block++

static void write_operands(FILE *out, const struct plan *plan, int rank, uint32_t first, uint32_t count,
                           const char *quote, const char *between)
{
    for (uint32_t i = 0; i < count; i++) {
        const struct plan_operand operand = plan->operands[first + i];
        fprintf(out, "%s%s%s[%u]", i ? between : "", quote, place_name(operand.place), operand.index);
        if (operand.rank != rank || operand.place == PLACE_STEP)
            fprintf(out, "@%d", operand.rank);
        fputs(quote, out);
    }
}

/* ---- As text ---- */

static void write_sentence(FILE *out, const struct plan *plan, int rank, const struct plan_step *step,
                           const char *arrow)
{
    if (!step->sources && !step->targets)
        fputs(step->flags & STEP_SYNCS ? "sync" : "nothing", out);
    else if (!step->targets)
        fputs("wait for ", out);
    write_operands(out, plan, rank, step->first, step->sources, "", ", ");
    if (step->targets)
        fprintf(out, "%s%s ", step->sources ? " " : "", arrow);
    write_operands(out, plan, rank, step->first + step->sources, step->targets, "", ", ");
    if (step->count > 1)
        fprintf(out, " (%u chunks)", step->count);
    if (step->flags & STEP_RELAXED)
        fputs(" (relaxed)", out);
}

static void write_text(const struct plan *plan, FILE *out)
{
    fprintf(out, "%s: %s on %d ranks, %u chunks in a count, %u of scratch\n", plan->name,
            tutti_collective_name(plan->collective), plan->ranks, plan->chunks, plan->scratch);
    for (EACH_BLOCK(plan, block)) {
        fprintf(out, "\nrank %d, block %d\n", block->rank, block->id);
        for (uint32_t i = block->first; i < block->first + block->count; i++) {
            fprintf(out, "  step %-3u ", plan->steps[i].number);
            write_sentence(out, plan, block->rank, &plan->steps[i], "->");
            fputc('\n', out);
        }
    }
}

/* ---- In our own form. It holds no text of the user's, and has a line for each step. ---- */

static void write_step(FILE *out, const struct plan *plan, int rank, const struct plan_step *step)
{
    fputs("{\"from\": [", out);
    write_operands(out, plan, rank, step->first, step->sources, "\"", ", ");
    fputs("], \"to\": [", out);
    write_operands(out, plan, rank, step->first + step->sources, step->targets, "\"", ", ");
    fputc(']', out);
    if (step->count > 1)
        fprintf(out, ", \"count\": %u", step->count);
    fprintf(out, "%s%s%s}", step->flags & STEP_RELAXED ? ", \"relaxed\": true" : "",
            step->flags & STEP_LOOSE ? ", \"loose\": true" : "", step->flags & STEP_SYNCS ? ", \"syncs\": true" : "");
}

static void write_json(const struct plan *plan, FILE *out)
{
    static const char *const truth[] = {"false", "true"};
    fprintf(out, "{\n  \"tutti_plan\": %d,\n  \"collective\": \"%s\",\n  \"ranks\": %d,\n", PLAN_FORM_VERSION,
            tutti_collective_name(plan->collective), plan->ranks);
    if (collective_has_root(plan->collective))
        fprintf(out, "  \"root\": %d,\n", plan->root);
    fprintf(out,
            "  \"chunks\": %u,\n  \"scratch\": %u,\n  \"slots\": %u,\n  \"in_place\": %s,\n  \"out_of_place\": %s,\n"
            "  \"packets\": %s,\n%s  \"min_bytes\": %" PRIu64 ",\n",
            plan->chunks, plan->scratch, plan->slots, truth[plan->in_place], truth[plan->out_of_place],
            truth[plan->packets], plan->needs_switch ? "  \"needs_switch\": true,\n" : "", plan->min_bytes);
    if (plan->max_bytes != UINT64_MAX)
        fprintf(out, "  \"max_bytes\": %" PRIu64 ",\n", plan->max_bytes);
    fputs("  \"blocks\": [", out);
    for (EACH_BLOCK(plan, block)) {
        fprintf(out, "%s\n    {\"rank\": %d, \"id\": %d, \"steps\": [", block > plan->blocks ? "," : "", block->rank,
                block->id);
        for (uint32_t i = 0; i < block->count; i++) {
            fputs(i ? ",\n      " : "\n      ", out);
            write_step(out, plan, block->rank, &plan->steps[block->first + i]);
        }
        fputs("\n    ]}", out);
    }
    fputs("\n  ]\n}\n", out);
}

/* ---- As a picture: a band for each host, a row for each block, a box for each step, and an arrow for each wait ----
 */

enum { LEFT = 150, TOP = 84, COLUMN = 66, ROW = 48, BAND_GAP = 14, BOX_WIDTH = 36, BOX_HEIGHT = 22 };

struct picture {
    const struct plan *plan;
    struct order order;
    struct box {
        uint32_t column;
        uint32_t chunk; /* the first that it moves, in the call's larger buffer; or NONE */
    } *boxes;           /* by step */
    uint32_t columns;
    FILE *out;
};

/* XML takes neither control characters nor bytes that are not UTF-8. */
static void write_escaped(FILE *out, const char *text)
{
    const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL), before = uselocale(utf8);
    for (size_t length; *text; text += length > 4 ? 1 : length) {
        wchar_t letter;
        length = mbrtowc(&letter, text, strnlen(text, 4), &(mbstate_t){0});
        if (length > 4 || !iswprint(letter))
            fputc('?', out);
        else
            fprintf(out, letter > '~' || strchr("<>&", letter) ? "&#%d;" : "%c", (int)letter);
    }
    uselocale(before);
    if (utf8)
        freelocale(utf8);
}

/* From 0; or -1 if the plan does not know its hosts. */
static int host_of(const struct plan *plan, int rank)
{
    int host = __builtin_popcountll(plan->opens_domain[rank / 64] << (63 - rank % 64)) - 1;
    for (int word = 0; word < rank / 64; word++)
        host += __builtin_popcountll(plan->opens_domain[word]);
    return host;
}

/* Where an operand's chunk is noted: for a channel at its sending operand, and for a buffer after all operands. */
static uint32_t *chunk_place(const struct picture *picture, uint32_t *chunks, uint32_t at, bool is_source)
{
    const struct plan *plan = picture->plan;
    const struct plan_operand operand = plan->operands[at];
    if (operand.place == PLACE_CHANNEL)
        return &chunks[is_source ? picture->order.partner[at] : at];
    const int rank = operand.rank >= 0 && operand.rank < plan->ranks ? operand.rank : 0;
    return &chunks[plan->operand_count + rank * plan_chunks_per_rank(plan, false) +
                   plan_buffer_start(plan, operand.place, rank, false) + operand.index];
}

/* Follows the chunks from the inputs on. A reduction's sources all hold the same one. */
static uint32_t follow_chunk(const struct picture *picture, uint32_t *chunks, const struct plan_step *step)
{
    const struct plan *plan = picture->plan;
    uint32_t chunk = NONE;
    for (uint32_t at = step->first; at < step->first + step->sources + step->targets; at++) {
        const struct plan_operand operand = plan->operands[at];
        const bool is_source = at < step->first + step->sources;
        if (!place_holds_data(operand.place) || (is_source && chunk != NONE))
            continue;
        uint32_t *place = chunk_place(picture, chunks, at, is_source);
        if (is_source && operand.place <= PLACE_OUTPUT)
            chunk = plan_buffer_start(plan, operand.place, operand.rank, true) + operand.index;
        else if (is_source)
            chunk = *place;
        for (uint32_t i = 0; !is_source && i < (operand.place == PLACE_CHANNEL ? 1 : step->count); i++)
            place[i] = chunk + i;
    }
    return chunk;
}

static void place_boxes(struct picture *picture, uint32_t *chunks)
{
    const struct plan *plan = picture->plan;
    const struct order *order = &picture->order;
    for (uint32_t time = 0; time < plan->step_count; time++) {
        const uint32_t step = order->sequence[time];
        struct box *box = &picture->boxes[step];
        box->column = step > plan->blocks[order->block_of[step]].first ? box[-1].column + 1 : 0;
        for (uint32_t cursor = NONE, cause; (cause = order_next_cause(order, step, &cursor)) != NONE;)
            box->column = greatest(box->column, picture->boxes[cause].column + 1);
        box->chunk = follow_chunk(picture, chunks, &plan->steps[step]);
        picture->columns = greatest(picture->columns, box->column + 1);
    }
}

static uint32_t top_of(const struct plan *plan, uint32_t block)
{
    return TOP + block * ROW + (host_of(plan, plan->blocks[block].rank) + 1) * BAND_GAP;
}

/* A light colour for a box, and a dark one for its arrows. */
static const char *colour_of(uint32_t chunk, bool dark)
{
    static const char *const colours[][2] = {{"#a9cdf0", "#1f6fb5"}, {"#ffcf9e", "#d96a00"}, {"#b1e2a4", "#2c8a2c"},
                                             {"#f7b0ae", "#c62828"}, {"#d3c0ea", "#7a4fb0"}, {"#dcc2a8", "#85552b"},
                                             {"#f9c4e4", "#c93d94"}, {"#a5e6e6", "#0d8f96"}};
    return chunk == NONE ? (dark ? "#666666" : "#dddddd") : colours[chunk % 8][dark];
}

static void draw_rows(const struct picture *picture, uint32_t width)
{
    const struct plan *plan = picture->plan;
    for (uint32_t first = 0, end; first < plan->block_count; first = end) {
        const int host = host_of(plan, plan->blocks[first].rank);
        for (end = first; end < plan->block_count && host_of(plan, plan->blocks[end].rank) == host;)
            end++;
        if (host >= 0)
            fprintf(picture->out,
                    "<rect x=\"4\" y=\"%u\" width=\"%u\" height=\"%u\" rx=\"6\" fill=\"#f1f3f5\"/>"
                    "<text x=\"10\" y=\"%u\" font-weight=\"bold\">host %d</text>\n",
                    top_of(plan, first) - (ROW - BOX_HEIGHT) / 2, width - 8, (end - first) * ROW,
                    top_of(plan, first) + 15, host);
    }
    for (EACH_BLOCK(plan, block)) {
        fprintf(picture->out, "<text x=\"%d\" y=\"%u\" text-anchor=\"end\">rank %d", LEFT - 10,
                top_of(plan, block - plan->blocks) + 15, block->rank);
        fprintf(picture->out, plan->block_count > (uint32_t)plan->ranks ? ".%d</text>\n" : "</text>\n", block->id);
    }
}

static void draw_arrows(const struct picture *picture, uint32_t step)
{
    const struct plan *plan = picture->plan;
    const uint32_t *block_of = picture->order.block_of;
    const uint32_t x = LEFT + picture->boxes[step].column * COLUMN, y = top_of(plan, block_of[step]) + BOX_HEIGHT / 2;
    for (uint32_t cursor = NONE, cause; (cause = order_next_cause(&picture->order, step, &cursor)) != NONE;) {
        const bool crosses =
            host_of(plan, plan->blocks[block_of[cause]].rank) != host_of(plan, plan->blocks[block_of[step]].rank);
        fprintf(picture->out, "<path d=\"M%u %uL%u %uh7m-5 -3l5 3l-5 3\" fill=\"none\" stroke=\"%s\" %s/>\n",
                LEFT + picture->boxes[cause].column * COLUMN + BOX_WIDTH,
                top_of(plan, block_of[cause]) + BOX_HEIGHT / 2, x - 8, y, colour_of(picture->boxes[cause].chunk, true),
                crosses ? "stroke-width=\"2.5\"" : "stroke-opacity=\"0.6\"");
    }
}

static void draw_box(const struct picture *picture, uint32_t number)
{
    const struct plan *plan = picture->plan;
    const struct plan_step *step = &plan->steps[number];
    const struct box box = picture->boxes[number];
    const uint32_t block = picture->order.block_of[number], x = LEFT + box.column * COLUMN, y = top_of(plan, block);
    uint32_t sources = 0;
    bool stores = false;
    for (uint32_t k = 0; k < step->sources + step->targets; k++) {
        sources += k < step->sources && place_holds_data(plan->operands[step->first + k].place);
        stores |= k >= step->sources && plan->operands[step->first + k].place == PLACE_OUTPUT;
    }
    fprintf(picture->out, "<g><title>step %u: ", step->number);
    write_sentence(picture->out, plan, plan->blocks[block].rank, step, "-&gt;");
    fprintf(picture->out,
            "</title><rect x=\"%u\" y=\"%u\" width=\"%d\" height=\"%d\" rx=\"3\" fill=\"%s\" stroke=\"%s\"/>"
            "<text x=\"%u\" y=\"%u\" text-anchor=\"middle\">%s",
            x, y, BOX_WIDTH, BOX_HEIGHT, colour_of(box.chunk, false), stores ? "black" : "none", x + BOX_WIDTH / 2,
            y + 15, sources > 1 ? "+" : "");
    if (box.chunk != NONE)
        fprintf(picture->out, step->count > 1 ? "%u-%u" : "%u", box.chunk, box.chunk + step->count - 1);
    fputs("</text></g>\n", picture->out);
}

static void draw(const struct picture *picture)
{
    const struct plan *plan = picture->plan;
    const uint32_t width = greatest(LEFT + picture->columns * COLUMN, 720);
    fprintf(picture->out,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%u\" height=\"%u\" font-family=\"sans-serif\" "
            "font-size=\"12\">\n<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n"
            "<text x=\"10\" y=\"20\" font-weight=\"bold\">",
            width, (plan->block_count ? top_of(plan, plan->block_count - 1) : TOP) + ROW);
    write_escaped(picture->out, plan->name);
    fprintf(picture->out,
            ": %s on %d ranks</text>\n<text x=\"10\" y=\"40\">Time runs to the right. A box is a step, with the "
            "number and the colour of its chunk. With + it reduces.</text>\n<text x=\"10\" y=\"58\">A framed step "
            "writes the output, and a grey one only orders. Thick arrows cross between hosts.%s</text>\n",
            tutti_collective_name(plan->collective), plan->ranks,
            plan->block_count > (uint32_t)plan->ranks ? " Row 2.1 is block 1 of rank 2." : "");
    draw_rows(picture, width);
    for (uint32_t step = 0; step < plan->step_count; step++)
        draw_arrows(picture, step);
    for (uint32_t step = 0; step < plan->step_count; step++)
        draw_box(picture, step);
    fputs("</svg>\n", picture->out);
}

static tutti_status write_svg(const struct plan *plan, FILE *out)
{
    struct picture picture = {plan, .boxes = calloc(plan->step_count, sizeof(struct box)), .out = out};
    uint32_t *chunks = calloc(plan->operand_count + plan->ranks * plan_chunks_per_rank(plan, false), sizeof *chunks);
    const tutti_status status =
        picture.boxes && chunks ? order_build(plan, &picture.order) : fail_system("cannot draw %s", plan->name);
    if (status == TUTTI_OK) {
        place_boxes(&picture, chunks);
        draw(&picture);
    }
    order_free(&picture.order);
    free(picture.boxes);
    free(chunks);
    return status;
}

tutti_status plan_write(const struct plan *plan, tutti_plan_format format, FILE *out)
{
    if (format == TUTTI_PLAN_SVG)
        return write_svg(plan, out);
    (format == TUTTI_PLAN_JSON ? write_json : write_text)(plan, out);
    return TUTTI_OK;
}
