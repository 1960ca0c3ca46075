/* A communicator's options: the caller's, checked, under the settings that override them. */
#ifndef TUTTI_API_OPTIONS_H
#define TUTTI_API_OPTIONS_H

#include "tutti.h"

/* `given` may be NULL. The result's `name` is still the caller's. */
tutti_status options_resolve(const char *call, const tutti_options *given, tutti_options *options);

#endif
