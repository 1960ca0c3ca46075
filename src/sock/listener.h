/* A listener on a local address or a TCP port, and its pending connections: those that have yet to prove the secret. A
 * silent or garbled one holds up nobody, and is dropped within 5 s. No call blocks. One thread uses a listener at a
 * time, but any may call listener_shut(). A forked child does not inherit its sockets. */
#ifndef TUTTI_SOCK_LISTENER_H
#define TUTTI_SOCK_LISTENER_H

#include <poll.h>

#include "sock/endpoint.h"
#include "sock/handshake.h"
#include "sock/local.h"

struct listener;

enum { LISTENER_MAX_POLLS = 65 };

/* Fills in what to poll for before asking for the next caller, and returns how many. If that is more than one, ask
 * within a second in any case. */
int listener_polls(const struct listener *listener, struct pollfd polls[LISTENER_MAX_POLLS]);

/* Frees the address and the listener. NULL is allowed. */
void listener_close(struct listener *listener);

/* ---- Local: a connection's first message is its proof ---- */

/* SOCK_AGAIN: the address is taken. */
enum sock_result listener_open_local(const struct local_address *address, struct listener **listener);

/* The next first message, or SOCK_AGAIN. Those of one sender come in the order of its local_post() calls. The caller
 * owns `*connection`; with NULL, it is closed. SOCK_ERROR, as when descriptors run out, loses no message. */
enum sock_result listener_receive(struct listener *listener, struct local_message *message, int *connection);

/* Refuses connections from now on, and wakes the thread that polls. */
void listener_shut(struct listener *listener);

/* ---- TCP: the handshake is the proof ---- */

struct accepted {
    int connection; /* the receiver's, for sock_close() */
    int sender;
    uint64_t ticket;
    uint32_t version;
    unsigned char note[HANDSHAKE_NOTE_BYTES];
};

/* Listens at endpoint_of_host(), on a port of TUTTI_PORT_RANGE, and says where. Give each listener its own secret: that
 * is how a dial knows that it has found the right one. */
tutti_status listener_open_tcp(struct secret secret, struct endpoint *endpoint, struct listener **listener);

/* Listens at those of the endpoint's addresses that are this host's, and takes the others out. Port 0 is filled in. */
tutti_status listener_open_tcp_at(struct secret secret, struct endpoint *endpoint, struct listener **listener);

/* SOCK_OK: the next caller. SOCK_AGAIN: none yet. SOCK_STRANGER: one with the key but of another wire version, and no
 * connection; ask again. SOCK_ERROR: see errno; no caller is lost. */
enum sock_result listener_accept(struct listener *listener, struct accepted *caller);

/* Stops listening, but keeps the port from others until listener_resume(). Meanwhile it can only be closed. */
void listener_pause(struct listener *listener);
tutti_status listener_resume(struct listener *listener);

#endif
