/* What this machine offers to ranks. */
#ifndef TUTTI_CLI_MACHINE_H
#define TUTTI_CLI_MACHINE_H

#include <stdbool.h>

struct gpus {
    int count;      /* 0 if the default back end is the CPU */
    int amd;        /* not 0: they are AMD's, which processes share without MPS */
    char first[16]; /* its UUID: a scheduler may show each process another GPU as number 0 */
};

/* Asks in a child process: once CUDA has started in a process, that can neither fork ranks nor join MPS. */
struct gpus machine_gpus(void);

/* The logical cores that this thread may use. */
int machine_cores(void);

/* Keeps this thread on `count` of them, from number `first`. Whole cores are numbered before their hyperthreads. */
bool machine_pin(int first, int count);

#endif
