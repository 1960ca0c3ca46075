/* A control's thread, which takes in letters and watches the peers of its own host. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "bootstrap/state.h"

/* A shortage of descriptors that is shorter than this only delays letters. */
#define DEAF_AFTER (500 * MILLISECOND)

enum { TICKS_PER_KNOCK = 5 };

static void set_deaf_error(struct bootstrap *bootstrap, int error)
{
    pthread_mutex_lock(&bootstrap->lock);
    /* A letter that was dropped for lack of memory never comes again. */
    if (bootstrap->deaf_error != ENOMEM)
        bootstrap->deaf_error = error;
    pthread_mutex_unlock(&bootstrap->lock);
}

void watch_file(struct bootstrap *bootstrap, struct letter *letter)
{
    if (!letter) {
        set_deaf_error(bootstrap, ENOMEM);
        return;
    }
    bool is_mail = letter->head.kind == LETTER_MAIL;
    int tag = (int)letter->head.number;
    pthread_mutex_lock(&bootstrap->lock);
    mailbox_add(is_mail ? &bootstrap->mail[tag] : &bootstrap->collective_mail, letter);
    pthread_mutex_unlock(&bootstrap->lock);
    pthread_cond_broadcast(&bootstrap->news);
    if (is_mail && bootstrap->events.mail)
        bootstrap->events.mail(bootstrap->events.user, tag);
}

static bool read_head(const struct bootstrap *bootstrap, const struct sock_message *message, struct letter_head *head)
{
    if (message->opening.version != WIRE_VERSION || message->bytes < sizeof *head || message->opening.sender < 0 ||
        message->opening.sender >= bootstrap->size)
        return false;
    memcpy(head, message->data, sizeof *head);
    return head->session == bootstrap->session && head->kind <= LETTER_LEAVE &&
           (head->kind != LETTER_MAIL || head->number < BOOTSTRAP_TAGS) &&
           (head->kind != LETTER_NOTICE || message->bytes == sizeof *head + BOOTSTRAP_NOTICE_BYTES);
}

static void take_in(struct bootstrap *bootstrap, const struct sock_message *message)
{
    struct letter_head head;
    bool valid = read_head(bootstrap, message, &head);
    if ((!valid || head.kind > LETTER_AGREE) && message->fd >= 0)
        close(message->fd);
    if (!valid)
        return;
    int sender = message->opening.sender;
    const unsigned char *body = message->data + sizeof head;
    size_t bytes = message->bytes - sizeof head;
    char text[STATUS_TEXT_BYTES];
    word_copy(text, sizeof text, body, bytes);
    if (head.kind == LETTER_NOTICE) {
        news_notice(bootstrap, head.round, body);
    } else if (head.kind == LETTER_FAILURE) {
        news_failure(bootstrap, sender, word_status(head.number), text);
    } else if (head.kind == LETTER_BALLOT) {
        pthread_mutex_lock(&bootstrap->lock);
        ballot_note(bootstrap, sender, head.round, body, bytes);
        pthread_mutex_unlock(&bootstrap->lock);
    } else if (head.kind == LETTER_LEAVE) {
        pthread_mutex_lock(&bootstrap->lock);
        news_parting(bootstrap, sender, text, BOOTSTRAP_LEFT, head.number);
        pthread_mutex_unlock(&bootstrap->lock);
    } else if (head.kind == LETTER_SUCCESSOR) {
        pthread_mutex_lock(&bootstrap->lock);
        news_successor(bootstrap, sender);
        pthread_mutex_unlock(&bootstrap->lock);
    } else {
        struct letter *letter = letter_create(&head, sender, body, bytes, message->fd);
        if (letter)
            letter->enclosure_lost |= message->fd_lost;
        watch_file(bootstrap, letter);
    }
}

/* Takes in letters until there are no more, or the time is up. */
static void drain(struct bootstrap *bootstrap, uint64_t until)
{
    struct sock_message message;
    enum sock_result result = SOCK_OK;
    do {
        result = door_next(bootstrap->door, &message, NULL);
        if (result == SOCK_OK)
            take_in(bootstrap, &message);
    } while (result == SOCK_OK && clock_now() < until);
    int error = errno;
    if (result != SOCK_ERROR && bootstrap->starved_since) {
        bootstrap->starved_since = 0;
        set_deaf_error(bootstrap, 0);
    } else if (result == SOCK_ERROR && !bootstrap->starved_since) {
        bootstrap->starved_since = clock_now();
    } else if (result == SOCK_ERROR && clock_now() - bootstrap->starved_since >= DEAF_AFTER) {
        set_deaf_error(bootstrap, error);
    }
}

void watch_drain(struct bootstrap *bootstrap)
{
    drain(bootstrap, clock_now() + 3 * TICK);
}

static bool door_is_shut(const struct bootstrap *bootstrap, int rank)
{
    int connection = -1;
    struct sock_address address = sock_address(bootstrap->secret, rank);
    enum sock_result result = sock_connect(&address, &connection);
    sock_close(connection);
    return result == SOCK_CLOSED || result == SOCK_STRANGER;
}

/* A knock wakes the peer, so it is for those whose process we cannot watch. One other peer at a time gets one too, in
 * case it has called exec or could not say goodbye. */
static bool is_lost(struct bootstrap *bootstrap, int rank)
{
    const struct peer *peer = &bootstrap->peers[rank];
    pthread_mutex_lock(&bootstrap->lock);
    bool known = peer->parting;
    bool refused = peer->refused;
    pthread_mutex_unlock(&bootstrap->lock);
    if (known || rank == bootstrap->rank)
        return false;
    uint64_t turn = (bootstrap->ticks / TICKS_PER_KNOCK + (uint64_t)bootstrap->rank) % (uint64_t)bootstrap->size;
    bool knock = bootstrap->ticks % TICKS_PER_KNOCK == 0 && (!peer->process || turn == (uint64_t)rank);
    return refused || process_has_ended(peer->process) || (knock && door_is_shut(bootstrap, rank));
}

static void look_for_lost_peers(struct bootstrap *bootstrap)
{
    for (int rank = 0; rank < bootstrap->size; rank++) {
        if (!is_local(bootstrap, rank) || !is_lost(bootstrap, rank))
            continue;
        /* Its goodbye may be at our door. */
        watch_drain(bootstrap);
        pthread_mutex_lock(&bootstrap->lock);
        news_death(bootstrap, rank);
        pthread_mutex_unlock(&bootstrap->lock);
    }
}

void watch_owe(struct bootstrap *bootstrap, enum letter_kind kind)
{
    for (int rank = 0; rank < bootstrap->size; rank++)
        if (rank != bootstrap->rank && is_local(bootstrap, rank))
            bootstrap->peers[rank].owed |= 1U << kind;
}

/* With the lock, which it drops for a while. */
static void pay(struct bootstrap *bootstrap, int rank, struct letter_head head, const char *text)
{
    if (!(bootstrap->peers[rank].owed & 1U << head.kind))
        return;
    pthread_mutex_unlock(&bootstrap->lock);
    enum sock_result result = mail_try(bootstrap, rank, head, text, strlen(text), -1);
    pthread_mutex_lock(&bootstrap->lock);
    if (result != SOCK_AGAIN && result != SOCK_ERROR)
        bootstrap->peers[rank].owed &= ~(1U << head.kind);
}

void watch_pay_debts(struct bootstrap *bootstrap)
{
    pthread_mutex_lock(&bootstrap->lock);
    for (int rank = 0; rank < bootstrap->size; rank++) {
        pay(bootstrap, rank, (struct letter_head){.kind = LETTER_FAILURE, .number = bootstrap->failure},
            bootstrap->cause);
        pay(bootstrap, rank, (struct letter_head){.kind = LETTER_SUCCESSOR}, "");
    }
    pthread_mutex_unlock(&bootstrap->lock);
}

static void tick(struct bootstrap *bootstrap)
{
    bootstrap->ticks++;
    pthread_mutex_lock(&bootstrap->lock);
    bootstrap->outage_ticks -= bootstrap->outage_ticks > 0;
    news_note_running(bootstrap);
    pthread_mutex_unlock(&bootstrap->lock);
    look_for_lost_peers(bootstrap);
    news_settle(bootstrap);
    watch_pay_debts(bootstrap);
    if (bootstrap->tcp_door)
        news_tick(bootstrap);
    if (bootstrap->events.tick)
        bootstrap->events.tick(bootstrap->events.user);
}

void *watch_run(void *argument)
{
    struct bootstrap *bootstrap = argument;
    uint64_t next_tick = clock_now() + TICK;
    /* Pairs with the store in bootstrap_leave(), which then wakes this thread by shutting the door. */
    while (!atomic_load(&bootstrap->leaving)) {
        struct pollfd door[DOOR_MAX_POLLS];
        polls_clear(&bootstrap->polls);
        if (bootstrap->tcp_door)
            links_polls(bootstrap);
        int count = bootstrap->starved_since ? 0 : door_polls(bootstrap->door, door);
        int place = polls_add(&bootstrap->polls, door, count);
        uint64_t now = clock_now(), sleep = next_tick > now ? next_tick - now : 0;
        polls_wait(&bootstrap->polls, bootstrap->starved_since && sleep ? 2 * MILLISECOND : sleep);
        bool is_tick = clock_now() >= next_tick;
        if (is_tick)
            next_tick = clock_now() + TICK;
        /* With a guest at the door, a timeout too needs a look: the guest's time may be up. */
        if (count != 1 || polls_ready(&bootstrap->polls, place, count))
            drain(bootstrap, next_tick);
        if (bootstrap->tcp_door)
            links_serve(bootstrap, is_tick);
        news_settle(bootstrap);
        if (is_tick)
            tick(bootstrap);
    }
    return NULL;
}
