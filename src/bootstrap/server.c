#include "bootstrap/server.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "bootstrap/rendezvous.h"
#include "bootstrap/types.h"
#include "sock/connection.h"

/* How long an error waits for ranks that have yet to come: the default of TUTTI_TIMEOUT. */
#define KEEP_ERROR (1800 * SECOND)

/* A leader that is stopped would never close its end. */
#define CLOSE_WITHIN (3 * SECOND)

struct rendezvous {
    struct rendezvous *next;
    uint64_t ticket;
    int size, first; /* as the first rank to come said, and that rank */
    int arrived, expected;
    int host_count;
    int creator;        /* its rank, or -1 */
    tutti_status error; /* the first, with */
    char cause[STATUS_TEXT_BYTES];
    uint64_t failed_at;
    struct roster *roster;
};

/* One host's leader. */
struct server_client {
    struct server_client *next;
    struct connection connection;
    uint64_t ticket;
    int rank, host;
    int place;                     /* among the polls, or -1 */
    struct rendezvous *rendezvous; /* while it waits there */
    bool is_finishing;
    uint64_t finished; /* when all had been said to it, or 0 */
};

struct rendezvous_server {
    void (*ended)(void *user, uint64_t ticket);
    void *user;
    struct server_client *clients;
    struct rendezvous *inits;
};

struct rendezvous_server *server_create(void (*ended)(void *user, uint64_t ticket), void *user)
{
    struct rendezvous_server *server = malloc(sizeof *server);
    if (server)
        *server = (struct rendezvous_server){ended, .user = user};
    return server;
}

bool server_is_busy(const struct rendezvous_server *server)
{
    return server->clients || server->inits;
}

static void finish(struct server_client *client)
{
    connection_flush(&client->connection);
    client->rendezvous = NULL;
    client->is_finishing = true;
}

static void finish_all(const struct rendezvous_server *server, const struct rendezvous *rendezvous)
{
    for (struct server_client *client = server->clients; client; client = client->next)
        if (client->rendezvous == rendezvous)
            finish(client);
}

static void forget(struct rendezvous_server *server, struct rendezvous *rendezvous)
{
    finish_all(server, rendezvous);
    struct rendezvous **link = &server->inits;
    while (*link != rendezvous)
        link = &(*link)->next;
    *link = rendezvous->next;
    if (server->ended)
        server->ended(server->user, rendezvous->ticket);
    free(rendezvous->roster);
    free(rendezvous);
}

static void tell_all(const struct rendezvous_server *server, const struct rendezvous *rendezvous,
                     struct sock_message message, const void *body)
{
    for (struct server_client *client = server->clients; client; client = client->next)
        if (client->rendezvous == rendezvous)
            connection_put(&client->connection, message, body);
}

static struct sock_message error_message(const struct rendezvous *rendezvous)
{
    return message_of_text(RENDEZVOUS_ERROR, rendezvous->error, 0, rendezvous->cause);
}

__attribute__((format(printf, 4, 5))) static void report_error(struct rendezvous_server *server,
                                                               struct rendezvous *rendezvous, tutti_status error,
                                                               const char *format, ...)
{
    if (rendezvous->error != TUTTI_OK)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rendezvous->cause, sizeof rendezvous->cause, format, arguments);
    va_end(arguments);
    rendezvous->error = error;
    rendezvous->failed_at = clock_now();
    tell_all(server, rendezvous, error_message(rendezvous), rendezvous->cause);
    finish_all(server, rendezvous);
}

static struct rendezvous *find(const struct rendezvous_server *server, uint64_t ticket)
{
    struct rendezvous *rendezvous = server->inits;
    while (rendezvous && rendezvous->ticket != ticket)
        rendezvous = rendezvous->next;
    return rendezvous;
}

static struct rendezvous *add_rendezvous(struct rendezvous_server *server, uint64_t ticket, int rank, int size)
{
    struct roster *roster = roster_create(size);
    struct rendezvous *rendezvous = roster ? malloc(sizeof *rendezvous) : NULL;
    if (!rendezvous) {
        free(roster);
        return NULL;
    }
    *rendezvous =
        (struct rendezvous){server->inits, ticket, size, rank, .expected = size, .creator = -1, .roster = roster};
    return server->inits = rendezvous;
}

/* A leader that has all the ranks needs no roster. */
static void conclude(struct rendezvous_server *server, struct rendezvous *rendezvous)
{
    struct roster *roster = rendezvous->roster;
    int *numbers = rendezvous->host_count > 1 ? calloc((size_t)rendezvous->host_count, sizeof *numbers) : NULL;
    for (int rank = 0; numbers && rank < rendezvous->size; rank++) {
        int *number = &numbers[roster->entries[rank].host];
        if (!*number)
            *number = (int)++roster->host_count;
        roster->entries[rank].host = (uint32_t)*number - 1;
    }
    if (numbers)
        tell_all(server, rendezvous, (struct sock_message){RENDEZVOUS_ROSTER, .bytes = roster_bytes(rendezvous->size)},
                 roster);
    free(numbers);
    forget(server, rendezvous);
}

static bool is_present(const struct rendezvous *rendezvous, int rank)
{
    return rank < rendezvous->size && rendezvous->roster->entries[rank].process.pid;
}

/* Where this rank belongs, or NULL. One that comes again after an error begins a new attempt with the same id. */
static struct rendezvous *place_rank(struct rendezvous_server *server, struct server_client *client, int rank,
                                     const struct arrival *arrival)
{
    struct rendezvous *rendezvous = find(server, client->ticket);
    if (client->is_finishing)
        return rendezvous && rendezvous->error != TUTTI_OK ? rendezvous : NULL;
    if (rendezvous && rendezvous->error != TUTTI_OK && is_present(rendezvous, rank) && !arrival->is_duplicate) {
        forget(server, rendezvous);
        rendezvous = NULL;
    }
    if (!rendezvous)
        rendezvous = add_rendezvous(server, client->ticket, rank, arrival->size);
    if (rendezvous && rendezvous->error != TUTTI_OK)
        connection_put(&client->connection, error_message(rendezvous), rendezvous->cause);
    if (!rendezvous || rendezvous->error != TUTTI_OK) {
        finish(client);
    } else if (!client->rendezvous) {
        client->rendezvous = rendezvous;
        client->host = rendezvous->host_count++;
        if (rendezvous->creator >= 0)
            connection_put(&client->connection,
                           (struct sock_message){RENDEZVOUS_CREATOR, .number = (uint32_t)rendezvous->creator}, NULL);
    }
    return rendezvous;
}

static void note_arrival(struct rendezvous_server *server, struct server_client *client, int rank,
                         const struct arrival *arrival)
{
    struct rendezvous *rendezvous = place_rank(server, client, rank, arrival);
    if (!rendezvous)
        return;
    bool is_duplicate = arrival->is_duplicate || is_present(rendezvous, rank);
    if (arrival->size > rendezvous->expected)
        rendezvous->expected = arrival->size;
    if (arrival->size != rendezvous->size)
        report_error(server, rendezvous, TUTTI_ERROR_MISMATCH, OTHER_SIZE, rank, arrival->size, rendezvous->first,
                     rendezvous->size);
    else if (is_duplicate)
        report_error(server, rendezvous, TUTTI_ERROR_USAGE, JOINED_TWICE, rank);
    rendezvous->arrived += !is_duplicate;
    if (rank < rendezvous->size && !is_duplicate) {
        rendezvous->roster->entries[rank] = arrival->entry;
        rendezvous->roster->entries[rank].host = (uint32_t)client->host;
    }
    if (arrival->is_creator && rendezvous->creator < 0) {
        rendezvous->creator = rank;
        tell_all(server, rendezvous, (struct sock_message){RENDEZVOUS_CREATOR, .number = (uint32_t)rank}, NULL);
    }
    if (rendezvous->arrived >= rendezvous->expected)
        (rendezvous->error == TUTTI_OK ? conclude : forget)(server, rendezvous);
}

static void handle(struct rendezvous_server *server, struct server_client *client, const struct sock_message *message)
{
    struct rendezvous *rendezvous = client->rendezvous;
    const struct arrival *arrival = message_body(message);
    char text[STATUS_TEXT_BYTES];
    if (message->kind == RENDEZVOUS_ARRIVAL && message->bytes == sizeof *arrival && arrival->size > 0 &&
        arrival->size <= BOOTSTRAP_MOST_RANKS && message->number < (uint32_t)arrival->size) {
        note_arrival(server, client, (int)message->number, arrival);
    } else if (rendezvous && message->kind == RENDEZVOUS_ASK) {
        roster_absent(rendezvous->roster, rendezvous->size, text);
        connection_put(&client->connection, message_of_text(RENDEZVOUS_MISSING, 0, 0, text), text);
    } else if (rendezvous && message->kind == RENDEZVOUS_ERROR) {
        report_error(server, rendezvous, received_status(message->number), "%s", text_of_body(message, text));
        if (!message->value)
            forget(server, rendezvous);
    } else if (rendezvous) {
        report_error(server, rendezvous, TUTTI_ERROR_INTERNAL, GARBLED_IN_INIT, client->rank);
    }
}

void server_admit(struct rendezvous_server *server, const struct accepted *caller)
{
    if (caller->version != WIRE_VERSION) {
        /* Its size is unknown, so if it is the first, its rendezvous waits for ranks of any number. */
        struct rendezvous *rendezvous = find(server, caller->ticket);
        if (!rendezvous && (rendezvous = add_rendezvous(server, caller->ticket, caller->sender, 1)))
            rendezvous->expected = BOOTSTRAP_MOST_RANKS;
        if (rendezvous)
            report_error(server, rendezvous, TUTTI_ERROR_MISMATCH,
                         "rank %d has wire version %u, but others have %d: use one release of Tutti on all ranks",
                         caller->sender, caller->version, WIRE_VERSION);
        return;
    }
    struct server_client *client = malloc(sizeof *client);
    if (!client) {
        sock_close(caller->connection);
        return;
    }
    *client = (struct server_client){
        server->clients, {.fd = caller->connection}, caller->ticket, caller->sender, .place = -1};
    server->clients = client;
}

void server_polls(struct rendezvous_server *server, struct poll_set *polls)
{
    for (struct server_client *client = server->clients; client; client = client->next) {
        struct pollfd poll = connection_poll(&client->connection);
        client->place = poll_set_add(polls, &poll, 1);
    }
}

/* A leader with an error waits for the end of its connection before it returns, and its process may then exit with this
 * thread in it. So the connections end only here, after every leader has been told. */
static void sweep(struct rendezvous_server *server)
{
    for (struct server_client **link = &server->clients; *link;) {
        struct server_client *client = *link;
        connection_flush(&client->connection);
        if (client->is_finishing && !client->finished && !connection_backlog(&client->connection)) {
            connection_finish(&client->connection);
            client->finished = clock_now();
        }
        if (!client->connection.ended && !(client->finished && clock_now() - client->finished > CLOSE_WITHIN)) {
            link = &client->next;
            continue;
        }
        *link = client->next;
        connection_close(&client->connection);
        free(client);
    }
    for (struct rendezvous *rendezvous = server->inits, *next = NULL; rendezvous; rendezvous = next) {
        next = rendezvous->next;
        if (rendezvous->error != TUTTI_OK && clock_now() - rendezvous->failed_at > KEEP_ERROR)
            forget(server, rendezvous);
    }
}

void server_serve(struct rendezvous_server *server, const struct poll_set *polls)
{
    for (struct server_client *client = server->clients; client; client = client->next) {
        if (client->place < 0 || !poll_set_ready(polls, client->place, 1))
            continue;
        for (const struct sock_message *message; (message = connection_next(&client->connection, STATUS_TEXT_BYTES));)
            handle(server, client, message);
        if (client->connection.ended && client->rendezvous)
            report_error(server, client->rendezvous, TUTTI_ERROR_PEER, DIED_IN_INIT, client->rank);
    }
    sweep(server);
}

void server_destroy(struct rendezvous_server *server)
{
    if (!server)
        return;
    while (server->inits)
        forget(server, server->inits);
    for (struct server_client *client = server->clients; client; client = client->next)
        client->connection.ended = true;
    sweep(server);
    free(server);
}
