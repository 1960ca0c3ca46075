#include "base/settings_table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/conf.h"
#include "base/word_list.h"

#define TEXT(what) .accepted = what
#define INTEGER(usual, least, most) .kind = SETTING_IS_INTEGER, .fallback = usual, .min = least, .max = most
#define NUMBER(usual, least, most) .kind = SETTING_IS_NUMBER, .fallback = usual, .min = least, .max = most

const struct setting_row setting_rows[SETTING_COUNT] = {
#define SETTING(constant, its_name, values, ...) [constant] = {.name = its_name, values, .help = __VA_ARGS__},
#include "base/settings_rows.h"
#undef SETTING
};

const struct idle_settings idle_settings[] = {
    {"NCCL_SOCKET_RETRY_* NCCL_OOB_NET_* NCCL_IB_* NCCL_NET_* "
     "NCCL_PXN_* NCCL_COLLNET_* NCCL_P2P_NET_* NCCL_GDRCOPY_* NCCL_MNNVL_* RCCL_P2P_NET_DISABLE",
     "Those that the table above lacks tune parts of NCCL's transports that Tutti's do not have."},
    {"NCCL_GRAPH_FILE NCCL_GRAPH_DUMP_FILE NCCL_P2P_* NCCL_SHM_* NCCL_NVB_DISABLE "
     "NCCL_IGNORE_*",
     "They steer NCCL's search and transports. Tutti tries each path at init."},
    {"NCCL_NVLS_*", "But for `NCCL_NVLS_ENABLE`: Tutti sizes the work in the switch by itself."},
    {"NCCL_NTHREADS NCCL_BUFFSIZE NCCL_LL_BUFFSIZE NCCL_LL128_* NCCL_CGA_CLUSTER_SIZE NCCL_CTA_POLICY "
     "NCCL_THREAD_THRESHOLDS NCCL_WORK_FIFO_BYTES RCCL_LL128_FORCE_ENABLE",
     "They size NCCL's kernels and buffers. Tutti's follow from its cost model and its memory budget."},
    {"NCCL_CUMEM_* NCCL_RUNTIME_CONNECT NCCL_LAUNCH_* NCCL_GRAPH_REGISTER NCCL_WIN_ENABLE NCCL_COMM_SPLIT_* "
     "NCCL_COMM_SHRINK_* NCCL_CHECK_POINTERS NCCL_SET_STACK_SIZE NCCL_SET_THREAD_NAME NCCL_WARN_ENABLE_DEBUG_INFO",
     "They choose between ways of working that Tutti has only one of."},
    {"NCCL_PROFILER_PLUGIN NCCL_ENV_PLUGIN NCCL_RAS_*", "Tutti has none of these parts."},
    {"RCCL_MSCCL_* RCCL_MSCCLPP_*", "Those that the table above lacks tune executors that Tutti does not use."},
    {"NCCL_NO_CACHE", "It is not needed: each new communicator reads the environment anew."},
    {"NCCL_ASYNC_ERROR_HANDLING NCCL_BLOCKING_WAIT", "They belong to PyTorch."},
    {NULL, NULL},
};

void setting_describe(const struct setting_row *row, char *text, size_t bytes)
{
    if (row->kind == SETTING_IS_TEXT)
        snprintf(text, bytes, "%s", row->accepted);
    else if (row->kind == SETTING_IS_INTEGER && row->max == row->min + 1)
        snprintf(text, bytes, "%.0f or %.0f", row->min, row->max);
    else
        snprintf(text, bytes, "%s from %.10g to %.10g", row->kind == SETTING_IS_INTEGER ? "an integer" : "a number",
                 row->min, row->max);
}

/* ---- Values ---- */

static const char environment[] = "environment";
static _Atomic(struct setting_value *) values;

static struct setting_value *keep(const char *name, const char *text, const char *place)
{
    const struct text_span bare = span_trim(span_of(text));
    const size_t length = span_length(bare);
    text = bare.start;
    if (!length)
        return NULL;
    /* Pairs with the exchange below, which publishes a filled value. */
    struct setting_value *head = atomic_load(&values);
    for (struct setting_value *old = head; old; old = old->next)
        if (old->name == name && old->place == place && strlen(old->text) == length && !memcmp(old->text, text, length))
            return old;
    struct setting_value *value = calloc(1, sizeof *value + length + 1);
    if (!value)
        return NULL;
    value->name = name;
    value->place = place;
    memcpy(value->text, text, length);
    do
        value->next = head;
    while (!atomic_compare_exchange_weak(&values, &head, value));
    return value;
}

/* As in NCCL, an empty value hides those of lower precedence under the same name. */
static struct setting_value *find_name(const char *name, bool in_files)
{
    const char *text = name ? getenv(name) : NULL;
    const struct conf_entry *entry = name && !text && in_files ? conf_find(name) : NULL;
    return text ? keep(name, text, environment) : entry ? keep(name, entry->value, entry->place) : NULL;
}

struct setting_value *setting_find(enum setting setting)
{
    struct setting_value *value = NULL;
    for (int in_files = 0; in_files < 2 && !value; in_files++)
        if (!(value = find_name(setting_rows[setting].name, in_files)))
            value = find_name(setting_rows[setting].alias, in_files);
    return value;
}

const char *setting_text(enum setting setting)
{
    const struct setting_value *value = setting_find(setting);
    return value ? value->text : NULL;
}

const char *setting_path(enum setting setting)
{
    const char *path = setting_text(setting);
    return path && strcmp(path, "/dev/null") == 0 ? NULL : path;
}

bool setting_cite(enum setting setting, char *text, size_t bytes)
{
    const struct setting_value *value = setting_find(setting);
    if (value)
        snprintf(text, bytes, "%s=%.200s (%s)", value->name, value->text, value->place);
    return value;
}

bool setting_list(enum setting setting, const char *const *names, int count, uint32_t *bits)
{
    const char *text = setting_text(setting);
    struct text_span unknown = {NULL, NULL};
    *bits = word_list_read(span_of(text ? text : setting_rows[setting].fallback), names, count, true, &unknown);
    return !unknown.start;
}

bool setting_complaint(enum setting setting, char *text, size_t bytes)
{
    struct setting_value *value = setting_find(setting);
    /* Orders nothing: it only picks one thread to speak. */
    if (!value || atomic_exchange(&value->complained, true))
        return false;
    char accepted[256];
    setting_describe(&setting_rows[setting], accepted, sizeof accepted);
    snprintf(text, bytes, "Tutti cannot use %s=%.200s (%s): it accepts %s", value->name, value->text, value->place,
             accepted);
    return true;
}
