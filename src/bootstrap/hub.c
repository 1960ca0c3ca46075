/* The part in the rendezvous of the first rank on each host. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "bootstrap/job_secret.h"
#include "bootstrap/uplink.h"

/* After a fault, the hub stays this long to tell the ranks that are still on their way. A child's ranks learn
 * of it from their parent. */
#define LINGER (700 * MILLISECOND)

/* How long the hub waits for the registry to answer, or to take a verdict. A member waits twice that for the hub. */
#define PATIENCE (500 * MILLISECOND)

struct seat {
    int rank, connection;
    int place; /* among the polls */
    struct process *process;
    bool asks; /* who is missing */
};

struct hub {
    const struct meeting *meeting;
    const struct joiner *joiner;
    struct door *door, *mark;
    struct uplink uplink;
    struct roster *roster;
    int arrived, expected; /* with the hub itself, and with ranks that were turned away */
    tutti_status verdict;  /* TUTTI_OK while there is none */
    char cause[STATUS_TEXT_BYTES];
    bool was_given_up; /* by a timeout or an abort, which say nothing against another attempt */

    uint64_t asked;    /* when the registry was, or 0 */
    bool asks, warned; /* the hub itself */
    int impatient;     /* the first rank whose time is up, or -1 */
    double its_wait;

    bool *present;
    struct polls polls;
    int seat_count;
    struct seat seats[];
};

__attribute__((format(printf, 3, 4))) static void condemn(struct hub *hub, tutti_status verdict, const char *format,
                                                          ...)
{
    if (hub->verdict != TUTTI_OK)
        return;
    hub->was_given_up = verdict == TUTTI_ERROR_TIMEOUT || verdict == TUTTI_ERROR_ABORTED;
    hub->verdict = verdict == TUTTI_ERROR_ABORTED ? TUTTI_ERROR_PEER : verdict;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(hub->cause, sizeof hub->cause, format, arguments);
    va_end(arguments);
    uplink_condemn(&hub->uplink, hub->verdict, hub->cause, !hub->was_given_up);
}

/* A rank's own fault is the others' TUTTI_ERROR_PEER; one of the whole job is the same for all. */
static void condemn_for(struct hub *hub, uint32_t number, const char *text)
{
    tutti_status status = word_status(number);
    bool is_kept = status == TUTTI_ERROR_USAGE || status == TUTTI_ERROR_TIMEOUT || status == TUTTI_ERROR_ABORTED;
    condemn(hub, is_kept ? status : TUTTI_ERROR_PEER, "%s", text);
}

/* ---- Who is missing ---- */

static void ask_registry(struct hub *hub)
{
    if (!hub->asked) {
        hub->asked = clock_now();
        uplink_ask(&hub->uplink);
    }
}

static void note_timeout(struct hub *hub, int rank, double waited)
{
    if (hub->impatient < 0) {
        hub->impatient = rank;
        hub->its_wait = waited;
    }
    ask_registry(hub);
}

static void say_who_is_missing(struct hub *hub)
{
    const struct joiner *joiner = hub->joiner;
    bool answered = hub->uplink.missing[0];
    if (!hub->asked || (!answered && uplink_has_hope(&hub->uplink) && clock_now() - hub->asked < PATIENCE))
        return;
    hub->asked = 0;
    char absent[RANK_LIST_BYTES], doubt[TROUBLE_BYTES], text[STATUS_TEXT_BYTES];
    const char *missing = answered ? hub->uplink.missing : word_absent_ranks(hub->present, joiner->size, absent);
    const char *trouble = answered ? "" : uplink_word_trouble(&hub->uplink, doubt);
    snprintf(text, sizeof text, "%s to join%s", missing, trouble);
    if (hub->asks)
        log_alert("rank %d has waited %.0f s for %s", joiner->rank, deadline_waited(joiner->deadline), text);
    hub->asks = false;
    for (struct seat *seat = hub->seats; seat < hub->seats + hub->seat_count; seat++) {
        if (seat->asks)
            meeting_say(hub->meeting, seat->connection, REMARK_MISSING, TUTTI_OK, text, strlen(text));
        seat->asks = false;
    }
    if (hub->impatient >= 0)
        condemn(hub, TUTTI_ERROR_TIMEOUT,
                "%s did not join a communicator of %d ranks within the %.1f s that rank %d waited%s", missing,
                joiner->size, hub->its_wait, hub->impatient,
                *trouble ? trouble
                : joiner->invitation.venue == VENUE_FIXED
                    ? ": check that every rank starts, with the same TUTTI_JOB or " JOB_KEY_FILE
                      ", or raise TUTTI_TIMEOUT"
                    : ": check that every rank starts, with the same id, or raise TUTTI_TIMEOUT");
}

/* ---- Members ---- */

/* One that joined twice comes on top of the ranks that are expected. */
static bool is_twin(const struct remark *hello)
{
    return hello->status == TUTTI_ERROR_USAGE;
}

static void tell_verdict(const struct hub *hub, int connection)
{
    meeting_say(hub->meeting, connection, REMARK_VERDICT, hub->verdict, hub->cause, strlen(hub->cause));
}

static bool unwrap(struct sock_message *message, struct remark *remark)
{
    if (message->fd >= 0)
        close(message->fd);
    return meeting_unwrap(message, remark);
}

/* Returns whether it is a hello at all. */
static bool judge_hello(struct hub *hub, struct sock_message *message, struct remark *hello)
{
    const struct joiner *joiner = hub->joiner;
    int rank = message->opening.sender;
    char text[STATUS_TEXT_BYTES];
    bool readable = unwrap(message, hello) && hello->kind == REMARK_HELLO && rank >= 0 && rank < hello->size;
    if (readable && hello->size > hub->expected)
        hub->expected = hello->size;
    if (message->opening.version != WIRE_VERSION) {
        meeting_word_versions(text, joiner->rank, &message->opening);
        condemn(hub, TUTTI_ERROR_MISMATCH, "%s", text);
    } else if (!readable) {
        condemn(hub, TUTTI_ERROR_INTERNAL, GARBLED_IN_INIT, rank);
    } else if (hello->status != TUTTI_OK) {
        word_copy(text, sizeof text, message->data, message->bytes);
        condemn_for(hub, hello->status, text);
    } else if (hello->size != joiner->size) {
        condemn(hub, TUTTI_ERROR_MISMATCH, OTHER_SIZE, rank, hello->size, joiner->rank, joiner->size);
    } else if (hello->host != hub->meeting->me.host) {
        /* Only an id that a process has made says where that was. */
        condemn(hub, TUTTI_ERROR_USAGE, "rank %d and rank %d differ in NCCL_HOSTID, but %s", rank, joiner->rank,
                joiner->invitation.machine ? "the process that made their id " COULD_NOT_LISTEN
                                           : "nothing says where hosts can meet: set NCCL_COMM_ID");
    } else if (hub->present[rank]) {
        condemn(hub, TUTTI_ERROR_PEER, "rank %d left during init, and came again", rank);
    }
    return readable;
}

/* Seats the next rank at the door, or turns it away with the verdict. False if there was none. */
static bool admit(struct hub *hub)
{
    struct sock_message message;
    int connection = -1;
    enum sock_result result = door_next(hub->door, &message, &connection);
    if (result == SOCK_ERROR) {
        (void)fail_system("rank %d cannot accept a connection from each of %d ranks during init", hub->joiner->rank,
                          hub->joiner->size);
        condemn(hub, TUTTI_ERROR_SYSTEM, "%s", tutti_last_error());
        clock_sleep(MILLISECOND);
    }
    if (result != SOCK_OK)
        return false;
    struct remark hello = {0};
    int rank = message.opening.sender;
    bool is_hello = judge_hello(hub, &message, &hello);
    /* First, because a rank whose hub dies without a word looks for another, and must not be on a roster by then. */
    if (hub->verdict == TUTTI_OK)
        meeting_say(hub->meeting, connection, REMARK_WELCOME, TUTTI_OK, NULL, 0);
    if (is_hello)
        uplink_report(&hub->uplink, rank, hello.size, &hello.entry, is_twin(&hello));
    if (hub->verdict != TUTTI_OK) {
        hub->arrived += !is_twin(&hello);
        /* The last rank to hear may try again at once, and must then find the address free. */
        if (hub->arrived >= hub->expected)
            door_shut(hub->door);
        tell_verdict(hub, connection);
        sock_close(connection);
        return true;
    }
    hub->arrived++;
    hub->present[rank] = true;
    hub->seats[hub->seat_count++] =
        (struct seat){rank, connection, .process = process_watch(hub->joiner->self.process, hello.entry.process)};
    hub->roster->entries[rank] = hello.entry;
    return true;
}

/* False if it had nothing to say. */
static bool hear_member(struct hub *hub, struct seat *seat, bool ended)
{
    struct sock_message message;
    struct remark remark;
    char text[STATUS_TEXT_BYTES];
    enum sock_result result = sock_receive(seat->connection, &hub->meeting->address, &message);
    if (result == SOCK_AGAIN && !ended)
        return false;
    if (result != SOCK_OK || !unwrap(&message, &remark)) {
        condemn(hub, TUTTI_ERROR_PEER, DIED_IN_INIT, seat->rank);
    } else if (remark.kind == REMARK_ASK) {
        seat->asks = true;
        ask_registry(hub);
    } else if (remark.kind == REMARK_TIMEOUT) {
        note_timeout(hub, seat->rank, remark.milliseconds / 1000.0);
    } else {
        word_copy(text, sizeof text, message.data, message.bytes);
        condemn_for(hub, remark.status, text);
    }
    return true;
}

/* Sleeps until something happens, for 20 ms at most, and then hears the members and the registry. */
static void wait_for_news(struct hub *hub, bool look_at_processes)
{
    struct pollfd door[DOOR_MAX_POLLS];
    polls_clear(&hub->polls);
    for (struct seat *seat = hub->seats; seat < hub->seats + hub->seat_count; seat++)
        seat->place = polls_add(&hub->polls, &(struct pollfd){.fd = seat->connection, .events = POLLIN}, 1);
    if (hub->door)
        polls_add(&hub->polls, door, door_polls(hub->door, door));
    uplink_polls(&hub->uplink, &hub->polls);
    polls_wait(&hub->polls, 20 * MILLISECOND);
    for (struct seat *seat = hub->seats; seat < hub->seats + hub->seat_count; seat++) {
        bool ended = look_at_processes && process_has_ended(seat->process);
        bool speaks = ended || polls_ready(&hub->polls, seat->place, 1);
        while (speaks && hub->verdict == TUTTI_OK)
            speaks = hear_member(hub, seat, ended);
    }
    uplink_serve(&hub->uplink, hub->present);
}

static void mind_time(struct hub *hub)
{
    const struct joiner *joiner = hub->joiner;
    if (!hub->warned && clock_now() - joiner->deadline.start >= LATE_AFTER) {
        hub->asks = hub->warned = true;
        ask_registry(hub);
    }
    if (deadline_aborted(joiner->deadline))
        condemn(hub, TUTTI_ERROR_ABORTED, "rank %d was aborted during init", joiner->rank);
    else if (deadline_passed(joiner->deadline))
        note_timeout(hub, joiner->rank, deadline_waited(joiner->deadline));
    say_who_is_missing(hub);
}

static void gather(struct hub *hub)
{
    for (uint64_t next_look = 0;;) {
        if (hub->uplink.verdict != TUTTI_OK)
            condemn(hub, hub->uplink.verdict, "%s", hub->uplink.cause);
        while (hub->verdict == TUTTI_OK && hub->arrived < hub->joiner->size && !hub->uplink.roster && admit(hub))
            continue;
        if (hub->arrived < hub->joiner->size && !hub->uplink.roster)
            mind_time(hub);
        if (hub->verdict != TUTTI_OK || hub->arrived == hub->joiner->size || hub->uplink.roster)
            return;
        uint64_t now = clock_now();
        wait_for_news(hub, now >= next_look);
        if (now >= next_look)
            next_look = now + JOIN_LOOK_EVERY;
    }
}

/* ---- The end ---- */

/* A file with the roster, or -1 if it fits in a message. */
static int write_roster(struct hub *hub)
{
    size_t bytes = roster_bytes(hub->joiner->size);
    if (hub->verdict != TUTTI_OK || !hub->seat_count || sizeof(struct remark) + bytes <= SOCK_MAX_BYTES)
        return -1;
    int file = memfd_create("tutti-roster", MFD_CLOEXEC);
    if (file < 0 || write(file, hub->roster, bytes) != (ssize_t)bytes) {
        (void)fail_system("rank %d cannot pass on the list of %d ranks", hub->joiner->rank, hub->joiner->size);
        condemn(hub, TUTTI_ERROR_SYSTEM, "%s", tutti_last_error());
    }
    return file;
}

static void dismiss_members(struct hub *hub)
{
    int file = write_roster(hub);
    for (struct seat *seat = hub->seats; seat < hub->seats + hub->seat_count; seat++) {
        if (hub->verdict == TUTTI_OK)
            meeting_tell_roster(hub->meeting, seat->connection, hub->roster, file);
        else
            tell_verdict(hub, seat->connection);
        sock_close(seat->connection);
        process_release(seat->process);
    }
    hub->seat_count = 0;
    if (file >= 0)
        close(file);
}

static void linger(struct hub *hub)
{
    struct deadline deadline = deadline_after(LINGER, hub->joiner->deadline.abort);
    while (hub->arrived < hub->expected && !deadline_passed(deadline) && !deadline_aborted(deadline))
        if (!admit(hub))
            wait_for_news(hub, false);
}

/* The registry ends the line once it has told the other hosts. */
static void await_registry(struct hub *hub)
{
    for (struct deadline soon = deadline_after(PATIENCE, NULL);
         uplink_has_hope(&hub->uplink) && !deadline_passed(soon);)
        wait_for_news(hub, false);
}

static tutti_status run(struct hub *hub)
{
    const struct meeting *meeting = hub->meeting;
    const struct joiner *joiner = hub->joiner;
    struct secret session = {{0}};
    uplink_report(&hub->uplink, joiner->rank, joiner->size, &joiner->self, is_twin(&meeting->me));
    uplink_serve(&hub->uplink, hub->present);
    if (meeting->me.status != TUTTI_OK)
        condemn_for(hub, meeting->me.status, meeting->fault);
    else if (secret_create(&session) != TUTTI_OK)
        condemn(hub, TUTTI_ERROR_SYSTEM, "rank %d %s", joiner->rank, tutti_last_error());
    *hub->roster = (struct roster){session.words[0], .host_count = 1};
    hub->roster->entries[joiner->rank] = joiner->self;
    gather(hub);
    door_close(hub->mark);
    if (hub->uplink.roster)
        memcpy(hub->roster, hub->uplink.roster, roster_bytes(joiner->size));

    /* The door shuts before anyone hears the outcome, so that the id can be used again at once. */
    bool stays = hub->verdict != TUTTI_OK && hub->arrived < hub->expected && hub->verdict != TUTTI_ERROR_TIMEOUT &&
                 !deadline_aborted(joiner->deadline) && joiner->invitation.venue != VENUE_PARENT;
    if (!stays)
        door_shut(hub->door);
    dismiss_members(hub);
    if (stays)
        linger(hub);
    door_close(hub->door);
    hub->door = NULL;
    /* A maker of the id that is none of the ranks listens until its registry has heard the outcome. */
    bool maker_waits = joiner->invitation.venue == VENUE_MAKER && !hub->uplink.has_maker && !hub->uplink.roster;
    if (maker_waits || (hub->verdict != TUTTI_OK && hub->arrived < hub->expected))
        await_registry(hub);
    if (hub->verdict == TUTTI_OK)
        return TUTTI_OK;
    return fail(deadline_aborted(joiner->deadline) ? TUTTI_ERROR_ABORTED : hub->verdict, "%s", hub->cause);
}

tutti_status hub_run(const struct meeting *meeting, struct door *door, struct door *mark, struct roster **roster)
{
    const struct joiner *joiner = meeting->joiner;
    struct hub *hub = malloc(sizeof *hub + (size_t)joiner->size * sizeof(struct seat));
    bool *present = calloc((size_t)joiner->size, sizeof *present);
    *roster = calloc(1, roster_bytes(joiner->size));
    tutti_status status = TUTTI_OK;
    if (hub && present && *roster) {
        *hub = (struct hub){meeting, joiner, door, mark, .roster = *roster, .expected = joiner->size, .impatient = -1};
        hub->arrived = !is_twin(&meeting->me);
        hub->present = present;
        present[joiner->rank] = true;
        uplink_open(&hub->uplink, joiner);
        status = run(hub);
        uplink_close(&hub->uplink);
        polls_free(&hub->polls);
    } else {
        door_close(mark);
        door_close(door);
        status = fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for an init of %d ranks", joiner->rank, joiner->size);
    }
    free(present);
    free(hub);
    return status;
}
