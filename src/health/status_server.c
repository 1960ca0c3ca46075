#include "health/status_server.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/thread.h"
#include "health/status_record.h"
#include "sock/secret.h"

#define LOG_TIMEOUT (500 * MILLISECOND)
#define MESSAGE_TIMEOUT SECOND

/* Commands that are served at once. */
enum { MAX_CLIENTS = 8 };

static_assert(sizeof(struct status_record) <= BOOTSTRAP_MAX_BYTES, "a record must fit in a bootstrap message");

enum { LOG_NOT_WANTED, LOG_WANTED, LOG_BEING_WRITTEN };

struct status_server {
    pthread_t thread;
    int listener, wakeup;
    atomic_bool stopping;
    /* The thread's own. The oldest client makes room for a new one. */
    struct status_client {
        int connection;        /* or -1 */
        uint64_t communicator; /* whose answers it awaits, or 0 */
    } clients[MAX_CLIENTS];
    unsigned accepted;
};

static void forget_in_child(void);

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_in_child);
static struct status_server *server;
static struct listing *listed; /* the latest first */
static uint64_t listings;

static void close_descriptors(const struct status_server *own)
{
    close(own->listener);
    close(own->wakeup);
}

static void forget_in_child(void)
{
    if (server)
        close_descriptors(server);
    server = NULL;
    listed = NULL;
}

static void wake_server(void)
{
    global_lock_take(&lock);
    if (server)
        eventfd_write(server->wakeup, 1);
    global_lock_drop(&lock);
}

/* Releases `listing` and holds the next; NULL is before the first and after the last. One that is held is not freed. */
static struct listing *next_listing(struct listing *listing)
{
    global_lock_take(&lock);
    struct listing *next = listed;
    while (listing && next && next->number >= listing->number)
        next = next->next;
    if (next)
        atomic_fetch_add(&next->holders, 1);
    if (listing)
        atomic_fetch_sub(&listing->holders, 1);
    global_lock_drop(&lock);
    return next;
}

static void gather_record(const struct listing *listing, struct status_record *record)
{
    const struct rank_info *info = listing->info;
    status_record_gather(info, record);
    record->communicator = atomic_load(&info->ready) ? bootstrap_hash(info->bootstrap) : listing->id_hash;
}

/* ---- Clients ---- */

static void disconnect(struct status_client *client)
{
    if (client->connection >= 0) {
        shutdown(client->connection, SHUT_RDWR); /* a forked child may hold a copy */
        close(client->connection);
    }
    *client = (struct status_client){-1, 0};
}

static void send_record(struct status_client *client, const struct status_record *record)
{
    if (client->connection >= 0 && send(client->connection, record, sizeof *record, MSG_NOSIGNAL) < 0)
        disconnect(client);
}

static void accept_client(struct status_server *own)
{
    const int connection = accept4(own->listener, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0) {
        clock_sleep(20 * MILLISECOND); /* descriptors may have run out */
        return;
    }
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    const struct timeval timeout = {1, 0};
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0 || peer.uid != geteuid() ||
        setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) != 0) {
        close(connection);
        return;
    }
    struct status_client *client = &own->clients[own->accepted++ % MAX_CLIENTS];
    disconnect(client);
    client->connection = connection;
}

/* Asks those that can answer, and answers for the others. */
static void ask_peers(const struct rank_info *info, struct status_client *client)
{
    const struct deadline deadline = deadline_after(MESSAGE_TIMEOUT, NULL);
    for (int peer = 0; peer < info->size; peer++) {
        if (peer == info->rank)
            continue;
        struct status_record record = {STATUS_VERSION, client->communicator, peer, info->size, .state = RANK_ASKED};
        const char *how = how_left(info, peer);
        const enum bootstrap_health health = bootstrap_health(info->bootstrap, peer);
        if (!how && health == BOOTSTRAP_RUNNING) {
            bootstrap_send(info->bootstrap, peer, info->message_tag, &record, sizeof record, -1, deadline);
            continue;
        }
        const bool stopped = health == BOOTSTRAP_STOPPED;
        record.state = how ? RANK_GONE : stopped ? RANK_STOPPED : RANK_UNREACHABLE;
        snprintf(record.summary, sizeof record.summary, "%s", how ? how : stopped ? "is stopped" : "is unreachable");
        send_record(client, &record);
    }
}

static void answer(struct status_client *client)
{
    struct status_request request = {0};
    if (recv(client->connection, &request, sizeof request, MSG_DONTWAIT) < (ssize_t)sizeof request.version) {
        disconnect(client);
        return;
    }
    client->communicator = request.version == STATUS_VERSION ? request.communicator : 0;
    bool asked = false;
    for (struct listing *listing = next_listing(NULL); listing; listing = next_listing(listing)) {
        struct status_record record;
        if (!client->communicator && client->connection >= 0) {
            gather_record(listing, &record);
            send_record(client, &record);
        } else if (!asked && atomic_load(&listing->info->ready) &&
                   bootstrap_hash(listing->info->bootstrap) == client->communicator) {
            asked = true;
            ask_peers(listing->info, client);
        }
    }
    if (!asked)
        disconnect(client);
}

/* ---- Work that other threads ask for ---- */

static void read_message(struct status_server *own, struct listing *listing)
{
    int peer = BOOTSTRAP_ANY_RANK;
    struct status_record record;
    if (bootstrap_receive(listing->info->bootstrap, &peer, listing->info->message_tag, &record, sizeof record, NULL,
                          deadline_after(MESSAGE_TIMEOUT, NULL)) != TUTTI_OK)
        return;
    if (record.state == RANK_ASKED) {
        gather_record(listing, &record);
        bootstrap_send(listing->info->bootstrap, peer, listing->info->message_tag, &record, sizeof record, -1,
                       deadline_after(MESSAGE_TIMEOUT, NULL));
        return;
    }
    for (struct status_client *client = own->clients; client < own->clients + MAX_CLIENTS; client++)
        if (client->communicator == record.communicator)
            send_record(client, &record);
}

static void write_log(struct listing *listing)
{
    struct status_record record;
    gather_record(listing, &record);
    int wanted = LOG_WANTED;
    if (atomic_compare_exchange_strong(&listing->log, &wanted, LOG_BEING_WRITTEN)) {
        status_record_log(&record);
        atomic_store(&listing->log, LOG_NOT_WANTED);
    }
}

static void serve_wakeup(struct status_server *own)
{
    eventfd_t wakeups;
    eventfd_read(own->wakeup, &wakeups);
    for (struct listing *listing = next_listing(NULL); listing; listing = next_listing(listing)) {
        if (atomic_load(&listing->log) == LOG_WANTED)
            write_log(listing);
        for (int messages = atomic_exchange(&listing->messages, 0); messages > 0; messages--)
            read_message(own, listing);
    }
}

/* ---- The thread's life ---- */

static void *serve(void *argument)
{
    struct status_server *own = argument;
    while (!atomic_load(&own->stopping)) {
        struct pollfd polls[MAX_CLIENTS + 2] = {[MAX_CLIENTS] = {own->wakeup, POLLIN, 0},
                                                [MAX_CLIENTS + 1] = {own->listener, POLLIN, 0}};
        for (int i = 0; i < MAX_CLIENTS; i++)
            polls[i] = (struct pollfd){own->clients[i].connection, POLLIN, 0};
        if (poll(polls, MAX_CLIENTS + 2, -1) < 0)
            clock_sleep(20 * MILLISECOND);
        for (int i = 0; i < MAX_CLIENTS; i++)
            if (polls[i].revents)
                answer(&own->clients[i]);
        if (polls[MAX_CLIENTS].revents && !atomic_load(&own->stopping))
            serve_wakeup(own);
        if (polls[MAX_CLIENTS + 1].revents)
            accept_client(own);
    }
    for (int i = 0; i < MAX_CLIENTS; i++)
        disconnect(&own->clients[i]);
    return NULL;
}

static bool listen_for_clients(int listener)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, STATUS_SOCKET_PREFIX "%u/%d/%" PRIx64,
                          geteuid(), getpid(), clock_monotonic());
    return bind(listener, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + length) == 0 &&
           listen(listener, MAX_CLIENTS) == 0;
}

static struct status_server *start_server(void)
{
    struct status_server *own = calloc(1, sizeof *own);
    if (!own)
        return NULL;
    for (int i = 0; i < MAX_CLIENTS; i++)
        own->clients[i].connection = -1;
    own->listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    own->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (own->listener >= 0 && own->wakeup >= 0 && listen_for_clients(own->listener) &&
        thread_start(&own->thread, "tutti-status", serve, own) == TUTTI_OK)
        return own;
    close_descriptors(own);
    free(own);
    return NULL;
}

static void stop_server(struct status_server *own)
{
    if (!own)
        return;
    atomic_store(&own->stopping, true);
    eventfd_write(own->wakeup, 1);
    pthread_join(own->thread, NULL);
    close_descriptors(own);
    free(own);
}

/* Until they have met, the id is all that a communicator's ranks have in common. */
void status_server_add(struct listing *listing, const struct rank_info *info, const tutti_id *id)
{
    listing->info = info;
    listing->id_hash = secret_hash((struct secret){0}, id, sizeof *id);
    global_lock_take(&lock);
    listing->number = ++listings;
    listing->next = listed;
    listed = listing;
    const bool served = server;
    global_lock_drop(&lock);

    /* Starting may write to the log, which has a lock of its own. */
    struct status_server *own = served ? NULL : start_server();
    global_lock_take(&lock);
    if (!server) {
        server = own;
        own = NULL;
    }
    global_lock_drop(&lock);
    stop_server(own);
}

void status_server_remove(struct listing *listing)
{
    global_lock_take(&lock);
    struct listing **link = &listed;
    while (*link && *link != listing)
        link = &(*link)->next;
    if (*link)
        *link = listing->next;
    struct status_server *idle = listed ? NULL : server;
    server = listed ? server : NULL;
    global_lock_drop(&lock);
    stop_server(idle);
    while (atomic_load(&listing->holders))
        clock_sleep(MILLISECOND / 4);
}

void status_server_note_message(struct listing *listing)
{
    atomic_fetch_add(&listing->messages, 1);
    wake_server();
}

/* A record that came later than the fault's own message would take its place as the last warning. */
void status_server_log(struct listing *listing)
{
    atomic_store(&listing->log, LOG_WANTED);
    wake_server();
    for (uint64_t start = clock_now(); atomic_load(&listing->log) != LOG_NOT_WANTED; clock_sleep(MILLISECOND)) {
        int wanted = LOG_WANTED;
        if (clock_now() - start > LOG_TIMEOUT)
            atomic_compare_exchange_strong(&listing->log, &wanted, LOG_NOT_WANTED);
    }
}
