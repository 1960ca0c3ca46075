/* TCP connections whose two ends have proved the secret to each other. The opening is a challenge and a response each
 * way, so the secret never crosses the wire and a recorded opening is of no use. What follows it is neither signed nor
 * encrypted.
 *
 * No call blocks. One thread uses a door or a dial at a time. The connections are non-blocking, have TCP_NODELAY, and
 * are closed in a forked child; give each back with tcp_close(), never close(). */
#ifndef TUTTI_SOCK_TCP_H
#define TUTTI_SOCK_TCP_H

#include <poll.h>

#include "sock/endpoint.h"
#include "sock/sock.h"

enum { TCP_DOOR_MAX_POLLS = 65, TCP_DIAL_MAX_POLLS = ENDPOINT_MAX_ADDRESSES, TCP_TRIED_BYTES = 512 };
enum { TCP_NOTE_BYTES = 32 };

/* A door has one secret, and each caller a ticket: any number, which tells the door's owner what the connection is for.
 * This is the key to that door for that ticket. It opens it for no other. */
struct secret tcp_key(struct secret door, uint64_t ticket);

/* Keeps errno, and allows -1. */
void tcp_close(int connection);

/* ---- Listening. A silent or garbled connection holds up nobody, and is dropped within 5 s. ---- */

struct tcp_door;

struct tcp_caller {
    int connection; /* the receiver's to close */
    int sender;
    uint64_t ticket;
    uint32_t version;
    unsigned char note[TCP_NOTE_BYTES];
};

/* Listens at endpoint_of_host(), on a port of TUTTI_PORT_RANGE, and says where. Give each door its own secret: that is
 * how a dial knows that it has found the right one. */
tutti_status tcp_door_open(struct secret secret, struct endpoint *endpoint, struct tcp_door **door);

/* Listens at those of the endpoint's addresses that are this host's, and takes the others out. Port 0 is filled in. */
tutti_status tcp_door_open_at(struct secret secret, struct endpoint *endpoint, struct tcp_door **door);

/* Stops listening, but keeps the port from others until tcp_door_resume(). Meanwhile the door can only be closed. */
void tcp_door_pause(struct tcp_door *door);
tutti_status tcp_door_resume(struct tcp_door *door);

/* SOCK_OK: the next caller. SOCK_AGAIN: none yet. SOCK_STRANGER: one with the key but of another wire version, and no
 * connection; ask again. SOCK_ERROR: see errno; no caller is lost. */
enum sock_result tcp_door_next(struct tcp_door *door, struct tcp_caller *caller);

/* Fills in what to poll for before calling tcp_door_next() again, and returns how many. If that is more than one, call
 * it within a second in any case. */
int tcp_door_polls(const struct tcp_door *door, struct pollfd polls[TCP_DOOR_MAX_POLLS]);

/* NULL is allowed. */
void tcp_door_close(struct tcp_door *door);

/* ---- Connecting. The addresses are tried in order, the next one after 250 ms or a failure, and the first that proves
 * the secret is kept. The caller keeps the deadline: a stopped peer or a cut cable gives SOCK_AGAIN for minutes. ----
 */

struct tcp_dial;

/* `key` is tcp_key() of the door's secret and the ticket. NULL if there is no memory. */
struct tcp_dial *tcp_dial_start(const struct endpoint *endpoint, struct secret key, uint64_t ticket, int sender);

/* Before the first step: up to TCP_NOTE_BYTES for the door's owner, which the proof covers. */
void tcp_dial_note(struct tcp_dial *dial, const void *note, size_t bytes);

/* SOCK_OK: tcp_door_next() has handed out the other end, and the caller owns `*connection`. SOCK_AGAIN: not yet.
 * SOCK_CLOSED: the host answers, but the door is not there. SOCK_STRANGER: it has another wire version. SOCK_ERROR: no
 * address could be reached. After any but SOCK_AGAIN, step it no more. */
enum sock_result tcp_dial_step(struct tcp_dial *dial, int *connection);

/* Fills in what to poll for, and returns how many. Step again within 250 ms in any case. */
int tcp_dial_polls(const struct tcp_dial *dial, struct pollfd polls[TCP_DIAL_MAX_POLLS]);

/* Whether some address has taken the connection, as the kernel of a stopped process does. */
bool tcp_dial_has_reached(const struct tcp_dial *dial);

/* Whether some address has answered, but without proof of the secret. */
bool tcp_dial_met_other_secret(const struct tcp_dial *dial);

/* Whether every address was this host's own. If the door is on another host, SOCK_CLOSED then says nothing of it. */
bool tcp_dial_stayed_home(const struct tcp_dial *dial);

/* After a failure. ECONNREFUSED: at every address nothing listens, or something without the key does. EMFILE or ENFILE:
 * there was no descriptor for some address. Otherwise 0. */
int tcp_dial_error(const struct tcp_dial *dial);

/* For messages: "10.0.0.1:4000 (Connection refused), [fd00::1]:4000 (no answer)". Returns `text`. */
const char *tcp_dial_tried(const struct tcp_dial *dial, char text[TCP_TRIED_BYTES]);

/* NULL is allowed. */
void tcp_dial_end(struct tcp_dial *dial);

#endif
