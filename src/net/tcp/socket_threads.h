/* Threads that move large pieces over a TCP link's further connections: one core cannot copy as fast as a network
 * carries. Half of them send and half receive, and each starts when it is first needed. Only the endpoint's thread
 * calls these. */
#ifndef TUTTI_NET_TCP_SOCKET_THREADS_H
#define TUTTI_NET_TCP_SOCKET_THREADS_H

#include "net/link.h"

struct socket_threads;
struct tcp_stream;

/* `threads` is for each direction. An eventfd in the epoll set fires after socket_threads_prepare_sleep(). NULL, with
 * errno, if that fails. */
struct socket_threads *socket_threads_open(int threads, int poller);

/* The streams are closed first. NULL is allowed. */
void socket_threads_close(struct socket_threads *pool);

/* Makes the eventfd fire when the next piece is finished or a stream fails. */
void socket_threads_prepare_sleep(struct socket_threads *pool);

/* NULL, with errno, if memory, descriptors or threads ran out. */
struct tcp_stream *tcp_stream_open(struct socket_threads *pool, bool outgoing);

/* The stream owns the socket. False if it has one already. */
bool tcp_stream_attach(struct tcp_stream *stream, int socket);

bool tcp_stream_is_attached(const struct tcp_stream *stream);

/* Its pieces are moved in order, once it has a socket, and marked as finished. */
void tcp_stream_add(struct tcp_stream *stream, struct net_piece *piece);

/* 0, or the errno that stopped it, or TCP_STREAM_CLOSED if its connection ended in order. */
enum { TCP_STREAM_CLOSED = -1 };
int tcp_stream_error(const struct tcp_stream *stream);

/* Afterwards none of its pieces is touched. NULL is allowed. */
void tcp_stream_close(struct tcp_stream *stream);

#endif
