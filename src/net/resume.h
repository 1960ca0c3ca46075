/* A link outlasts its connection. Both ends number the pieces. On every new connection the receiver lets go of the old
 * one, forgets the pieces that it has not delivered, and says how many it has. The sender goes on from there.
 *
 * So a piece is written again only if neither its signal nor a later one has been stored. Nobody knows yet that it is
 * in place, and so nobody can have put that place to another use. */
#ifndef TUTTI_NET_RESUME_H
#define TUTTI_NET_RESUME_H

#include "net/link.h"

/* The receiver's first words on a link's connection. */
struct greeting {
    uint64_t delivered, epoch;
};

/* Takes over a socket that has proved the secret, in place of any other. */
void resume_attach(struct net_link *link, int socket);

/* At a sender that awaits it. Returns whether it has come. */
bool resume_take_greeting(struct net_link *link);

/* Resets the connection, and stops the transport's use of the link unless that outlasts sockets. */
void resume_detach(struct net_link *link);

#endif
