/* The one thing that Tutti asks of torchrun's key-value store: to give all ranks the same random secret. The store asks
 * its clients for no proof, so the secret is as private as the store's port, like the ids that PyTorch puts there. */
#ifndef TUTTI_BOOTSTRAP_TORCH_STORE_H
#define TUTTI_BOOTSTRAP_TORCH_STORE_H

#include "base/clock.h"
#include "sock/secret.h"

/* Whether torchrun serves a store at MASTER_ADDR and MASTER_PORT, in the protocol of PyTorch 2.2 and later. */
bool torch_store_is_offered(void);

tutti_status torch_store_secret(const char *host, int port, int rank, struct deadline deadline, struct secret *secret);

#endif
