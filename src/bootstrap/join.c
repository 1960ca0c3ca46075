#include "bootstrap/join.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/settings.h"
#include "bootstrap/follower.h"
#include "bootstrap/job_secret.h"
#include "bootstrap/leader.h"
#include "bootstrap/server_thread.h"
#include "bootstrap/text.h"

/* Sets `*listener` if the address is free, and otherwise `*connection`. An address that is taken but refuses
 * connections is about to be one or the other. */
static tutti_status claim(const struct joiner *joiner, const struct local_address *address, struct listener **listener,
                          int *connection)
{
    for (;;) {
        enum sock_result result = listener_open_local(address, listener);
        if (result == SOCK_AGAIN)
            result = local_connect(address, connection);
        if (result == SOCK_OK)
            return TUTTI_OK;
        if (result == SOCK_ERROR)
            return fail_system("rank %d cannot open a socket for init", joiner->rank);
        if (result == SOCK_STRANGER)
            return fail(TUTTI_ERROR_USAGE,
                        "rank %d finds its id in use by another user. Ranks of two users meet over TCP: give each its "
                        "own number, and set NCCL_COMM_ID to rank 0's host:port",
                        joiner->rank);
        if (deadline_aborted(joiner->deadline))
            return fail(TUTTI_ERROR_ABORTED, ABORTED_IN_INIT, joiner->rank);
        if (deadline_passed(joiner->deadline))
            return fail(TUTTI_ERROR_TIMEOUT,
                        "rank %d waited %.1f s for a socket of its id, which another process holds", joiner->rank,
                        deadline_waited(joiner->deadline));
        clock_sleep(200 * MICROSECOND);
    }
}

/* Ranks of one launched job that read different key files, as in containers, would wait at two leaders. So a leader
 * also holds the job's address, where it accepts nobody; the second leader finds that taken. */
static tutti_status lead(struct joiner *joiner, struct listener *listener, struct roster **roster)
{
    struct listener *job_listener = NULL;
    if (joiner->info.server == SERVER_NONE && joiner->info.ticket && joiner->hello.status == TUTTI_OK) {
        const struct local_address address = rendezvous_job_address(&joiner->info);
        int connection = -1;
        if (listener_open_local(&address, &job_listener) == SOCK_AGAIN &&
            local_connect(&address, &connection) == SOCK_OK) {
            joiner->hello.status = TUTTI_ERROR_USAGE;
            snprintf(joiner->hello.cause, sizeof joiner->hello.cause,
                     "rank %d has another secret than process %d of its job: " JOB_SECRET_REMEDY, joiner->rank,
                     local_peer_process(connection));
        }
        local_close(connection);
    }
    return leader_run(joiner, listener, job_listener, roster);
}

static tutti_status lead_or_follow(struct joiner *joiner, struct roster **roster)
{
    for (;;) {
        struct listener *listener = NULL;
        int connection = -1;
        tutti_status status = claim(joiner, &joiner->address, &listener, &connection);
        if (status != TUTTI_OK)
            return status;
        if (listener)
            return lead(joiner, listener, roster);
        status = follower_run(joiner, connection, roster);
        local_close(connection);
        if (status != TUTTI_IN_PROGRESS)
            return status;
        if (deadline_aborted(joiner->deadline))
            return fail(TUTTI_ERROR_ABORTED, ABORTED_IN_INIT, joiner->rank);
    }
}

/* A rank holds its address for as long as it is in the communicator, so a second one shows even after init. */
static tutti_status open_local_listener(const struct joiner *joiner, struct listener **listener)
{
    struct local_address address = local_address(joiner->secret, joiner->rank);
    int connection = -1;
    tutti_status status = claim(joiner, &address, listener, &connection);
    if (connection < 0)
        return status;
    local_close(connection);
    return fail(TUTTI_ERROR_USAGE, JOINED_TWICE, joiner->rank);
}

static tutti_status start_server(const struct joiner *joiner)
{
    if (server_thread_start(&joiner->info) == TUTTI_OK)
        return TUTTI_OK;
    char cause[STATUS_TEXT_BYTES];
    snprintf(cause, sizeof cause, "%s", tutti_last_error());
    return fail(TUTTI_ERROR_SYSTEM, "rank 0 %.800s; NCCL_COMM_ID can name another place for the hosts to meet", cause);
}

static void describe_self(struct joiner *joiner)
{
    char name[HOST_NAME_MAX + 1] = "";
    gethostname(name, sizeof name - 1);
    const char *played = setting_text(SETTING_HOSTID);
    struct join_hello *hello = &joiner->hello;
    *hello = (struct join_hello){
        {process_self(), .machine = (uint32_t)id_machine()}, joiner->size, .host = rendezvous_host(joiner->secret)};
    snprintf(hello->entry.host_name, HOST_NAME_BYTES, "%.*s", HOST_NAME_BYTES - 1, played ? played : name);
    joiner->address = rendezvous_local_address(&joiner->info);
}

/* `listen_error` is why this rank has no TCP listener, if it has none. */
static tutti_status check_roster(const struct joiner *joiner, struct roster *roster, const char *listen_error)
{
    struct rank_list unreachable = {0};
    for (int rank = 0; rank < joiner->size; rank++) {
        struct roster_entry *entry = &roster->entries[rank];
        entry->host_name[HOST_NAME_BYTES - 1] = '\0';
        if (entry->host >= roster->host_count || roster->host_count > (uint32_t)joiner->size)
            return fail(TUTTI_ERROR_INTERNAL, "a garbled list of ranks came to rank %d during init", joiner->rank);
        if (roster->host_count > 1 && !entry->endpoint.port)
            rank_list_add(&unreachable, rank);
    }
    char text[RANK_LIST_BYTES];
    if (unreachable.count && *listen_error)
        return fail(TUTTI_ERROR_SYSTEM, "rank %d cannot listen for other hosts: %s", joiner->rank, listen_error);
    if (unreachable.count)
        return fail(TUTTI_ERROR_PEER, "%s cannot listen for other hosts; the error there says why",
                    text_ranks(&unreachable, text));
    return TUTTI_OK;
}

tutti_status join(struct joiner *joiner, const char *cause, struct joined *joined)
{
    struct join_hello *hello = &joiner->hello;
    *joined = (struct joined){0};
    describe_self(joiner);
    /* Whether it needs this listener, a rank learns only from the roster. */
    char listen_error[STATUS_TEXT_BYTES] = "";
    if (joiner->info.server != SERVER_NONE &&
        listener_open_tcp(rendezvous_listener_secret(joiner->secret, joiner->rank), &hello->entry.endpoint,
                          &joined->tcp_listener) != TUTTI_OK)
        snprintf(listen_error, sizeof listen_error, "%s", tutti_last_error());

    /* A rank that cannot join still comes, to tell the others. */
    tutti_status fault = open_local_listener(joiner, &joined->local_listener);
    const bool runs_server = fault == TUTTI_OK && joiner->rank == 0 && joiner->info.server == SERVER_FIXED;
    if (runs_server)
        fault = start_server(joiner);
    if (fault == TUTTI_OK && cause)
        fault = fail(TUTTI_ERROR_PEER, "rank %d failed: %.990s", joiner->rank, cause);
    hello->status = fault;
    if (fault != TUTTI_OK)
        snprintf(hello->cause, sizeof hello->cause, "%s", tutti_last_error());

    tutti_status status = lead_or_follow(joiner, &joined->roster);
    if (runs_server || joiner->info.server == SERVER_MAKER)
        server_thread_release(&joiner->info, status != TUTTI_OK);
    if (fault != TUTTI_OK)
        status = status_repeat(fault, hello->cause);
    if (status == TUTTI_OK)
        status = check_roster(joiner, joined->roster, listen_error);
    if (status != TUTTI_OK) {
        listener_close(joined->local_listener);
        listener_close(joined->tcp_listener);
        free(joined->roster);
    } else if (joined->roster->host_count == 1) {
        listener_close(joined->tcp_listener);
        joined->tcp_listener = NULL;
    }
    return status;
}
