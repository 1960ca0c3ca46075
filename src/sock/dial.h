/* Connects to a TCP listener and makes the handshake. The addresses are tried in order, the next one after 250 ms or a
 * failure, and the first that proves the secret is kept. No call blocks, and one thread uses a dial at a time. The
 * caller keeps the deadline: a stopped peer or a cut cable gives SOCK_AGAIN for minutes. */
#ifndef TUTTI_SOCK_DIAL_H
#define TUTTI_SOCK_DIAL_H

#include <poll.h>

#include "sock/endpoint.h"
#include "sock/handshake.h"

enum { TCP_DIAL_MAX_POLLS = ENDPOINT_MAX_ADDRESSES, TCP_TRIED_BYTES = 512 };

struct tcp_dial;

/* `key` is handshake_key() of the listener's secret and the ticket. NULL if there is no memory. */
struct tcp_dial *tcp_dial_start(const struct endpoint *endpoint, struct secret key, uint64_t ticket, int sender);

/* Before the first step: up to HANDSHAKE_NOTE_BYTES for the listener's owner, which the proof covers. */
void tcp_dial_note(struct tcp_dial *dial, const void *note, size_t bytes);

/* SOCK_OK: listener_accept() has handed out the other end, and the caller owns `*connection`. SOCK_AGAIN: not yet.
 * SOCK_CLOSED: the host answers, but the listener is not there. SOCK_STRANGER: it has another wire version. SOCK_ERROR:
 * no address could be reached. After any but SOCK_AGAIN, step it no more. */
enum sock_result tcp_dial_step(struct tcp_dial *dial, int *connection);

/* Fills in what to poll for, and returns how many. Step again within 250 ms in any case. */
int tcp_dial_polls(const struct tcp_dial *dial, struct pollfd polls[TCP_DIAL_MAX_POLLS]);

/* Whether some address has taken the connection, as the kernel of a stopped process does. */
bool tcp_dial_has_reached(const struct tcp_dial *dial);

/* Whether some address has answered, but without proof of the secret. */
bool tcp_dial_met_other_secret(const struct tcp_dial *dial);

/* Whether every address was this host's own. SOCK_CLOSED then says nothing of a listener on another host. */
bool tcp_dial_tried_only_self(const struct tcp_dial *dial);

/* After a failure. ECONNREFUSED: at every address nothing listens, or something without the key does. EMFILE or ENFILE:
 * there was no descriptor for some address. Otherwise 0. */
int tcp_dial_error(const struct tcp_dial *dial);

/* For messages: "10.0.0.1:4000 (Connection refused), [fd00::1]:4000 (no answer)". Returns `text`. */
const char *tcp_dial_tried(const struct tcp_dial *dial, char text[TCP_TRIED_BYTES]);

/* NULL is allowed. */
void tcp_dial_end(struct tcp_dial *dial);

#endif
