/* An NCCL tuner plugin of one VERSION. It wants a tree with packets for an all-reduce of up to 4 KiB, and a staged ring
 * on two channels up to 64 KiB. It has no opinion on the rest, unless $TUNER_CHANNELS gives their channels. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

enum { TREE, RING, LL = 0, SIMPLE = 2, ALL_REDUCE = 4, INFO = 3, TUNING = 64 };

typedef void logger(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

static logger *say;

#if VERSION >= 5
static int init(void **context, uint64_t id, size_t ranks, size_t nodes, logger *log, const int *domains,
                double *constants)
{
    (void)id;
    constants[4 * 7 * 3 + 5 * 4 * 3 - 1] = domains[2];
#else
static int init(size_t ranks, size_t nodes, logger *log, void **context)
{
#endif
    *context = &say;
    say = log;
    say(INFO, TUNING, __FILE__, __LINE__, "tuner: %zu ranks on %zu nodes", ranks, nodes);
    return 0;
}

#if VERSION == 2
static int advise(void *context, int function, size_t bytes, int collnet, int nvls, int calls, int *row, int *column,
                  int *channels)
{
    (void)collnet, (void)nvls;
#elif VERSION == 3
static int advise(void *context, int function, size_t bytes, int calls, float **costs, int rows, int columns,
                  int *channels)
{
#else
static int advise(void *context, int function, size_t bytes, int calls, float **costs, int rows, int columns,
                  int registered, int *channels)
{
    (void)registered;
#endif
    const char *wanted = getenv("TUNER_CHANNELS");
    if (wanted && bytes > 65536)
        *channels = (int)strtol(wanted, NULL, 10);
    if (context != &say || calls != 1 || function != ALL_REDUCE || bytes > 65536)
        return 0;
    const int algorithm = bytes <= 4096 ? TREE : RING, protocol = bytes <= 4096 ? LL : SIMPLE;
    *channels = algorithm == RING ? 2 : *channels;
#if VERSION == 2
    *row = algorithm;
    *column = protocol;
#else
    float *cost = (float *)costs + algorithm * columns + protocol;
    if (algorithm < rows && *cost != -1)
        *cost = 0;
#endif
    return 0;
}

static int finalize(void *context)
{
    (void)context;
    say(INFO, TUNING, __FILE__, __LINE__, "tuner: finalized");
    return 0;
}

#define SYMBOL_OF(version) ncclTunerPlugin_v##version
#define SYMBOL(version) SYMBOL_OF(version)

__attribute__((visibility("default"))) const struct {
    const char *name;
    __typeof__(init) *init;
    __typeof__(advise) *advise;
    __typeof__(finalize) *finalize;
    void *get_chunk_size;
} SYMBOL(VERSION) = {"test", init, advise, finalize, NULL};
