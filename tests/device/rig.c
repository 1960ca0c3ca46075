#include "device/rig.h"

#include <stdarg.h>
#include <stdlib.h>

static void change(const struct team *team, va_list variables, bool sets)
{
    const bool leads = team->test->per_process < 2 || rank_self() % team->test->per_process == 0;
    rank_barrier();
    for (const char *name; leads && (name = va_arg(variables, const char *));) {
        const char *value = va_arg(variables, const char *);
        CHECK_EQUAL(sets ? setenv(name, value, 1) : unsetenv(name), 0);
    }
    rank_barrier();
}

void rig_reconnect(struct team *team, ...)
{
    va_list variables;
    stream_wait(team->stream);
    rank_barrier();
    tutti_comm_destroy(team_swap(team, NULL));
    for (int sets = 1; sets >= 0; sets--) {
        va_start(variables, team);
        change(team, variables, sets);
        va_end(variables);
        if (sets)
            team_reconnect(team);
    }
}
