/* How messages, `tutti status` and profilers name a call. */
#ifndef TUTTI_HEALTH_CALL_TEXT_H
#define TUTTI_HEALTH_CALL_TEXT_H

#include "abi/signature.h"

enum { CALL_TEXT_BYTES = 160 };

/* As in "reduce(count 10, float32, sum, root 2)". Returns `text`. */
const char *call_text(struct signature signature, char text[CALL_TEXT_BYTES]);

/* "unknown" if the number, which may be a peer's, is not valid. */
const char *call_text_collective(int collective);

/* Whether the user made the same call in both, whichever algorithms ran it. */
bool same_user_call(struct signature a, struct signature b);

#endif
