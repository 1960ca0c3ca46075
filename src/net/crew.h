/* Threads that move large pieces over a TCP link's further connections: one core cannot copy as fast as a network
 * carries. Half of them send and half receive, and each starts when it is first needed. Only the endpoint's thread
 * calls these. */
#ifndef TUTTI_NET_CREW_H
#define TUTTI_NET_CREW_H

#include "net/state.h"

struct crew;
struct lane;

/* `threads` is for each direction. A bell in the epoll set rings after crew_rest(). NULL, with errno, if that fails. */
struct crew *crew_open(int threads, int poller);

/* The lanes are closed first. NULL is allowed. */
void crew_close(struct crew *crew);

/* Makes the bell ring when the next piece is finished or a lane fails. */
void crew_rest(struct crew *crew);

/* NULL, with errno, if memory, descriptors or threads ran out. */
struct lane *lane_open(struct crew *crew, bool outgoing);

/* The lane owns the socket. False if it has one already. */
bool lane_attach(struct lane *lane, int socket);

bool lane_is_attached(const struct lane *lane);

/* Its pieces are moved in order, once it has a socket, and marked as finished. */
void lane_add(struct lane *lane, struct piece *piece);

/* 0, or the errno that stopped it, or LANE_CLOSED if its connection ended in order. */
enum { LANE_CLOSED = -1 };
int lane_error(const struct lane *lane);

/* Afterwards none of its pieces is touched. NULL is allowed. */
void lane_close(struct lane *lane);

#endif
