#include "base/types.h"

#define TYPE_ROW(constant, name, bytes) [constant] = {#name, bytes},
static const struct {
    const char *name;
    size_t bytes;
} types[TYPE_COUNT] = {FOR_EACH_TYPE(TYPE_ROW)};

static const char *const ops[] = {"sum", "prod", "max", "min", "avg", "and", "or", "xor"};

#define COLLECTIVE_ROW(constant, name, in_log, ...) [constant] = {#name, #in_log},
static const struct {
    const char *name, *in_log;
} collectives[COLLECTIVE_COUNT] = {FOR_EACH_COLLECTIVE(COLLECTIVE_ROW)};

size_t tutti_type_size(tutti_type type)
{
    return (unsigned)type < TYPE_COUNT ? types[type].bytes : 0;
}

const char *tutti_type_name(tutti_type type)
{
    return (unsigned)type < TYPE_COUNT ? types[type].name : NULL;
}

const char *tutti_op_name(tutti_op op)
{
    return (unsigned)op < OP_SCALED_SUM ? ops[op] : NULL;
}

const char *tutti_collective_name(tutti_collective collective)
{
    return (unsigned)collective < COLLECTIVE_COUNT ? collectives[collective].name : NULL;
}

const char *collective_log_name(tutti_collective collective)
{
    return collectives[collective].in_log;
}

int tutti_version(void)
{
    return TUTTI_VERSION;
}
