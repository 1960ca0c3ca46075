/* A control's life, and its thread, which takes in letters and watches the peers. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/thread.h"
#include "control/id.h"
#include "control/join.h"
#include "control/state.h"
#include "control/wording.h"

#define TICK (100 * MILLISECOND)

/* A shortage of descriptors that is shorter than this only delays letters. */
#define DEAF_AFTER (500 * MILLISECOND)

enum { TICKS_PER_KNOCK = 5 };

/* What only the thread uses. */
struct watch {
    struct control *control;
    uint64_t ticks;
    uint64_t starved_since; /* or 0 */
};

static void note_gone(struct control *control, int rank, const char *how, bool said_goodbye)
{
    struct peer *peer = &control->peers[rank];
    pthread_mutex_lock(&control->lock);
    bool known = peer->gone;
    if (!known) {
        peer->gone = true;
        peer->said_goodbye = said_goodbye;
        snprintf(peer->how, sizeof peer->how, "%s", how);
    }
    pthread_mutex_unlock(&control->lock);
    if (!known && control->events.gone)
        control->events.gone(control->events.user, rank, how);
    pthread_cond_broadcast(&control->news);
}

static void note_failure(struct control *control, int rank, tutti_status status, const char *cause)
{
    struct peer *peer = &control->peers[rank];
    pthread_mutex_lock(&control->lock);
    bool known = peer->failure || peer->gone;
    if (!known)
        peer->failure = strdup(cause);
    pthread_mutex_unlock(&control->lock);
    if (!known && control->events.failed)
        control->events.failed(control->events.user, rank, status, cause);
}

/* With the lock. */
static bool has_heard(const struct control *control, uint64_t key)
{
    for (uint64_t i = 0; i < KEYS_KEPT && i < control->keys_heard; i++)
        if (control->keys[i] == key)
            return true;
    return false;
}

static void note_notice(struct control *control, uint64_t key, const void *notice)
{
    pthread_mutex_lock(&control->lock);
    bool known = has_heard(control, key);
    if (!known)
        control->keys[control->keys_heard++ % KEYS_KEPT] = key;
    pthread_mutex_unlock(&control->lock);
    if (!known && control->events.heard)
        control->events.heard(control->events.user, key, notice);
}

static void file_letter(struct control *control, struct letter *letter)
{
    bool is_mail = letter->head.kind == LETTER_MAIL;
    int tag = (int)letter->head.number;
    pthread_mutex_lock(&control->lock);
    mailbox_add(is_mail ? &control->mail[tag] : &control->collective_mail, letter);
    pthread_mutex_unlock(&control->lock);
    pthread_cond_broadcast(&control->news);
    if (is_mail && control->events.mail)
        control->events.mail(control->events.user, tag);
}

static void set_deaf_error(struct control *control, int error)
{
    pthread_mutex_lock(&control->lock);
    /* A letter that was dropped for lack of memory never comes again. */
    if (control->deaf_error != ENOMEM)
        control->deaf_error = error;
    pthread_mutex_unlock(&control->lock);
}

static bool read_head(const struct control *control, const struct sock_message *message, struct letter_head *head)
{
    if (message->opening.version != WIRE_VERSION || message->bytes < sizeof *head || message->opening.sender < 0 ||
        message->opening.sender >= control->size)
        return false;
    memcpy(head, message->data, sizeof *head);
    return head->session == control->session && head->kind <= LETTER_LEAVE &&
           (head->kind != LETTER_MAIL || head->number < CONTROL_TAGS);
}

static void take_in(struct control *control, const struct sock_message *message)
{
    struct letter_head head;
    bool valid = read_head(control, message, &head);
    bool is_notice = valid && (head.kind == LETTER_FAILURE || head.kind == LETTER_LEAVE);
    if ((!valid || is_notice) && message->fd >= 0)
        close(message->fd);
    if (!valid)
        return;
    int sender = message->opening.sender;
    const unsigned char *body = message->data + sizeof head;
    size_t bytes = message->bytes - sizeof head;
    if (head.kind == LETTER_NOTICE && bytes == CONTROL_NOTICE_BYTES) {
        uint64_t notice[CONTROL_NOTICE_BYTES / sizeof(uint64_t)];
        note_notice(control, head.round, memcpy(notice, body, bytes));
        return;
    }
    if (is_notice) {
        char text[STATUS_TEXT_BYTES];
        word_copy(text, sizeof text, body, bytes);
        if (head.kind == LETTER_FAILURE)
            note_failure(control, sender, word_status(head.number), text);
        else
            note_gone(control, sender, text, true);
        return;
    }
    struct letter *letter = letter_create(&head, sender, body, bytes, message->fd);
    if (!letter) {
        set_deaf_error(control, ENOMEM);
        return;
    }
    letter->enclosure_lost |= message->fd_lost;
    file_letter(control, letter);
}

/* Takes in letters until there are no more, which it returns, or the time is up. */
static bool drain(struct watch *watch, uint64_t until)
{
    struct control *control = watch->control;
    struct sock_message message;
    enum sock_result result = SOCK_OK;
    do {
        result = door_next(control->door, &message, NULL);
        if (result == SOCK_OK)
            take_in(control, &message);
    } while (result == SOCK_OK && clock_now() < until);
    int error = errno;
    if (result != SOCK_ERROR && watch->starved_since) {
        watch->starved_since = 0;
        set_deaf_error(control, 0);
    } else if (result == SOCK_ERROR && !watch->starved_since) {
        watch->starved_since = clock_now();
    } else if (result == SOCK_ERROR && clock_now() - watch->starved_since >= DEAF_AFTER) {
        set_deaf_error(control, error);
    }
    return result == SOCK_AGAIN;
}

static bool door_is_shut(const struct peer *peer)
{
    int connection = -1;
    enum sock_result result = sock_connect(&peer->address, &connection);
    sock_close(connection);
    return result == SOCK_CLOSED || result == SOCK_STRANGER;
}

/* A knock wakes the peer, so it is for those whose process we cannot watch. One other peer at a time gets one too, in
 * case it has called exec or could not say goodbye. */
static bool is_lost(const struct watch *watch, int rank)
{
    struct control *control = watch->control;
    const struct peer *peer = &control->peers[rank];
    pthread_mutex_lock(&control->lock);
    bool known = peer->gone;
    bool refused = peer->refused;
    pthread_mutex_unlock(&control->lock);
    if (known || rank == control->rank)
        return false;
    uint64_t turn = (watch->ticks / TICKS_PER_KNOCK + (uint64_t)control->rank) % (uint64_t)control->size;
    bool knock = watch->ticks % TICKS_PER_KNOCK == 0 && (!peer->process || turn == (uint64_t)rank);
    return refused || process_has_ended(peer->process) || (knock && door_is_shut(peer));
}

static void look_for_lost_peers(struct watch *watch)
{
    struct control *control = watch->control;
    for (int rank = 0; rank < control->size; rank++) {
        if (!is_lost(watch, rank))
            continue;
        /* All that it sent is at our door by now, and comes first. */
        drain(watch, clock_now() + 3 * TICK);
        char how[HOW_BYTES];
        snprintf(how, sizeof how, "exited or was killed (process %d)", control->peers[rank].pid);
        note_gone(control, rank, how, false);
    }
}

/* Tries once to bring our failure to each peer that has yet to get it. */
static void pay_debts(struct control *control)
{
    for (int rank = 0; rank < control->size; rank++) {
        pthread_mutex_lock(&control->lock);
        bool owed = control->peers[rank].owed;
        pthread_mutex_unlock(&control->lock);
        if (!owed)
            continue;
        struct letter_head head = {.kind = LETTER_FAILURE, .number = control->failure};
        enum sock_result result = mail_try(control, rank, head, control->cause, strlen(control->cause), -1);
        pthread_mutex_lock(&control->lock);
        control->peers[rank].owed &= result == SOCK_AGAIN || result == SOCK_ERROR;
        pthread_mutex_unlock(&control->lock);
    }
}

static void *watch_peers(void *argument)
{
    struct control *control = argument;
    struct watch watch = {.control = control};
    uint64_t next_tick = clock_now() + TICK;
    /* Pairs with the store in control_leave(), which then wakes this thread by shutting the door. */
    while (!atomic_load(&control->leaving)) {
        uint64_t now = clock_now();
        if (now >= next_tick) {
            next_tick = now + TICK;
            watch.ticks++;
            look_for_lost_peers(&watch);
            pay_debts(control);
            if (control->events.tick)
                control->events.tick(control->events.user);
            continue;
        }
        struct pollfd polls[DOOR_MAX_POLLS];
        int count = watch.starved_since ? 0 : door_polls(control->door, polls);
        struct timespec sleep = clock_timespec(watch.starved_since ? 2 * MILLISECOND : next_tick - now);
        /* With a guest at the door, a timeout too needs a look: the guest's time may be up. */
        if (ppoll(polls, (nfds_t)count, &sleep, NULL) > 0 || count != 1)
            drain(&watch, next_tick);
    }
    return NULL;
}

static void destroy(struct control *control)
{
    door_close(control->door);
    for (int rank = 0; rank < control->size; rank++) {
        process_release(control->peers[rank].process);
        free(control->peers[rank].failure);
    }
    for (int tag = 0; tag < CONTROL_TAGS; tag++)
        mailbox_empty(&control->mail[tag]);
    mailbox_empty(&control->collective_mail);
    while (control->derivations) {
        struct derivation *derivation = control->derivations;
        control->derivations = derivation->next;
        free(derivation);
    }
    pthread_cond_destroy(&control->news);
    pthread_mutex_destroy(&control->lock);
    free(control);
}

static void say_goodbye(struct control *control, const char *how)
{
    pay_debts(control);
    /* A peer that has no room for this finds our door shut. */
    struct deadline brief = deadline_after(20 * MILLISECOND, NULL);
    for (int step = 1; step < control->size; step++)
        mail_post(control, (control->rank + step) % control->size, (struct letter_head){.kind = LETTER_LEAVE}, how,
                  strnlen(how, HOW_BYTES - 1), -1, brief);
}

static struct control *create(const struct joiner *joiner, const struct control_events *events)
{
    struct control *control = calloc(1, sizeof *control + (size_t)joiner->size * sizeof(struct peer));
    if (!control)
        return NULL;
    control->rank = joiner->rank;
    control->size = joiner->size;
    control->owner = getpid();
    control->secret = joiner->secret;
    if (events)
        control->events = *events;
    pthread_mutex_init(&control->lock, NULL);
    thread_init_condition(&control->news);
    return control;
}

static tutti_status start(struct control *made, const struct joiner *joiner, struct control **control)
{
    struct roster roster;
    tutti_status status = join(joiner, &roster, &made->door);
    if (status != TUTTI_OK)
        return status;
    made->session = roster.session;
    made->host_count = 1;
    for (int rank = 0; rank < made->size; rank++) {
        made->peers[rank].address = sock_address(made->secret, rank);
        made->peers[rank].process = process_watch(joiner->self, roster.processes[rank]);
        made->peers[rank].pid = roster.processes[rank].pid;
        gethostname(made->peers[rank].host_name, sizeof made->peers[rank].host_name - 1);
    }
    /* Set first, because an event may use it at once. */
    *control = made;
    status = thread_start(&made->thread, "tutti-control", watch_peers, made);
    if (status != TUTTI_OK) {
        *control = NULL;
        control_announce_failure(made, status, tutti_last_error());
        say_goodbye(made, "left during init");
        return status;
    }
    log_info(LOG_BOOTSTRAP, "Bootstrap: Using local sockets; rank %d of %d joined commId 0x%" PRIx64 " after %.3f s",
             made->rank, made->size, control_hash(made), deadline_waited(joiner->deadline));
    return TUTTI_OK;
}

tutti_status control_join(const tutti_id *id, int rank, int size, const struct control_events *events,
                          struct deadline deadline, struct control **control)
{
    if (rank < 0 || rank >= size)
        return fail(TUTTI_ERROR_ARGUMENT, "there is no rank %d in a communicator of size %d", rank, size);
    if (size > CONTROL_MAX_RANKS)
        return fail(TUTTI_ERROR_UNSUPPORTED, "rank %d has size %d, but at most %d ranks can meet on one host", rank,
                    size, CONTROL_MAX_RANKS);
    struct joiner joiner = {.rank = rank, .size = size, .self = process_self(), .deadline = deadline};
    tutti_status status = size == 1 ? secret_create(&joiner.secret) : id_read(id, rank, &joiner.secret);
    if (status != TUTTI_OK)
        return status;
    struct control *made = create(&joiner, events);
    if (!made)
        return fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for a communicator of %d ranks", rank, size);
    status = start(made, &joiner, control);
    if (status != TUTTI_OK)
        destroy(made);
    return status;
}

void control_leave(struct control *control, const char *how)
{
    /* A forked child must not speak for its parent, and its copy of the lock may be held. */
    if (!control || !control_is_ours(control))
        return;
    say_goodbye(control, how ? how : "left");
    atomic_store(&control->leaving, true); /* pairs with the load in watch_peers() */
    door_shut(control->door);
    pthread_join(control->thread, NULL);
    destroy(control);
}

void control_announce_failure(struct control *control, tutti_status status, const char *cause)
{
    if (!control_is_ours(control))
        return;
    pthread_mutex_lock(&control->lock);
    if (control->failure == TUTTI_OK) {
        control->failure = word_status(status);
        snprintf(control->cause, sizeof control->cause, "%s", cause);
        for (int rank = 0; rank < control->size; rank++)
            control->peers[rank].owed = rank != control->rank;
    }
    pthread_mutex_unlock(&control->lock);
    pay_debts(control);
}

void control_spread(struct control *control, uint64_t key, const void *notice)
{
    if (!control_is_ours(control))
        return;
    pthread_mutex_lock(&control->lock);
    bool known = has_heard(control, key);
    pthread_mutex_unlock(&control->lock);
    struct letter_head head = {.kind = LETTER_NOTICE, .round = key};
    for (int rank = 0; rank < control->size && !known; rank++)
        mail_try(control, rank, head, notice, CONTROL_NOTICE_BYTES, -1);
}

uint64_t control_hash(const struct control *control)
{
    return control->session;
}

const char *control_word_stopped(const struct control *control, char text[CONTROL_STOPPED_BYTES])
{
    int first = -1, count = 0;
    for (int rank = 0; rank < control->size; rank++)
        if (control->peers[rank].pid != control->owner && process_is_stopped(control->peers[rank].process) && !count++)
            first = rank;
    if (!count)
        return "";
    int used =
        snprintf(text, CONTROL_STOPPED_BYTES, "; rank %d is stopped (process %d)", first, control->peers[first].pid);
    if (count > 1)
        snprintf(text + used, CONTROL_STOPPED_BYTES - (size_t)used, ", with %d more", count - 1);
    return text;
}

bool control_is_ours(const struct control *control)
{
    return control->owner == getpid();
}

tutti_status control_check_owner(const struct control *control)
{
    if (control_is_ours(control))
        return TUTTI_OK;
    return fail(TUTTI_ERROR_USAGE, "rank %d belongs to process %d: a forked child cannot use its communicator",
                control->rank, control->owner);
}

struct secret control_secret(const struct control *control)
{
    return secret_derive(secret_derive_text(control->secret, "users"), &control->session, sizeof control->session);
}

int control_host_count(const struct control *control)
{
    return control->host_count;
}

int control_host(const struct control *control, int rank)
{
    return control->peers[rank].host;
}

const char *control_host_name(const struct control *control, int rank)
{
    return control->peers[rank].host_name;
}
