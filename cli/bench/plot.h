/* Draws a benchmark's latency and bus bandwidth against size, from its JSON. Both functions die on failure. */
#ifndef TUTTI_CLI_BENCH_PLOT_H
#define TUTTI_CLI_BENCH_PLOT_H

#include "json.h"

/* `source` names the results in messages. */
void plot_draw(json_object *results, const char *source, const char *svg_path);

void plot_redraw(const char *json_path, const char *svg_path);

#endif
