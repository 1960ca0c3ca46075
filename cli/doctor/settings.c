/* The library judges its own settings, conf files included, so this makes a communicator and reads the log. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "doctor/doctor.h"

#define SEE_DOCS "Correct it or unset it; docs/settings.md lists what is accepted."

static bool is_set(const char *value)
{
    return *value;
}

static bool is_zero(const char *value)
{
    return strcmp(value, "0") == 0;
}

static bool is_on(const char *value)
{
    return *value && !is_zero(value);
}

static bool is_brief(const char *value)
{
    return strtod(value, NULL) > 0 && strtod(value, NULL) < 60;
}

static const struct caution {
    const char *name;
    bool (*applies)(const char *value);
    enum level level;
    const char *effect, *remedy;
} cautions[] = {
    {"TUTTI_TIMEOUT", is_brief, LEVEL_WARNING, "fails the job when a rank is that many seconds late",
     "Allow for the longest checkpoint or compilation, or unset it."},
    {"NCCL_GRAPH_MIXING_SUPPORT", is_zero, LEVEL_WARNING, "leaves a communicator's graphs and other calls unordered",
     "Unset it, unless the program never lets them overlap."},
    {"NCCL_P2P_DISABLE", is_on, LEVEL_WARNING, "sends the GPUs' data through host memory, which is slower",
     "Unset it: init tries peer access, and falls back by itself."},
    {"NCCL_SHM_DISABLE", is_on, LEVEL_WARNING, "sends data through the network where host memory would do",
     "Unset it."},
    {"NCCL_IB_DISABLE", is_on, LEVEL_WARNING, "sends data between hosts by TCP, which is slower than RDMA",
     "Unset it."},
    {"TUTTI_TRACE", is_set, LEVEL_NOTE, "slows small calls, and writes a file for each rank",
     "Unset it when you have the trace."},
    {"NCCL_HOSTID", is_set, LEVEL_NOTE, "decides which ranks count as one host",
     "Unset it, unless it is the same within each host and differs between them."},
    {"NCCL_ALGO", is_set, LEVEL_NOTE, "may rule out the fastest algorithm", "Unset it, or give all ranks the same."},
    {"NCCL_PROTO", is_set, LEVEL_NOTE, "may rule out the fastest protocol", "Unset it, or give all ranks the same."},
    {"NCCL_MAX_CTAS", is_on, LEVEL_NOTE, "may slow large calls", "Unset it, unless other kernels need the room."},
    {"NCCL_MAX_NCHANNELS", is_on, LEVEL_NOTE, "may slow large calls", "Unset it, unless other kernels need the room."},
    {"CUDA_LAUNCH_BLOCKING", is_on, LEVEL_WARNING,
     "makes each launch wait, so a thread that drives several ranks waits for itself until the timeout", "Unset it."},
};

static bool caution_about(const char *name, const char *value, const char *place)
{
    for (const struct caution *row = cautions; row < cautions + LENGTH(cautions); row++) {
        if (strcmp(row->name, name) == 0 && row->applies(value)) {
            found(row->level, row->remedy, "%s=%s (%s) %s", name, value, place, row->effect);
            return true;
        }
    }
    return false;
}

/* Ends the text where `mark` begins, and returns what follows it; or NULL. */
static char *cut(char *text, const char *mark)
{
    char *at = text ? strstr(text, mark) : NULL;
    if (!at)
        return NULL;
    *at = '\0';
    return at + strlen(mark);
}

/* "... NCCL INFO NAME set by PLACE to VALUE", perhaps with ", which has no effect in Tutti". */
static void read_setting(char *line, struct string *idle)
{
    char *name = cut(line, "NCCL INFO "), *place = cut(name, " set by "), *value = cut(place, " to ");
    bool is_idle = cut(value, ", which has no effect");
    if (value && !caution_about(name, value, place) && is_idle)
        list_add(idle, name);
}

/* Gives why it cannot be made, or "". It has two ranks, since one alone loads no plan, table or plugin. */
static struct string try_communicator(void)
{
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.backend = TUTTI_BACKEND_CPU;
    options.timeout = doctor.seconds;
    tutti_comm *comms[2] = {NULL};
    tutti_id id;
    cli_require(tutti_id_create(&id));
    tutti_group_start();
    for (int rank = 0; rank < 2; rank++)
        tutti_comm_create(&id, rank, 2, &options, &comms[rank]);
    tutti_status status = tutti_group_end();
    for (; status == TUTTI_IN_PROGRESS; status = tutti_comm_status(comms[0]))
        usleep(1000);
    struct string refusal = sprint("%s", status == TUTTI_OK ? "" : tutti_last_error());
    for (int rank = 0; rank < 2; rank++)
        tutti_comm_destroy(comms[rank]);
    return refusal;
}

/* Both ranks give each warning, and a later one may quote it. A table for GPUs is rightly not for this communicator. */
static bool is_first_mention(const char *warning, const char *rest, const struct string refusals[2])
{
    return !(rest && strstr(rest, warning)) && !strstr(refusals[0].text, warning) &&
           !strstr(refusals[1].text, warning) && !strstr(warning, "it is from other hardware");
}

void check_settings(void)
{
    /* First with the user's own values, for the warnings about those. */
    tutti_log_reload();
    cli_setenv("NCCL_DEBUG", "INFO");
    cli_setenv("NCCL_DEBUG_SUBSYS", "ENV");
    tutti_log_reload();

    struct string refusals[2] = {try_communicator()};
    tutti_backend backend;
    if (tutti_default_backend(&backend) != TUTTI_OK)
        refusals[1] = sprint("%s", tutti_last_error());
    for (int i = 0; i < LENGTH(refusals); i++)
        if (*refusals[i].text)
            found(LEVEL_PROBLEM, SEE_DOCS, "No communicator can be made: %s", refusals[i].text);

    char *log = output_so_far();
    struct string idle = {""};
    for (char *rest = log, *line; (line = strsep(&rest, "\n"));) {
        const char *warning = cut(line, "NCCL WARN ");
        if (!warning)
            read_setting(line, &idle);
        else if (is_first_mention(warning, rest, refusals))
            found(LEVEL_WARNING, SEE_DOCS, "%s", warning);
    }
    free(log);
    const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
    caution_about("CUDA_LAUNCH_BLOCKING", blocking ? blocking : "", "environment");
    if (*idle.text)
        found(LEVEL_NOTE, "They do no harm; docs/settings.md says why.", "No effect in this release: %s", idle.text);
    else if (!found_so_far())
        found(LEVEL_OK, NULL, "No setting is doubtful");
}
