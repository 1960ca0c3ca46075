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

/* ---- As a picture: a row for each block, a box for each step, and an arrow for each wait ---- */

enum { LEFT = 130, TOP = 60, COLUMN = 56, ROW = 34, BOX_WIDTH = 30, BOX_HEIGHT = 20 };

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

static const char *colour_of(const struct plan *plan, const struct plan_step *step)
{
    static const char *const colours[] = {"#dddddd", "#a6cee3", "#fdbf6f"};
    uint32_t sources = 0;
    for (uint32_t k = 0; k < step->sources; k++)
        sources += place_holds_data(plan->operands[step->first + k].place);
    return colours[least(sources, 2)];
}

static void draw(const struct plan *plan, const struct order *order, uint32_t *columns, FILE *out)
{
    uint32_t widest = 0;
    for (uint32_t time = 0; time < plan->step_count; time++) {
        const uint32_t step = order->sequence[time];
        columns[step] = step > plan->blocks[order->block_of[step]].first ? columns[step - 1] + 1 : 0;
        for (uint32_t cursor = NONE, cause; (cause = order_next_cause(order, step, &cursor)) != NONE;)
            columns[step] = greatest(columns[step], columns[cause] + 1);
        widest = greatest(widest, columns[step]);
    }
    fprintf(out,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%u\" height=\"%u\" font-family=\"sans-serif\" "
            "font-size=\"12\">\n<marker id=\"tip\" viewBox=\"0 0 6 6\" refX=\"6\" refY=\"3\" markerWidth=\"6\" "
            "markerHeight=\"6\" orient=\"auto\"><path d=\"M0 0L6 3L0 6z\" fill=\"#555\"/></marker>\n"
            "<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n<text x=\"10\" y=\"20\" font-weight=\"bold\">",
            (unsigned)greatest(LEFT + (widest + 1) * COLUMN, 560), TOP + plan->block_count * ROW);
    write_escaped(out, plan->name);
    fprintf(out,
            ": %s on %d ranks</text>\n<text x=\"10\" y=\"40\">Time runs to the right. Blue steps copy, orange ones "
            "reduce, and grey ones only order.</text>\n",
            tutti_collective_name(plan->collective), plan->ranks);
    for (EACH_BLOCK(plan, block)) {
        const uint32_t y = TOP + (block - plan->blocks) * ROW;
        fprintf(out, "<text x=\"10\" y=\"%u\">rank %d, block %d</text>\n", y + 14, block->rank, block->id);
        for (uint32_t step = block->first; step < block->first + block->count; step++) {
            const uint32_t x = LEFT + columns[step] * COLUMN;
            fputs("<g><title>", out);
            write_sentence(out, plan, block->rank, &plan->steps[step], "-&gt;");
            fprintf(out,
                    "</title><rect x=\"%u\" y=\"%u\" width=\"%d\" height=\"%d\" rx=\"3\" fill=\"%s\"/>"
                    "<text x=\"%u\" y=\"%u\" text-anchor=\"middle\">%u</text></g>\n",
                    x, y, BOX_WIDTH, BOX_HEIGHT, colour_of(plan, &plan->steps[step]), x + BOX_WIDTH / 2, y + 14,
                    plan->steps[step].number);
            for (uint32_t cursor = NONE, cause; (cause = order_next_cause(order, step, &cursor)) != NONE;)
                fprintf(out, "<path d=\"M%u %uL%u %u\" stroke=\"#555\" marker-end=\"url(#tip)\"/>\n",
                        LEFT + columns[cause] * COLUMN + BOX_WIDTH, TOP + order->block_of[cause] * ROW + BOX_HEIGHT / 2,
                        x, y + BOX_HEIGHT / 2);
        }
    }
    fputs("</svg>\n", out);
}

static tutti_status write_svg(const struct plan *plan, FILE *out)
{
    struct order order = {0};
    uint32_t *columns = calloc(plan->step_count, sizeof *columns);
    tutti_status status = columns ? order_build(plan, &order) : fail_system("cannot draw %s", plan->name);
    if (status == TUTTI_OK)
        draw(plan, &order, columns, out);
    order_free(&order);
    free(columns);
    return status;
}

tutti_status plan_write(const struct plan *plan, tutti_plan_format format, FILE *out)
{
    if (format == TUTTI_PLAN_SVG)
        return write_svg(plan, out);
    (format == TUTTI_PLAN_JSON ? write_json : write_text)(plan, out);
    return TUTTI_OK;
}
