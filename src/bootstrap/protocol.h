/* The messages that ranks send each other after init. A kind means the same over a local socket and over a link. */
#ifndef TUTTI_BOOTSTRAP_PROTOCOL_H
#define TUTTI_BOOTSTRAP_PROTOCOL_H

enum message_kind {
    /* For a caller that waits. */
    MESSAGE_TAGGED,  /* number: the tag */
    MESSAGE_GATHER,  /* value: the round; body: the bytes of some ranks */
    MESSAGE_AGREE,   /* value: the round; number: a status; body: its cause */
    MESSAGE_DELAYED, /* value: a round; number: the rank for which the sender waits there */

    /* Gossip: across hosts, whoever learns one of these passes it to all its neighbours. */
    MESSAGE_GONE,         /* number: the rank; value: 2 * its departure + whether it may continue; body: how */
    MESSAGE_SHRUNK,       /* number: a rank that has shrunk to another communicator, or is about to */
    MESSAGE_FAILED,       /* number: the rank; value: a status; body: the cause */
    MESSAGE_HEALTH,       /* number: the rank; value: its health */
    MESSAGE_NOTICE,       /* value: the key; body: the notice */
    MESSAGE_VOTE,         /* number: the rank; value: the version; body: the lost */
    MESSAGE_ROUND_FAILED, /* number: a status; value: the round; body: the cause */

    /* About a link. */
    MESSAGE_SUBSCRIBE, /* asks for gossip over it */
    MESSAGE_RETIRE,    /* the last on it, and no sign that the sender is gone */
    MESSAGE_PING,
    MESSAGE_PONG,

    /* About one connection of a link. These are neither numbered nor repeated. */
    MESSAGE_RESUME,     /* the first; value: the number of the next message */
    MESSAGE_ACK,        /* value: how many messages the sender has received */
    MESSAGE_NO_LINK,    /* the sender has read the link to its end, and freed it */
    MESSAGE_NO_SESSION, /* the sender is a rank of another communicator */
};

#endif
