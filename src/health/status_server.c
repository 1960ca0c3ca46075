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

#define LOG_PATIENCE (500 * MILLISECOND)
#define MAIL_PATIENCE SECOND

/* Commands that are served at once. */
enum { MAX_CALLERS = 8 };

static_assert(sizeof(struct rank_record) <= BOOTSTRAP_MAX_MAIL, "a record must fit in a letter");

struct service {
    pthread_t thread;
    int listener, bell;
    atomic_bool stopping;
    /* The thread's own. The oldest caller makes room for a new one. */
    struct caller {
        int connection;        /* or -1 */
        uint64_t communicator; /* whose answers it awaits, or 0 */
    } callers[MAX_CALLERS];
    unsigned calls_taken;
};

static void forget_in_child(void);

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_in_child);
static struct service *service;
static tutti_comm *listed; /* the latest first */
static uint64_t listings;

static void close_descriptors(const struct service *own)
{
    close(own->listener);
    close(own->bell);
}

static void forget_in_child(void)
{
    if (service)
        close_descriptors(service);
    service = NULL;
    listed = NULL;
}

static void ring(void)
{
    global_lock_take(&lock);
    if (service)
        eventfd_write(service->bell, 1);
    global_lock_drop(&lock);
}

/* Lets go of `comm`, and holds the next; NULL is before the first and after the last. One that is held is not freed. */
static tutti_comm *next_comm(tutti_comm *comm)
{
    global_lock_take(&lock);
    tutti_comm *next = listed;
    while (comm && next && next->inquiries.listing >= comm->inquiries.listing)
        next = next->inquiries.next;
    if (next)
        atomic_fetch_add(&next->inquiries.holders, 1);
    if (comm)
        atomic_fetch_sub(&comm->inquiries.holders, 1);
    global_lock_drop(&lock);
    return next;
}

/* ---- Callers ---- */

static void hang_up(struct caller *caller)
{
    if (caller->connection >= 0) {
        shutdown(caller->connection, SHUT_RDWR); /* a forked child may hold a copy */
        close(caller->connection);
    }
    *caller = (struct caller){-1, 0};
}

static void tell(struct caller *caller, const struct rank_record *record)
{
    if (caller->connection >= 0 && send(caller->connection, record, sizeof *record, MSG_NOSIGNAL) < 0)
        hang_up(caller);
}

static void take_call(struct service *own)
{
    const int connection = accept4(own->listener, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0) {
        clock_sleep(20 * MILLISECOND); /* descriptors may have run out */
        return;
    }
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    const struct timeval patience = {1, 0};
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0 || peer.uid != geteuid() ||
        setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) != 0) {
        close(connection);
        return;
    }
    struct caller *caller = &own->callers[own->calls_taken++ % MAX_CALLERS];
    hang_up(caller);
    caller->connection = connection;
}

static void judge_health(enum bootstrap_health health, struct rank_record *record)
{
    if (health == BOOTSTRAP_RUNNING)
        return;
    record->state = health == BOOTSTRAP_STOPPED ? RANK_STOPPED : RANK_UNREACHABLE;
    snprintf(record->summary, sizeof record->summary, "is %s", health == BOOTSTRAP_STOPPED ? "stopped" : "unreachable");
}

static void ask_peers(tutti_comm *comm, struct caller *caller)
{
    const struct deadline deadline = deadline_after(MAIL_PATIENCE, NULL);
    for (int peer = 0; peer < comm->size; peer++) {
        struct rank_record record = {INQUIRY_VERSION, caller->communicator, peer, comm->size, .state = RANK_ASKED};
        pthread_mutex_lock(&comm->lock);
        snprintf(record.summary, sizeof record.summary, "%s", comm->departures[peer].how);
        pthread_mutex_unlock(&comm->lock);
        if (record.summary[0])
            record.state = RANK_GONE;
        else if (peer != comm->rank)
            judge_health(bootstrap_health(comm->bootstrap, peer), &record);
        if (record.state != RANK_ASKED)
            tell(caller, &record);
        else if (peer != comm->rank)
            bootstrap_send(comm->bootstrap, peer, MAIL_INQUIRY, &record, sizeof record, -1, deadline);
    }
}

static void answer(struct caller *caller)
{
    struct inquiry inquiry = {0};
    if (recv(caller->connection, &inquiry, sizeof inquiry, MSG_DONTWAIT) < (ssize_t)sizeof inquiry.version) {
        hang_up(caller);
        return;
    }
    caller->communicator = inquiry.version == INQUIRY_VERSION ? inquiry.communicator : 0;
    bool asked = false;
    for (tutti_comm *comm = next_comm(NULL); comm; comm = next_comm(comm)) {
        struct rank_record record;
        if (!caller->communicator && caller->connection >= 0) {
            record_gather(comm, &record);
            tell(caller, &record);
        } else if (!asked && atomic_load(&comm->made) && bootstrap_hash(comm->bootstrap) == caller->communicator) {
            asked = true;
            ask_peers(comm, caller);
        }
    }
    if (!asked)
        hang_up(caller);
}

/* ---- The bell ---- */

static void read_letter(struct service *own, tutti_comm *comm)
{
    int peer = BOOTSTRAP_ANY_RANK;
    struct rank_record record;
    if (bootstrap_receive(comm->bootstrap, &peer, MAIL_INQUIRY, &record, sizeof record, NULL,
                          deadline_after(MAIL_PATIENCE, NULL)) != TUTTI_OK)
        return;
    if (record.state == RANK_ASKED) {
        record_gather(comm, &record);
        record.communicator = bootstrap_hash(comm->bootstrap);
        bootstrap_send(comm->bootstrap, peer, MAIL_INQUIRY, &record, sizeof record, -1,
                       deadline_after(MAIL_PATIENCE, NULL));
        return;
    }
    for (struct caller *caller = own->callers; caller < own->callers + MAX_CALLERS; caller++)
        if (caller->communicator == record.communicator)
            tell(caller, &record);
}

enum { LOG_NOT_WANTED, LOG_WANTED, LOG_BEING_WRITTEN };

static void write_log(tutti_comm *comm)
{
    struct rank_record record;
    record_gather(comm, &record);
    int wanted = LOG_WANTED;
    if (atomic_compare_exchange_strong(&comm->inquiries.log, &wanted, LOG_BEING_WRITTEN)) {
        record_log(&record);
        atomic_store(&comm->inquiries.log, LOG_NOT_WANTED);
    }
}

static void answer_bell(struct service *own)
{
    eventfd_t rings;
    eventfd_read(own->bell, &rings);
    for (tutti_comm *comm = next_comm(NULL); comm; comm = next_comm(comm)) {
        if (atomic_load(&comm->inquiries.log) == LOG_WANTED)
            write_log(comm);
        for (int letters = atomic_exchange(&comm->inquiries.letters, 0); letters > 0; letters--)
            read_letter(own, comm);
    }
}

/* ---- The thread's life ---- */

static void *serve(void *argument)
{
    struct service *own = argument;
    while (!atomic_load(&own->stopping)) {
        struct pollfd polls[MAX_CALLERS + 2] = {[MAX_CALLERS] = {own->bell, POLLIN, 0},
                                                [MAX_CALLERS + 1] = {own->listener, POLLIN, 0}};
        for (int i = 0; i < MAX_CALLERS; i++)
            polls[i] = (struct pollfd){own->callers[i].connection, POLLIN, 0};
        if (poll(polls, MAX_CALLERS + 2, -1) < 0)
            clock_sleep(20 * MILLISECOND);
        for (int i = 0; i < MAX_CALLERS; i++)
            if (polls[i].revents)
                answer(&own->callers[i]);
        if (polls[MAX_CALLERS].revents && !atomic_load(&own->stopping))
            answer_bell(own);
        if (polls[MAX_CALLERS + 1].revents)
            take_call(own);
    }
    for (int i = 0; i < MAX_CALLERS; i++)
        hang_up(&own->callers[i]);
    return NULL;
}

static bool listen_for_callers(int listener)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, INQUIRY_PREFIX "%u/%d/%" PRIx64, geteuid(),
                          getpid(), clock_monotonic());
    return bind(listener, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + length) == 0 &&
           listen(listener, MAX_CALLERS) == 0;
}

static struct service *start_service(void)
{
    struct service *own = calloc(1, sizeof *own);
    if (!own)
        return NULL;
    for (int i = 0; i < MAX_CALLERS; i++)
        own->callers[i].connection = -1;
    own->listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    own->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (own->listener >= 0 && own->bell >= 0 && listen_for_callers(own->listener) &&
        thread_start(&own->thread, "tutti-status", serve, own) == TUTTI_OK)
        return own;
    close_descriptors(own);
    free(own);
    return NULL;
}

static void stop_service(struct service *own)
{
    if (!own)
        return;
    atomic_store(&own->stopping, true);
    eventfd_write(own->bell, 1);
    pthread_join(own->thread, NULL);
    close_descriptors(own);
    free(own);
}

/* FNV-1a. Until they have met, it is all that a communicator's ranks have in common. */
static uint64_t hash_id(const tutti_id *id)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < sizeof *id; i++)
        hash = (hash ^ ((const unsigned char *)id)[i]) * UINT64_C(0x100000001b3);
    return hash;
}

void inquiry_add(tutti_comm *comm, const tutti_id *id)
{
    comm->inquiries.id_hash = hash_id(id);
    global_lock_take(&lock);
    comm->inquiries.listing = ++listings;
    comm->inquiries.next = listed;
    listed = comm;
    const bool served = service;
    global_lock_drop(&lock);

    /* Starting may write to the log, which has a lock of its own. */
    struct service *own = served ? NULL : start_service();
    global_lock_take(&lock);
    if (!service) {
        service = own;
        own = NULL;
    }
    global_lock_drop(&lock);
    stop_service(own);
}

void inquiry_remove(tutti_comm *comm)
{
    global_lock_take(&lock);
    tutti_comm **link = &listed;
    while (*link && *link != comm)
        link = &(*link)->inquiries.next;
    if (*link)
        *link = comm->inquiries.next;
    struct service *idle = listed ? NULL : service;
    service = listed ? service : NULL;
    global_lock_drop(&lock);
    stop_service(idle);
    while (atomic_load(&comm->inquiries.holders))
        clock_sleep(MILLISECOND / 4);
}

void inquiry_note_mail(tutti_comm *comm)
{
    atomic_fetch_add(&comm->inquiries.letters, 1);
    ring();
}

/* A record that came later than the fault's own message would take its place as the last warning. */
void inquiry_log(tutti_comm *comm)
{
    atomic_store(&comm->inquiries.log, LOG_WANTED);
    ring();
    for (uint64_t start = clock_now(); atomic_load(&comm->inquiries.log) != LOG_NOT_WANTED; clock_sleep(MILLISECOND)) {
        int wanted = LOG_WANTED;
        if (clock_now() - start > LOG_PATIENCE)
            atomic_compare_exchange_strong(&comm->inquiries.log, &wanted, LOG_NOT_WANTED);
    }
}
