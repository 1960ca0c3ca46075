/* A control's thread, which takes in letters and watches the peers of its own host. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "control/state.h"

/* A shortage of descriptors that is shorter than this only delays letters. */
#define DEAF_AFTER (500 * MILLISECOND)

enum { TICKS_PER_KNOCK = 5 };

static void set_deaf_error(struct control *control, int error)
{
    pthread_mutex_lock(&control->lock);
    /* A letter that was dropped for lack of memory never comes again. */
    if (control->deaf_error != ENOMEM)
        control->deaf_error = error;
    pthread_mutex_unlock(&control->lock);
}

void watch_file(struct control *control, struct letter *letter)
{
    if (!letter) {
        set_deaf_error(control, ENOMEM);
        return;
    }
    bool is_mail = letter->head.kind == LETTER_MAIL;
    int tag = (int)letter->head.number;
    pthread_mutex_lock(&control->lock);
    mailbox_add(is_mail ? &control->mail[tag] : &control->collective_mail, letter);
    pthread_mutex_unlock(&control->lock);
    pthread_cond_broadcast(&control->news);
    if (is_mail && control->events.mail)
        control->events.mail(control->events.user, tag);
}

static bool read_head(const struct control *control, const struct sock_message *message, struct letter_head *head)
{
    if (message->opening.version != WIRE_VERSION || message->bytes < sizeof *head || message->opening.sender < 0 ||
        message->opening.sender >= control->size)
        return false;
    memcpy(head, message->data, sizeof *head);
    return head->session == control->session && head->kind <= LETTER_LEAVE &&
           (head->kind != LETTER_MAIL || head->number < CONTROL_TAGS) &&
           (head->kind != LETTER_NOTICE || message->bytes == sizeof *head + CONTROL_NOTICE_BYTES);
}

static void take_in(struct control *control, const struct sock_message *message)
{
    struct letter_head head;
    bool valid = read_head(control, message, &head);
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
        news_notice(control, head.round, body);
    } else if (head.kind == LETTER_FAILURE) {
        news_failure(control, sender, word_status(head.number), text);
    } else if (head.kind == LETTER_BALLOT) {
        pthread_mutex_lock(&control->lock);
        ballot_note(control, sender, head.round, body, bytes);
        pthread_mutex_unlock(&control->lock);
    } else if (head.kind == LETTER_LEAVE) {
        pthread_mutex_lock(&control->lock);
        news_parting(control, sender, text, CONTROL_LEFT, head.number);
        pthread_mutex_unlock(&control->lock);
    } else if (head.kind == LETTER_SUCCESSOR) {
        pthread_mutex_lock(&control->lock);
        news_successor(control, sender);
        pthread_mutex_unlock(&control->lock);
    } else {
        struct letter *letter = letter_create(&head, sender, body, bytes, message->fd);
        if (letter)
            letter->enclosure_lost |= message->fd_lost;
        watch_file(control, letter);
    }
}

/* Takes in letters until there are no more, or the time is up. */
static void drain(struct control *control, uint64_t until)
{
    struct sock_message message;
    enum sock_result result = SOCK_OK;
    do {
        result = door_next(control->door, &message, NULL);
        if (result == SOCK_OK)
            take_in(control, &message);
    } while (result == SOCK_OK && clock_now() < until);
    int error = errno;
    if (result != SOCK_ERROR && control->starved_since) {
        control->starved_since = 0;
        set_deaf_error(control, 0);
    } else if (result == SOCK_ERROR && !control->starved_since) {
        control->starved_since = clock_now();
    } else if (result == SOCK_ERROR && clock_now() - control->starved_since >= DEAF_AFTER) {
        set_deaf_error(control, error);
    }
}

void watch_drain(struct control *control)
{
    drain(control, clock_now() + 3 * TICK);
}

static bool door_is_shut(const struct control *control, int rank)
{
    int connection = -1;
    struct sock_address address = sock_address(control->secret, rank);
    enum sock_result result = sock_connect(&address, &connection);
    sock_close(connection);
    return result == SOCK_CLOSED || result == SOCK_STRANGER;
}

/* A knock wakes the peer, so it is for those whose process we cannot watch. One other peer at a time gets one too, in
 * case it has called exec or could not say goodbye. */
static bool is_lost(struct control *control, int rank)
{
    const struct peer *peer = &control->peers[rank];
    pthread_mutex_lock(&control->lock);
    bool known = peer->parting;
    bool refused = peer->refused;
    pthread_mutex_unlock(&control->lock);
    if (known || rank == control->rank)
        return false;
    uint64_t turn = (control->ticks / TICKS_PER_KNOCK + (uint64_t)control->rank) % (uint64_t)control->size;
    bool knock = control->ticks % TICKS_PER_KNOCK == 0 && (!peer->process || turn == (uint64_t)rank);
    return refused || process_has_ended(peer->process) || (knock && door_is_shut(control, rank));
}

static void look_for_lost_peers(struct control *control)
{
    for (int rank = 0; rank < control->size; rank++) {
        if (!is_local(control, rank) || !is_lost(control, rank))
            continue;
        /* Its goodbye may be at our door. */
        watch_drain(control);
        pthread_mutex_lock(&control->lock);
        news_death(control, rank);
        pthread_mutex_unlock(&control->lock);
    }
}

void watch_owe(struct control *control, enum letter_kind kind)
{
    for (int rank = 0; rank < control->size; rank++)
        if (rank != control->rank && is_local(control, rank))
            control->peers[rank].owed |= 1U << kind;
}

/* With the lock, which it drops for a while. */
static void pay(struct control *control, int rank, struct letter_head head, const char *text)
{
    if (!(control->peers[rank].owed & 1U << head.kind))
        return;
    pthread_mutex_unlock(&control->lock);
    enum sock_result result = mail_try(control, rank, head, text, strlen(text), -1);
    pthread_mutex_lock(&control->lock);
    if (result != SOCK_AGAIN && result != SOCK_ERROR)
        control->peers[rank].owed &= ~(1U << head.kind);
}

void watch_pay_debts(struct control *control)
{
    pthread_mutex_lock(&control->lock);
    for (int rank = 0; rank < control->size; rank++) {
        pay(control, rank, (struct letter_head){.kind = LETTER_FAILURE, .number = control->failure}, control->cause);
        pay(control, rank, (struct letter_head){.kind = LETTER_SUCCESSOR}, "");
    }
    pthread_mutex_unlock(&control->lock);
}

static void tick(struct control *control)
{
    control->ticks++;
    pthread_mutex_lock(&control->lock);
    control->outage_ticks -= control->outage_ticks > 0;
    news_note_running(control);
    pthread_mutex_unlock(&control->lock);
    look_for_lost_peers(control);
    news_settle(control);
    watch_pay_debts(control);
    if (control->tcp_door)
        news_tick(control);
    if (control->events.tick)
        control->events.tick(control->events.user);
}

void *watch_run(void *argument)
{
    struct control *control = argument;
    uint64_t next_tick = clock_now() + TICK;
    /* Pairs with the store in control_leave(), which then wakes this thread by shutting the door. */
    while (!atomic_load(&control->leaving)) {
        struct pollfd door[DOOR_MAX_POLLS];
        polls_clear(&control->polls);
        if (control->tcp_door)
            links_polls(control);
        int count = control->starved_since ? 0 : door_polls(control->door, door);
        int place = polls_add(&control->polls, door, count);
        uint64_t now = clock_now(), sleep = next_tick > now ? next_tick - now : 0;
        polls_wait(&control->polls, control->starved_since && sleep ? 2 * MILLISECOND : sleep);
        bool is_tick = clock_now() >= next_tick;
        if (is_tick)
            next_tick = clock_now() + TICK;
        /* With a guest at the door, a timeout too needs a look: the guest's time may be up. */
        if (count != 1 || polls_ready(&control->polls, place, count))
            drain(control, next_tick);
        if (control->tcp_door)
            links_serve(control, is_tick);
        news_settle(control);
        if (is_tick)
            tick(control);
    }
    return NULL;
}
