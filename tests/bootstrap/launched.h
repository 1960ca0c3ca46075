/* For tests whose ranks play a launched job. All of it runs in a rank. */
#ifndef TUTTI_TESTS_BOOTSTRAP_LAUNCHED_H
#define TUTTI_TESTS_BOOTSTRAP_LAUNCHED_H

#include "party.h"

/* Leaves only the played host and the loopback in the environment, and no folder for a key file. */
void launched_clear(void);

/* Sets variables given as "A=1 B=2". */
PRINTF_LIKE void launched_set(const char *format, ...);

/* Collective: a new random TUTTI_JOB. */
const char *launched_secret(void);

/* A TCP socket on the loopback that does not listen. Its port goes to nobody else, but a rank can listen there. */
int launched_reserve_port(int *port);

/* Collective: a port for rank 0 to listen at. */
int launched_port(void);

/* Collective: one communicator by the environment, used once. Returns its count of hosts. */
int launched_meet(void);

/* Returns once this process has that many listening TCP sockets. */
void launched_await_listeners(int count);

/* Collective: a new folder in /tmp that any user can write to; and its removal. */
const char *launched_make_folder(void);
void launched_remove_folder(const char *folder);

#endif
