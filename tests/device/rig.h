/* Communicators under other settings. */
#ifndef TUTTI_TESTS_RIG_H
#define TUTTI_TESTS_RIG_H

#include "collectives/call.h"

/* Like team_reconnect(), with these variables set meanwhile: names and values in turn, and then NULL. */
__attribute__((sentinel)) void rig_reconnect(struct team *team, ...);

#define EMULATED_SWITCH "NCCL_NVLS_ENABLE", "1", "TUTTI_TEST_NVLS", "1"

#endif
