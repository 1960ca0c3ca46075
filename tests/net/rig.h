/* Several endpoints in one process, on the loopback, driven by one thread. */
#ifndef TUTTI_TESTS_NET_RIG_H
#define TUTTI_TESTS_NET_RIG_H

#include <stdatomic.h>

#include "base/arithmetic.h"
#include "base/capture.h"
#include "net/net.h"
#include "sock/endpoint.h"

enum { RIG_MAX_NODES = 513, RIG_WORDS = 520 };

/* Each node has these regions. Its source holds rig_byte(), and the others start as zeros. */
enum { SOURCE, TARGET, WORDS, FIRST_FREE_REGION };

struct node {
    struct net *net; /* NULL once it is closed */
    struct net_peer_info info;
    bool stopped; /* it is not driven */
    unsigned char *source, *target;
    _Atomic uint64_t *words;
};

extern struct node nodes[RIG_MAX_NODES];

/* What every node is opened with. Tests may change it first. */
extern struct net_options rig_options;

/* A GPU that host memory plays. `rig_driver_calls` counts its copies and exports. What it creates starts as 0xff. */
extern struct device rig_gpu;
extern int rig_driver_calls;
extern struct mapping rig_last_created;

/* The program's arguments are NAME=value pairs, which rig_settings() puts into the environment unless the name is
 * there. */
void rig_arguments(char **arguments);
void rig_settings(void);

tutti_status rig_register(struct net *net, uint32_t number, void *address, size_t bytes, enum net_memory memory);

void rig_open(int count, size_t bytes);
void rig_close_node(int rank);
void rig_close(void);

/* Where the node listens. */
struct endpoint rig_address(int rank);

unsigned char rig_byte(int rank, size_t offset);

/* Whether the target holds `sender`'s source from offset `from`. */
bool rig_holds(const unsigned char *target, int sender, size_t from, size_t bytes);
bool rig_is_blank(const unsigned char *target, size_t bytes);

/* From SOURCE to TARGET. With a value of 0 there is no signal; otherwise it goes to the sender's word. */
void rig_put(int sender, int receiver, uint64_t from, uint64_t to, uint64_t bytes, uint64_t value);

/* Drives every node once. If nothing moved the time before, it first sleeps for as long as they allow, so a lost
 * wake-up hangs the test. */
void rig_step(void);

#define RIG_UNTIL(condition)                                             \
    do {                                                                 \
        rank_case("%s:%d: awaiting %s", __FILE__, __LINE__, #condition); \
        while (!(condition))                                             \
            rig_step();                                                  \
    } while (0)

/* Drives them for this long. Returns how many steps that took. */
int rig_run_for(double seconds);

/* The process can then open only so many more; with -1, as many as at first. */
void rig_leave_descriptors(int count);

/* Resets one of the nodes' TCP connections, as a firewall might. `choice` picks it. False if there is none. */
bool rig_reset_connection(uint64_t choice);

/* The next of a fixed series. */
uint64_t rig_draw(void);

int rig_count_entries(const char *path);

void rig_check_no_failure(void);

/* Finds every adapter near enough for GPUDirect. */
struct net_nearness rig_nearness(void *context, const char *adapter, const char *pci_path);

#endif
