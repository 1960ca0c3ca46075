/* The secret of ranks that have no id to copy: TUTTI_JOB, the user's key file, or one from torchrun's store. */
#ifndef TUTTI_BOOTSTRAP_JOB_SECRET_H
#define TUTTI_BOOTSTRAP_JOB_SECRET_H

#include "base/clock.h"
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

/* Whether torchrun serves a store at MASTER_ADDR and MASTER_PORT, in the protocol of PyTorch 2.2 and later. */
bool torch_store_is_offered(void);

/* Gives all ranks the same random secret. The store asks its clients for no proof, so the secret is as private as the
 * store's port, like the ids that PyTorch puts there. */
tutti_status torch_store_secret(const char *host, int port, int rank, struct deadline deadline, struct secret *secret);

#endif
