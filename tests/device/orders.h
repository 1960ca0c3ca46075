/* What the tests' one kernel can be told to do. orders.c is compiled for the CPU and again for a GPU. */
#ifndef TUTTI_TESTS_ORDERS_H
#define TUTTI_TESTS_ORDERS_H

#include "tutti_device.h"

enum deed {
    PUT,      /* `bytes` at `from` to the next rank's `to`, and waits for the previous rank's */
    GET,      /* the same from the next rank */
    WORDS,    /* likewise a word: it writes one, and copies what it then reads back to `from` */
    PACKETS,  /* `bytes` at `from` to every rank's row at `to`, and unpacks each row after the rows; `times` is the flag
               */
    PORT_PUT, /* like PUT, in `times` pieces, and then wipes the source */
    SWITCH,   /* this rank's share of the sum of `bytes` at `from` to everyone's `to`; `times` is the type */

    /* These wait for rank `times`, which does nothing. */
    AWAIT_SIGNAL,
    AWAIT_PACKET,
    AWAIT_PORT,
    AWAIT_SWITCH,

    /* These are one call by one thread, on channel `index` to rank `times`. A packet's flag is `from`, and a port is
       flushed. */
    ONE_PUT,
    ONE_PORT_PUT,
    ONE_PACKET,
};

struct order {
    enum deed deed;
    int times, index;
    tutti_u64 to, from, bytes;
    tutti_u64 *failures; /* it sets this word if a call gives false */
};

/* Block b uses channel b, and its share of the bytes. */
enum { GPU_BLOCKS = 3 };

#ifndef __cplusplus
void order_on_cpu(tutti_channels channels, struct order order);
int order_on_gpu(tutti_channels channels, struct order order, void *stream);
#endif

#endif
