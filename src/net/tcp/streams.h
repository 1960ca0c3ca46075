/* One core cannot copy as fast as a network carries, so socket threads move large pieces over a link's further
 * connections, its streams. The endpoints of one device share those threads. Half of them send and half receive, and
 * each starts when it is first needed. */
#ifndef TUTTI_NET_TCP_STREAMS_H
#define TUTTI_NET_TCP_STREAMS_H

#include "net/link.h"

enum { STREAM_CLOSED = -1 }; /* its connection ended in order */

/* An endpoint's use of the threads. It starts as zeros, but for the first. */
struct tcp_streams {
    int threads; /* each way */
    struct socket_threads *pool;
    int wakeup; /* an eventfd in the endpoint's epoll set, once there is a pool */
    /* Set it before a last look at the pieces and the errors. Either that sees one, or its thread ends the sleep. */
    atomic_bool endpoint_sleeps;
};

/* Its pieces are moved in order, once it has a socket. */
struct tcp_stream {
    int socket;
    atomic_int error; /* 0, the errno that stopped it, or STREAM_CLOSED */

    /* Only streams.c uses the rest. */
    struct tcp_stream *next;
    struct socket_thread *thread;
    struct tcp_streams *owner;
    bool outgoing, is_listed;
    struct net_piece *first, *last;
};

/* The transport's state is a struct tcp_streams. NULL, with errno, if memory, descriptors or threads ran out. */
struct tcp_stream *tcp_stream_open(struct transport *transport, bool outgoing);

/* Takes over the socket. */
void tcp_stream_attach(struct tcp_stream *stream, int socket);
void tcp_stream_add(struct tcp_stream *stream, struct net_piece *piece);

/* Afterwards none of its pieces is touched. */
void tcp_stream_close(struct tcp_stream *stream);

/* Once all are closed. */
void tcp_streams_leave(struct tcp_streams *streams);

#endif
