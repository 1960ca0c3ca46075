/* Adapter over symmetric.c and channels.c: a `struct windows *` is the communicator. */
#ifndef TUTTI_MEM_WINDOW_H
#define TUTTI_MEM_WINDOW_H

#include <stdbool.h>

#include "tutti.h"
#include "tutti_channels.h"

struct windows;

struct channel_fault {
    tutti_status status;
    int reason, peer, index;
    bool is_late;
    const char *cause;
};

bool windows_poll(struct windows *windows, bool stopped, struct channel_fault *fault);

#endif
