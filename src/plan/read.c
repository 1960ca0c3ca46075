#include "plan/read.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "plan/import/formats.h"

static tutti_status read_json(const char *text, size_t bytes, struct plan *plan)
{
    struct document document = {.plan = plan};
    document_parse(&document, text, bytes);
    plan->line = line_of(document.root);
    if (!has_key(document.root, "tutti_plan") && !has_key(document.root, "gpus"))
        document_fail(&document, document.root, "it is no plan: it has neither \"tutti_plan\" nor MSCCL++'s \"gpus\"");
    if (document.status == TUTTI_OK)
        (has_key(document.root, "tutti_plan") ? import_native : import_mscclpp)(&document, plan);
    json_free(&document.tree);
    return document.status;
}

/* The names inside files are often the same, so a plan goes by that of its file. */
tutti_status plan_read(const char *path, const char *text, size_t bytes, struct plan *plan)
{
    snprintf(plan->name, sizeof plan->name, "%s", basename(path));
    plan->root = UNKNOWN_ROOT;
    plan->max_bytes = UINT64_MAX;
    plan->slots = CHANNEL_SLOTS;
    plan->file_bytes = bytes;
    if (!(plan->path = strdup(path)))
        return fail_system("cannot read %.400s", path);
    size_t first = byte_order_mark(text, bytes);
    while (first < bytes && isspace((unsigned char)text[first]))
        first++;
    if (first == bytes)
        return plan_fail(plan, 1, "it is empty");
    tutti_status status = text[first] == '{' || text[first] == '[' || text[first] == '/'
                              ? read_json(text, bytes, plan)
                              : import_msccl(text, bytes, plan);
    if (status == TUTTI_OK && plan->min_bytes > plan->max_bytes)
        return plan_fail(plan, 0, "its smallest size, %" PRIu64 " bytes, is above its largest, %" PRIu64,
                         plan->min_bytes, plan->max_bytes);
    return status == TUTTI_OK ? plan_finish(plan) : status;
}

/* It reads a byte more than it expects. A pipe does not tell its size; the pages that it leaves unused cost nothing. */
tutti_status read_whole_file(const char *path, char **text, size_t *bytes)
{
    FILE *file = fopen(path, "re");
    struct stat about = {0};
    bool ok = file && fstat(fileno(file), &about) == 0;
    *text = NULL;
    *bytes = about.st_size;
    if (ok && *bytes <= PLAN_MAX_FILE_BYTES) {
        const size_t room = (*bytes ? *bytes : PLAN_MAX_FILE_BYTES) + 1;
        *bytes = (*text = malloc(room)) ? fread(*text, 1, room, file) : 0;
        ok = *text && !ferror(file);
    }
    const tutti_status status = ok ? TUTTI_OK : fail_system("cannot read %.400s", path);
    if (file)
        fclose(file);
    if (status == TUTTI_OK && *bytes > PLAN_MAX_FILE_BYTES)
        return fail(TUTTI_ERROR_USAGE, "%.400s: it is larger than the limit of %d MiB", path,
                    PLAN_MAX_FILE_BYTES >> 20);
    return status;
}

tutti_status plan_read_file(const char *path, struct plan *plan)
{
    char *text = NULL;
    size_t bytes = 0;
    tutti_status status = read_whole_file(path, &text, &bytes);
    if (status == TUTTI_OK)
        status = plan_read(path, text, bytes, plan);
    free(text);
    return status;
}
