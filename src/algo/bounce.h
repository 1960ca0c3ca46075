/* A group's messages have no order among themselves. So a receive that overlaps another message lands in a bounce
 * buffer, and is copied to its place once they have all moved. */
#ifndef TUTTI_ALGO_BOUNCE_H
#define TUTTI_ALGO_BOUNCE_H

#include "algo/algorithm.h"

/* Marks those among rank `rank`'s sends and receives by their `bounces`, and gives the bytes that they need. */
tutti_status bounce_find(struct task *tasks, int count, int rank, uint64_t *bytes);

/* Gives each of them its place in that memory. */
void bounce_place(struct task *tasks, int count, char *memory);

#endif
