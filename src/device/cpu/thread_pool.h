/* Threads that run the blocks of a CPU launch. They are made when first needed, and kept for the whole process. */
#ifndef TUTTI_DEVICE_CPU_THREAD_POOL_H
#define TUTTI_DEVICE_CPU_THREAD_POOL_H

#include "tutti.h"

/* Runs task(argument, index, count) for every index at once, 0 on this thread, and returns when all have ended. On a
 * failure none has run. Tasks may call it too. */
tutti_status thread_pool_run(void (*task)(const void *argument, int index, int count), const void *argument, int count);

#endif
