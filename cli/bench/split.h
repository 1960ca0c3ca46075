/* NCCL_TESTS_SPLIT and NCCL_TESTS_SPLIT_MASK: processes of one colour form a group with communicators of its own, and
 * all groups run at once. */
#ifndef TUTTI_CLI_BENCH_SPLIT_H
#define TUTTI_CLI_BENCH_SPLIT_H

enum split_operator { SPLIT_AND, SPLIT_OR, SPLIT_MOD, SPLIT_DIV };

/* Zeros give one group. */
struct split {
    const char *variable; /* the one that is in effect, or NULL */
    enum split_operator kind;
    int operand;
};

/* Dies on a bad value. */
struct split split_from_environment(void);

/* A process's group. Its processes keep their order. */
struct group {
    int color;
    int first; /* process */
    int index; /* of this process in it */
    int size;  /* in processes */
};

struct group split_group(const struct split *split, int process, int processes);

#endif
