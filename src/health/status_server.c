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
#include "health/diagnosis.h"
#include "health/status_record.h"

#define LOG_TIMEOUT (500 * MILLISECOND)
#define MESSAGE_TIMEOUT SECOND
#define WAVE_TIMEOUT SECOND

enum {
    MAX_CLIENTS = 8,    /* commands that are served at once */
    MOST_QUESTIONS = 64 /* of a survey: each waiting process makes its own */
};

static_assert(sizeof(struct status_message) <= BOOTSTRAP_MAX_BYTES, "an answer must fit in a bootstrap message");

enum { LOG_NOT_WANTED, LOG_WANTED, LOG_BEING_WRITTEN };

struct status_server {
    pthread_t thread;
    int listener, wakeup;
    atomic_bool stopping;
    /* The thread's own. The oldest client makes room for a new one. */
    struct status_client {
        int connection; /* or -1 */
        uint64_t asker;
    } clients[MAX_CLIENTS];
    unsigned accepted;
    uint64_t askers; /* numbers the clients and the surveys */

    struct status_survey survey;
    uint64_t survey_asker; /* 0 if there is none */
    uint64_t wave_ends;

    /* While it is awake. These are not freed meanwhile. */
    struct listing **held;
    struct own_rank *ranks;
    size_t count;
    bool has_gathered;
};

static void forget_in_child(void);

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_in_child);
static struct status_server *server;
static struct listing *listed; /* the latest first */
static atomic_bool survey_is_wanted;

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

/* Without memory it holds none, and the work waits for the next time. */
static void hold_listings(struct status_server *own)
{
    global_lock_take(&lock);
    size_t count = 1;
    for (const struct listing *listing = listed; listing; listing = listing->next)
        count++;
    own->held = (struct listing **)malloc(count * sizeof(struct listing *));
    own->ranks = malloc(count * sizeof *own->ranks);
    for (struct listing *listing = listed; listing && own->held && own->ranks; listing = listing->next) {
        atomic_fetch_add(&listing->holders, 1);
        own->held[own->count] = listing;
        own->ranks[own->count++].info = listing->info;
    }
    global_lock_drop(&lock);
    own->has_gathered = false;
}

static void release_listings(struct status_server *own)
{
    for (; own->count; own->count--)
        atomic_fetch_sub(&own->held[own->count - 1]->holders, 1);
    free((void *)own->held);
    free(own->ranks);
}

/* All the questions that came together get the same answer. */
static void gather(struct status_server *own)
{
    if (!own->has_gathered)
        status_record_gather(own->ranks, own->count);
    own->has_gathered = true;
}

/* NULL if it has been destroyed. */
static const struct rank_info *find_rank(const struct status_server *own, uint64_t communicator, int rank)
{
    for (size_t i = 0; i < own->count; i++) {
        const struct rank_info *info = own->ranks[i].info;
        if (atomic_load(&info->ready) && info->rank == rank && bootstrap_hash(info->bootstrap) == communicator)
            return info;
    }
    return NULL;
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
    *client = (struct status_client){connection, ++own->askers};
}

/* ---- Questions and answers ---- */

static bool post_to(const struct rank_info *info, int peer, const struct status_message *message)
{
    return info && bootstrap_post(info->bootstrap, peer, info->message_tag, message, sizeof *message,
                                  deadline_after(MESSAGE_TIMEOUT, NULL));
}

static void pass_back(struct status_server *own, struct status_message message)
{
    if (message.at) {
        const struct status_hop hop = message.route.hops[--message.at];
        post_to(find_rank(own, hop.communicator, hop.to), hop.from, &message);
    } else if (message.asker == own->survey_asker) {
        survey_take(&own->survey, &message);
    } else {
        for (struct status_client *client = own->clients; client < own->clients + MAX_CLIENTS; client++)
            if (client->asker == message.asker && send(client->connection, &message, sizeof message, MSG_NOSIGNAL) < 0)
                disconnect(client);
    }
}

static void answer(struct status_server *own, struct status_message message)
{
    gather(own);
    for (size_t i = 0; i < own->count || i == 0; i++) {
        message.kind = i + 1 < own->count ? STATUS_ANSWER : STATUS_LAST_ANSWER;
        if (own->count)
            message.record = own->ranks[i].record;
        pass_back(own, message);
    }
}

/* If the next rank cannot be asked, this one answers with what it knows of it. */
static void pass_on(struct status_server *own, struct status_message message)
{
    if (message.at == message.route.length) {
        answer(own, message);
        return;
    }
    const struct status_hop hop = message.route.hops[message.at++];
    const struct rank_info *info = find_rank(own, hop.communicator, hop.from);
    if (info && hop.to >= 0 && hop.to < info->size &&
        !status_record_for_peer(own->ranks, own->count, info, hop.to, &message.record) &&
        post_to(info, hop.to, &message))
        return;
    if (message.at < message.route.length)
        message.record.size = 0;
    message.at--;
    message.kind = STATUS_LAST_ANSWER;
    pass_back(own, message);
}

static void serve_client(struct status_server *own, struct status_client *client)
{
    struct status_message message = {0};
    const ssize_t bytes = recv(client->connection, &message, sizeof message, MSG_DONTWAIT);
    if (bytes <= 0) {
        disconnect(client);
        return;
    }
    const bool is_understood = message.version == STATUS_VERSION && message.route.length <= ROUTE_HOPS;
    pass_on(own,
            (struct status_message){STATUS_VERSION, STATUS_QUESTION, 0, message.question, client->asker,
                                    .route = is_understood ? message.route : (struct status_route){0}, .record = {0}});
}

static void read_message(struct status_server *own, const struct rank_info *info)
{
    int peer = BOOTSTRAP_ANY_RANK;
    struct status_message message;
    if (bootstrap_receive(info->bootstrap, &peer, info->message_tag, &message, sizeof message, NULL,
                          deadline_after(MESSAGE_TIMEOUT, NULL)) == TUTTI_OK &&
        message.route.length <= ROUTE_HOPS && message.at <= message.route.length)
        (message.kind == STATUS_QUESTION ? pass_on : pass_back)(own, message);
}

/* ---- This process's own survey ---- */

static void give_verdicts(struct status_server *own)
{
    for (size_t i = 0; i < own->count; i++) {
        const struct rank_info *info = own->ranks[i].info;
        struct survey_entry *entry =
            atomic_load(&info->ready) ? survey_find(&own->survey, bootstrap_hash(info->bootstrap), info->rank) : NULL;
        struct verdict verdict;
        if (entry && entry->record.state == RANK_WAITING && verdict_find(&own->survey, entry, &verdict)) {
            diagnosis_note(info->diagnosis, &verdict);
            free(verdict.links);
        }
    }
}

static void advance_survey(struct status_server *own)
{
    struct status_survey *survey = &own->survey;
    for (;;) {
        if (!own->survey_asker && !atomic_exchange(&survey_is_wanted, false))
            return;
        if (!own->survey_asker) {
            own->survey_asker = ++own->askers;
            survey_ask_process(survey, 0);
        }
        for (; survey->sent < survey->question_count; own->wave_ends = clock_now() + WAVE_TIMEOUT) {
            struct status_message question = survey_message(survey, survey->sent++);
            question.asker = own->survey_asker;
            pass_on(own, question);
        }
        if (survey->answered < survey->question_count && clock_now() < own->wave_ends)
            return;
        if (survey_next_wave(survey, true, MOST_QUESTIONS))
            continue;
        give_verdicts(own);
        survey_clear(survey);
        own->survey_asker = 0;
    }
}

/* ---- The thread's life ---- */

static void write_log(struct status_server *own, size_t index)
{
    status_record_gather(own->ranks, own->count);
    int wanted = LOG_WANTED;
    if (atomic_compare_exchange_strong(&own->held[index]->log, &wanted, LOG_BEING_WRITTEN)) {
        status_record_log(&own->ranks[index].record);
        atomic_store(&own->held[index]->log, LOG_NOT_WANTED);
    }
}

static void serve_listings(struct status_server *own)
{
    for (size_t i = 0; i < own->count; i++) {
        struct listing *listing = own->held[i];
        if (atomic_load(&listing->log) == LOG_WANTED)
            write_log(own, i);
        for (int left = atomic_load(&listing->info->ready) ? atomic_exchange(&listing->messages, 0) : 0; left; left--)
            read_message(own, listing->info);
    }
}

static void *serve(void *argument)
{
    struct status_server *own = argument;
    for (;;) {
        struct pollfd polls[MAX_CLIENTS + 2] = {[MAX_CLIENTS] = {own->wakeup, POLLIN, 0},
                                                [MAX_CLIENTS + 1] = {own->listener, POLLIN, 0}};
        for (int i = 0; i < MAX_CLIENTS; i++)
            polls[i] = (struct pollfd){own->clients[i].connection, POLLIN, 0};
        if (poll(polls, MAX_CLIENTS + 2, own->survey_asker ? 100 : -1) < 0)
            clock_sleep(20 * MILLISECOND);
        eventfd_read(own->wakeup, &(eventfd_t){0});
        if (atomic_load(&own->stopping))
            break;
        hold_listings(own);
        for (int i = 0; i < MAX_CLIENTS; i++)
            if (polls[i].revents && own->clients[i].connection >= 0)
                serve_client(own, &own->clients[i]);
        serve_listings(own);
        advance_survey(own);
        release_listings(own);
        if (polls[MAX_CLIENTS + 1].revents)
            accept_client(own);
    }
    for (int i = 0; i < MAX_CLIENTS; i++)
        disconnect(&own->clients[i]);
    survey_clear(&own->survey);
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

void status_server_add(struct listing *listing, const struct rank_info *info)
{
    listing->info = info;
    global_lock_take(&lock);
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

void status_server_survey(void)
{
    atomic_store(&survey_is_wanted, true);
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
