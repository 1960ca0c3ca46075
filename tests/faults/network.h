/* Faults of the network between played hosts, made on the process's own sockets. The linker's --wrap sends the
 * library's connect(), listen() and clock_gettime() here. */
#ifndef TUTTI_TESTS_FAULTS_NETWORK_H
#define TUTTI_TESTS_FAULTS_NETWORK_H

#include <stdbool.h>
#include <stdint.h>

/* Before the ranks are forked: a network with no fault. */
void network_start(void);

/* In a rank, before it opens a socket. With `hides_pauses`, its clocks miss pauses, as those of a virtual machine may.
 */
void network_enter(char host, bool hides_pauses);

/* From any rank. No connection can then be made between that host and the others. */
void network_cut(char host);
/* The same, by a firewall that answers with resets: callers are refused. */
void network_reject(char host);
void network_heal(void);

/* Resets this process's connections that cross a cut. */
void network_enforce_cuts(void);

/* Resets this process's connections to other hosts: each with that chance in 100, and of those that are numbered
 * `first` or later. Returns how many. */
int network_reset(uint64_t *seed, int percent, unsigned first);

/* Connections are numbered as they are dialled. This is the next number. */
unsigned network_connections(void);

#endif
