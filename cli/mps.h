/* A private CUDA MPS daemon. Without one, processes get a GPU in time slices, and kernels that wait for each other
 * crawl. A supervisor process owns the daemon and its folder, and removes both when this process ends in any way. */
#ifndef TUTTI_CLI_MPS_H
#define TUTTI_CLI_MPS_H

#include <stdbool.h>

enum { MPS_FOLDER_BYTES = 32 };

/* Whether CUDA would already find a daemon. */
bool mps_in_use(void);

/* Starts the daemon and names its folder. If that fails, it warns and leaves the name empty. */
void mps_start(char folder[MPS_FOLDER_BYTES]);

/* Makes this process and its children clients, if CUDA has not started in it. An empty name does nothing. */
void mps_join(const char *folder, int gpus);

/* Returns when the daemon that this process started, if any, is gone. Its clients must have ended. */
void mps_stop(void);

#endif
