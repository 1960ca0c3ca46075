/* Groups a job's ranks by what they do, so that a thousand take a few lines. */
#include <math.h>
#include <string.h>

#include "status/status.h"

enum { MOST_RANGES = 6 };

struct rank_group {
    const struct status_record *first;
    char call[RECORD_CALL_BYTES];
    LIST(int) ranks;
    double longest; /* wait, in seconds */
    bool names_differ;
};

struct string format_rank_ranges(const int *ranks, size_t count)
{
    struct string list = {""};
    size_t first = 0;
    for (size_t ranges = 0, last; first < count && ranges < MOST_RANGES; first = last + 1, ranges++) {
        for (last = first; last + 1 < count && ranks[last + 1] == ranks[last] + 1;)
            last++;
        list_add(&list, sprint(last > first ? "%d-%d" : "%d", ranks[first], ranks[last]).text);
    }
    return first < count ? sprint("ranks %s and %zu more", list.text, count - first)
                         : sprint("rank%s %s", count > 1 ? "s" : "", list.text);
}

/* The call that it waits in, without its number and its peer. */
static void cut_call(const struct status_record *record, char call[RECORD_CALL_BYTES])
{
    const char *comma = strstr(record->call, ", "), *text = record->collective && comma ? comma + 2 : record->call;
    snprintf(call, RECORD_CALL_BYTES, "%.*s", record->state == RANK_WAITING ? (int)strcspn(text, ")") + 1 : 0, text);
}

static bool is_alike(const struct rank_group *group, const struct status_record *record, const char *call)
{
    return group->first->state == record->state && strcmp(group->call, call) == 0 &&
           (record->state != RANK_WAITING || group->first->size == record->size);
}

static struct string describe(const struct rank_group *group)
{
    const struct status_record *first = group->first;
    if (first->state == RANK_WAITING)
        return sprint("waiting up to %.1f s in %s, on %s", group->longest, group->call,
                      *first->name && !group->names_differ ? sprint("\"%s\"", first->name).text
                                                           : sprint("a communicator of %d", first->size).text);
    const char *text = first->state == RANK_IDLE      ? "in no call"
                       : first->state == RANK_RUNNING ? "in a call"
                       : first->state == RANK_QUEUED  ? "with kernels that run, or are queued behind other work"
                                                      : state_name(first->state);
    return sprint("%s", text);
}

static int by_size(const void *first, const void *second)
{
    const struct rank_group *a = first, *b = second;
    return a->ranks.count != b->ranks.count ? (a->ranks.count < b->ranks.count ? 1 : -1)
                                            : a->ranks.items[0] - b->ranks.items[0];
}

void job_put_groups(const struct running_job *job, json_object *list)
{
    LIST(struct rank_group) groups = {0};
    for (const struct member *member = job->members.items; member < job->members.items + job->members.count; member++) {
        const struct status_record *record = &member->entry->record;
        struct rank_group own = {.first = record};
        cut_call(record, own.call);
        size_t at = 0;
        while (at < groups.count && !is_alike(&groups.items[at], record, own.call))
            at++;
        if (at == groups.count)
            APPEND(groups, own);
        struct rank_group *group = &groups.items[at];
        APPEND(group->ranks, member->rank);
        group->longest = fmax(group->longest, (double)record->waited / 1e9);
        group->names_differ |= strcmp(group->first->name, record->name) != 0;
    }
    if (groups.count)
        qsort(groups.items, groups.count, sizeof *groups.items, by_size);
    for (size_t i = 0; i < groups.count; i++) {
        const struct rank_group *group = &groups.items[i];
        json_object *object = json_append_object(list), *ranks = json_put_list(object, "ranks");
        for (size_t k = 0; k < group->ranks.count; k++)
            json_append(ranks, json_object_new_int(group->ranks.items[k]));
        json_put_text(
            object, "summary",
            sprint("%s: %s", format_rank_ranges(group->ranks.items, group->ranks.count).text, describe(group).text)
                .text);
        free(group->ranks.items);
    }
    free(groups.items);
}
