/* The secret of ranks that have no id to copy and no launcher to bring them one: TUTTI_JOB, or the user's key file. */
#ifndef TUTTI_BOOTSTRAP_JOB_SECRET_H
#define TUTTI_BOOTSTRAP_JOB_SECRET_H

#include "sock/secret.h"

#define JOB_KEY_NAME ".tutti_key"
#define JOB_KEY_FILE "~/" JOB_KEY_NAME
#define JOB_SECRET_REMEDY                                                                                            \
    "give all ranks one random TUTTI_JOB of at least 16 characters, or the same " JOB_KEY_FILE " (copy it with scp " \
    "-p)"

/* Whether TUTTI_JOB is long enough to be the secret. A shorter one could be guessed, so it only names the job. */
bool job_secret_is_given(void);

/* Makes the key file if it is needed and missing. Any number of processes may do that at once. */
tutti_status job_secret(struct secret *secret);

#endif
