#include "bench/plot.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/library.h"
#include "cli.h"
#include "text.h"

enum { WIDTH = 960, HEIGHT = 420, TOP = 104, BOTTOM = 364, PANEL = 384, MOST_MARKS = 40, MOST_JSON_BYTES = 256 << 20 };

enum measure { LATENCY, BANDWIDTH, MEASURES };

static const struct {
    const char *key, *title;
    double left;
} panels[MEASURES] = {
    {"time_us", "Latency in µs (lower is better)", 68},
    {"busbw", "Bus bandwidth in GB/s (higher is better)", 548},
};

struct point {
    double size, values[MAX_LIBRARIES][MEASURES];
};

struct plot {
    const char *source;
    json_object *results, *first_row;
    struct point *points;
    int count, libraries;
    FILE *out;
};

/* A logarithmic one holds logarithms to base 10. */
struct axis {
    double low, high, step;
    bool logarithmic;
};

/* ---- Reading ---- */

static json_object *member(const struct plot *plot, json_object *object, const char *key, json_type type)
{
    json_object *value = json_in(object, key);
    if (!json_object_is_type(value, type) && !(type == json_type_double && json_object_is_type(value, json_type_int)))
        cli_die(EXIT_FAILURE, "%s: '%s' is missing or is no %s, so this is not what tutti bench writes", plot->source,
                key, type == json_type_double ? "number" : json_type_to_name(type));
    return value;
}

static const char *text_of(const struct plot *plot, json_object *object, const char *key)
{
    return json_object_get_string(member(plot, object, key, json_type_string));
}

static double figure_of(const struct plot *plot, json_object *object, const char *key)
{
    double value = json_object_get_double(member(plot, object, key, json_type_double));
    if (!(value == 0 || (value >= 1e-15 && value <= 1e15)))
        cli_die(EXIT_FAILURE, "%s: '%s' is %g, which no run gives", plot->source, key, value);
    return value;
}

static json_object *first_of(const struct plot *plot, const char *list)
{
    return json_object_array_get_idx(member(plot, plot->results, list, json_type_array), 0);
}

/* The first sweep is drawn: the rows for as long as their sizes do not fall and the rest stays the same. */
static bool continues(const struct plot *plot, json_object *row)
{
    static const char *const keys[] = {"type", "op", "root"};
    for (int i = 0; i < LENGTH(keys); i++)
        if (!json_object_equal(json_in(row, keys[i]), json_in(plot->first_row, keys[i])))
            return false;
    return !plot->count || figure_of(plot, row, "size") >= plot->points[plot->count - 1].size;
}

static void read_points(struct plot *plot)
{
    const double version = figure_of(plot, plot->results, "version");
    if (version != REPORT_VERSION)
        cli_die(EXIT_FAILURE, "%s is of version %g, and this release reads version %d", plot->source, version,
                REPORT_VERSION);
    json_object *rows = member(plot, plot->results, "results", json_type_array);
    plot->first_row = first_of(plot, "results");
    plot->libraries = json_object_array_length(member(plot, plot->results, "libraries", json_type_array)) > 1 ? 2 : 1;
    plot->points = cli_alloc(json_object_array_length(rows) + 1, sizeof *plot->points);
    for (size_t i = 0; i < json_object_array_length(rows); i++) {
        json_object *row = json_object_array_get_idx(rows, i);
        if (!continues(plot, row))
            break;
        struct point point = {.size = figure_of(plot, row, "size")};
        json_object *result = member(plot, row, "out_of_place", json_type_object);
        bool fits = point.size >= 1;
        for (int library = 0; library < plot->libraries; library++) {
            result = library == THEIRS ? member(plot, result, "vs", json_type_object) : result;
            for (int measure = 0; measure < MEASURES; measure++)
                point.values[library][measure] = figure_of(plot, result, panels[measure].key);
            fits &= point.values[library][LATENCY] > 0;
        }
        if (fits)
            plot->points[plot->count++] = point;
    }
    if (!plot->count)
        cli_die(EXIT_FAILURE, "there is nothing to plot in %s: no row moves any data", plot->source);
}

/* ---- Drawing ---- */

static void rule(const struct plot *plot, double x, double y, double width, double height, const char *style)
{
    fprintf(plot->out, "<path class=\"%s\" d=\"M%.1f %.1fl%.1f %.1f\"/>\n", style, x, y, width, height);
}

static struct axis axis_of(const struct plot *plot, enum measure measure)
{
    double low = INFINITY, high = 0;
    for (const struct point *point = plot->points; point < plot->points + plot->count; point++) {
        for (int library = 0; library < plot->libraries; library++) {
            low = fmin(low, point->values[library][measure]);
            high = fmax(high, point->values[library][measure]);
        }
    }
    if (measure == LATENCY)
        return (struct axis){floor(log10(low)), floor(log10(high)) + 1, 1, true};
    high = high > 0 ? high : 1;
    const double decade = pow(10, floor(log10(high / 5))), wanted = high / 5 / decade;
    const double step = decade * (wanted <= 1 ? 1 : wanted <= 2 ? 2 : wanted <= 5 ? 5 : 10);
    return (struct axis){0, ceil(high / step) * step, step, false};
}

static double y_of(struct axis axis, double value)
{
    return BOTTOM - (BOTTOM - TOP) * ((axis.logarithmic ? log10(value) : value) - axis.low) / (axis.high - axis.low);
}

static double x_of(const struct plot *plot, enum measure measure, double size)
{
    const double first = log2(plot->points[0].size), span = log2(plot->points[plot->count - 1].size) - first;
    return panels[measure].left + 12 + (PANEL - 24) * (span > 0 ? (log2(size) - first) / span : 0.5);
}

static void mark_size(const struct plot *plot, enum measure measure, double size)
{
    const double x = x_of(plot, measure, size);
    rule(plot, x, TOP, 0, BOTTOM - TOP, "grid");
    print_svg_text(plot->out, x, BOTTOM + 18, "tick mid", format_bytes(size).text);
}

static void draw_grid(const struct plot *plot, enum measure measure, struct axis axis)
{
    const double left = panels[measure].left;
    for (int i = 0; i <= (int)lround((axis.high - axis.low) / axis.step); i++) {
        const double value = axis.logarithmic ? pow(10, axis.low + i) : i * axis.step, y = y_of(axis, value);
        rule(plot, left, y, PANEL, 0, i ? "grid" : "axis");
        print_svg_text(plot->out, left - 8, y + 4, "tick end", sprint("%g", value).text);
    }
    const double first = plot->points[0].size, last = plot->points[plot->count - 1].size;
    const int from = (int)ceil(log2(first)), to = (int)floor(log2(last));
    if (to - from < 1) {
        mark_size(plot, measure, first);
        if (last > first)
            mark_size(plot, measure, last);
    }
    for (int power = from; to > from && power <= to; power += (to - from + 5) / 6)
        mark_size(plot, measure, ldexp(1, power));
    print_svg_text(plot->out, left, TOP - 14, "panel", panels[measure].title);
    print_svg_text(plot->out, left + PANEL / 2.0, BOTTOM + 40, "tick mid", "Size");
}

static const char *const colours[MAX_LIBRARIES] = {[OURS] = "#1664c0", [THEIRS] = "#d9730d"};

static void open_line(const struct plot *plot, int library)
{
    fprintf(plot->out, "<polyline class=\"line\" stroke=\"%s\"%s points=\"", colours[library],
            library == THEIRS ? " stroke-dasharray=\"6 4\"" : "");
}

static void draw_series(const struct plot *plot, enum measure measure, struct axis axis, int library)
{
    const struct point *end = plot->points + plot->count;
    open_line(plot, library);
    for (const struct point *point = plot->points; point < end; point++)
        fprintf(plot->out, "%.1f,%.1f ", x_of(plot, measure, point->size), y_of(axis, point->values[library][measure]));
    fputs("\"/>\n", plot->out);
    for (const struct point *point = plot->points; point < end && plot->count <= MOST_MARKS; point++)
        fprintf(plot->out, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3.5\" fill=\"%s\"><title>%s: %g</title></circle>\n",
                x_of(plot, measure, point->size), y_of(axis, point->values[library][measure]), colours[library],
                format_bytes(point->size).text, point->values[library][measure]);
}

/* The rows are for rank 0's group. A file that names no groups has one. */
static size_t ranks_in_first_group(const struct plot *plot)
{
    json_object *ranks = member(plot, plot->results, "ranks", json_type_array);
    size_t count = 0;
    for (size_t i = 0; i < json_object_array_length(ranks); i++)
        count += json_number_in(json_object_array_get_idx(ranks, i), "group") ==
                 json_number_in(first_of(plot, "ranks"), "group");
    return count;
}

/* What the figures do not show stays with the picture. */
static struct string describe_run(const struct plot *plot)
{
    json_object *settings = member(plot, plot->results, "settings", json_type_object);
    struct string list = sprint("%s, out of place", text_of(plot, plot->first_row, "type"));
    if (figure_of(plot, settings, "cudagraph") > 0)
        list_add(&list, "in graphs");
    if (figure_of(plot, settings, "local_register") > 0)
        list_add(&list, "on registered buffers");
    if (json_object_get_int(json_in(settings, "hosts")) > 1)
        list_add(&list, "on hosts that one machine plays");
    if (ranks_in_first_group(plot) < json_length_in(plot->results, "ranks"))
        list_add(&list, "beside other groups");
    const bool shared =
        strstr(json_object_get_string(member(plot, plot->results, "notes", json_type_array)), NOTE_SHARED_GPU);
    return sprint("%s.%s", list.text, shared ? " " NOTE_SHARED_GPU "." : "");
}

static void draw_heading(const struct plot *plot)
{
    const size_t ranks = ranks_in_first_group(plot);
    print_svg_text(plot->out, 24, 32, "title",
                   sprint("%.24s, %zu rank%s on %.48s", text_of(plot, plot->results, "collective"), ranks,
                          ranks == 1 ? "" : "s", text_of(plot, first_of(plot, "ranks"), "device_name"))
                       .text);
    print_svg_text(plot->out, 24, 54, "tick", describe_run(plot).text);
    for (int library = 0; library < plot->libraries; library++) {
        json_object *entry = json_item_in(plot->results, "libraries", library);
        open_line(plot, library);
        fprintf(plot->out, "%d,%d %d,%d\"/>\n", WIDTH - 156, 27 + 22 * library, WIDTH - 128, 27 + 22 * library);
        print_svg_text(plot->out, WIDTH - 120, 32 + 22 * library, "",
                       sprint("%.8s %.10s", text_of(plot, entry, "name"), text_of(plot, entry, "version")).text);
    }
}

/* The picture is made in memory first, so that faulty results leave the file as it was. */
void plot_draw(json_object *results, const char *source, const char *svg_path)
{
    char *svg = NULL;
    size_t bytes = 0;
    struct plot plot = {.source = source, .results = results, .out = open_memstream(&svg, &bytes)};
    if (!plot.out)
        cli_die(EXIT_FAILURE, "cannot draw: %m");
    read_points(&plot);
    fprintf(
        plot.out,
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" viewBox=\"0 0 %d %d\">\n"
        "<style>text{font:13px sans-serif;fill:#1f2328}.title{font-size:17px;font-weight:bold}"
        ".panel{font-weight:bold}.tick{font-size:12px;fill:#59636e}.mid{text-anchor:middle}.end{text-anchor:end}"
        ".grid{stroke:#e4e7eb}.axis{stroke:#818b98}.line{fill:none;stroke-width:2.2;stroke-linejoin:round}</style>\n"
        "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n",
        WIDTH, HEIGHT, WIDTH, HEIGHT);
    draw_heading(&plot);
    for (int measure = 0; measure < MEASURES; measure++) {
        const struct axis axis = axis_of(&plot, measure);
        draw_grid(&plot, measure, axis);
        for (int library = plot.libraries - 1; library >= 0; library--)
            draw_series(&plot, measure, axis, library);
    }
    fputs("</svg>\n", plot.out);
    if (fclose(plot.out) != 0)
        cli_die(EXIT_FAILURE, "out of memory for %s", svg_path);
    cli_write_file(svg_path, svg);
    free(svg);
    free(plot.points);
}

void plot_redraw(const char *json_path, const char *svg_path)
{
    FILE *file = fopen(json_path, "re");
    char *content = NULL;
    size_t bytes = 0;
    for (size_t capacity = 0; file && bytes < MOST_JSON_BYTES; bytes++) {
        const int letter = getc_unlocked(file);
        content = cli_grow(content, bytes, &capacity, 1);
        if (!(content[bytes] = letter == EOF ? '\0' : (char)letter))
            break;
    }
    if (!file || ferror(file))
        cli_die(EXIT_USAGE, "--from: cannot read '%s': %m", json_path);
    fclose(file);
    if (bytes == MOST_JSON_BYTES)
        cli_die(EXIT_FAILURE, "%s is over the limit of %d MiB", json_path, MOST_JSON_BYTES >> 20);
    enum json_tokener_error error;
    json_object *results = json_tokener_parse_verbose(content + (strncmp(content, "\xef\xbb\xbf", 3) ? 0 : 3), &error);
    if (!results)
        cli_die(EXIT_FAILURE, "%s is not JSON in UTF-8, as -J writes it: %s", json_path,
                json_tokener_error_desc(error));
    plot_draw(results, json_path, svg_path);
    json_object_put(results);
    free(content);
}
