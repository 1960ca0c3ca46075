/* Draws a benchmark's latency and bus bandwidth against size, from its JSON. Both functions die on failure. */
#ifndef TUTTI_CLI_BENCH_PLOT_H
#define TUTTI_CLI_BENCH_PLOT_H

#include "json.h"

/* What the readers of that JSON count on. */
enum { REPORT_VERSION = 1 };
#define NOTE_SHARED_GPU "Ranks share a GPU: links between GPUs are not measured"

/* `source` names the results in messages. */
void plot_draw(json_object *results, const char *source, const char *svg_path);

void plot_redraw(const char *json_path, const char *svg_path);

#endif
