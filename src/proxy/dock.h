/* A rank's dock: where its kernels trade with the ranks of other domains. It has an endpoint of the network, a queue
 * of transfers (transfer.h) that the proxy serves, and two memories that peers write: boxes for data, and words for
 * signals. What lies where in those is the kernels' business, but for the first word: the count of launches that have
 * ended, which tells the proxy when it may sleep.
 *
 * Once it is started, any thread may call. */
#ifndef TUTTI_PROXY_DOCK_H
#define TUTTI_PROXY_DOCK_H

#include <pthread.h>

#include "base/trace.h"
#include "net/net.h"
#include "tutti_device/queue.h"

struct dock;

/* Regions of the endpoint from this number on are for others to register. */
enum { DOCK_FIRST_FREE_REGION = 16 };

struct dock_options {
    struct net_options net;
    size_t word_bytes, box_bytes;
    uint64_t first_ticket;
    uint64_t *tickets;   /* as in ring_queue() */
    struct trace *trace; /* may be NULL */
};

struct dock_view {
    tutti_queue queue;
    char *words, *boxes; /* as kernels address them. The words start as zeros */
    char *words_on_host;
    size_t bytes;    /* of all its memories */
    bool gpu_direct; /* the boxes are in the GPU's memory */
};

/* `*opened` is to be closed in any case. Meet the peers with dock_lock() and net_add_peer(), and then start it. */
tutti_status dock_open(const struct dock_options *options, struct dock **opened, struct net_peer_info *card);
tutti_status dock_start(struct dock *dock, pthread_t *proxy);

/* No kernel may be running. NULL is allowed. */
void dock_close(struct dock *dock);

const struct dock_view *dock_view(const struct dock *dock);

/* The endpoint is the caller's until it unlocks. If it is not the proxy's thread and has queued puts, it calls
 * dock_drive() next. It must not call the GPU's driver meanwhile. */
struct net *dock_lock(struct dock *dock);
void dock_unlock(struct dock *dock);

/* Like net_register(), without the lock: the proxy goes on while this calls the driver. */
tutti_status dock_register(struct dock *dock, uint32_t number, struct net_region wanted);

/* Before a GPU's launch: the proxy polls until so many have ended, or for good if this one goes into a graph. */
void dock_expect(struct dock *dock, uint64_t launches, bool captured);

/* No more launches will post anything. */
void dock_expect_nothing(struct dock *dock);

/* A CPU's kernel serves its own queue with this, which spares it two changes of thread on every hop. The proxy then
 * keeps out of the way. Returns whether anything moved. */
bool dock_assist(void *dock);

/* Moves what can move now. Returns a count that rises whenever anything does, on any thread. */
uint64_t dock_drive(struct dock *dock);

/* Sets one of the peer's words, after the transfers that the proxy has taken up. */
void dock_signal(struct dock *dock, int peer, size_t word, uint64_t value);

/* The peer is gone: transfers to it count as done from now on. So do those over a link that has failed. */
void dock_write_off(struct dock *dock, int peer);

/* The first peer that is not written off, but to which a transfer was lost; or -1. */
int dock_failure(struct dock *dock, char *cause, size_t bytes);

/* As net_failure_status(), for that peer. */
tutti_status dock_failure_status(struct dock *dock, int peer);

#endif
