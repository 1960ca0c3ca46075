/* The rendezvous server. Each host's leader has one connection to it, and reports there the ranks that come. Once all
 * have come, every leader gets the roster; or else they all get the same error. A server keeps any number of inits
 * apart by their tickets. Its owner lends it a listener and a thread, and one thread uses it at a time. */
#ifndef TUTTI_BOOTSTRAP_SERVER_H
#define TUTTI_BOOTSTRAP_SERVER_H

#include "sock/listener.h"
#include "sock/poll_set.h"

struct rendezvous_server;

/* NULL if there is no memory. `ended`, which may be NULL, is called when an init is over, well or not. */
struct rendezvous_server *server_create(void (*ended)(void *user, uint64_t ticket), void *user);

/* NULL is allowed. */
void server_destroy(struct rendezvous_server *server);

/* Takes over what listener_accept() gave, a caller of another wire version too. */
void server_admit(struct rendezvous_server *server, const struct accepted *caller);

/* Whether it has a connection, or an error that some rank has yet to hear. If so, serve it every second at least. */
bool server_is_busy(const struct rendezvous_server *server);

void server_polls(struct rendezvous_server *server, struct poll_set *polls);
void server_serve(struct rendezvous_server *server, const struct poll_set *polls);

#endif
