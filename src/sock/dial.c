#include "sock/dial.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"

#define NEXT_ADDRESS_AFTER (250 * MILLISECOND)

/* Once the peer's host has said that the listener is not there, its other addresses get this long to say more. */
#define GRACE_AFTER_REFUSAL (3 * SECOND)

/* A listener hangs up on a caller that was slow, and a stranger on every one. */
enum { MAX_HANG_UPS = 8 };

enum dial_stage { UNTRIED, CONNECTING, HELLO_SENT, PROVED, FAILED, HUNG_UP, NOT_OURS, OTHER_VERSION };

struct dial_attempt {
    enum dial_stage stage;
    int connection;
    int error; /* of FAILED */
    int hang_ups;
    bool own; /* the address is this host's too, as that of a container bridge often is */
    size_t got;
    struct handshake handshake;
};

struct tcp_dial {
    struct endpoint endpoint;
    struct secret key;
    struct handshake_hello hello;
    uint64_t next_start, refused; /* when; the second may be 0 */
    int count;
    struct dial_attempt attempts[ENDPOINT_MAX_ADDRESSES];
};

struct tcp_dial *tcp_dial_start(const struct endpoint *endpoint, struct secret key, uint64_t ticket, int sender)
{
    struct tcp_dial *dial = malloc(sizeof *dial);
    if (!dial)
        return NULL;
    *dial = (struct tcp_dial){*endpoint, key, .hello = {HANDSHAKE_MAGIC, WIRE_VERSION, sender, .ticket = ticket}};
    for (union address address; endpoint_address(endpoint, dial->count, &address);)
        dial->attempts[dial->count++].connection = -1;
    return dial;
}

void tcp_dial_note(struct tcp_dial *dial, const void *note, size_t bytes)
{
    memcpy(dial->hello.note, note, bytes);
}

static bool was_refused(const struct dial_attempt *attempt)
{
    return attempt->stage == HUNG_UP || attempt->stage == NOT_OURS ||
           (attempt->stage == FAILED && attempt->error == ECONNREFUSED);
}

static void give_up(struct tcp_dial *dial, struct dial_attempt *attempt, enum dial_stage stage)
{
    attempt->error = errno;
    attempt->stage = stage == HUNG_UP && ++attempt->hang_ups < MAX_HANG_UPS ? UNTRIED : stage;
    sock_close(attempt->connection);
    attempt->connection = -1;
    attempt->got = 0;
    dial->next_start = 0;
    if (was_refused(attempt) && !attempt->own && !dial->refused)
        dial->refused = clock_now();
}

static void start_attempt(struct tcp_dial *dial, struct dial_attempt *attempt)
{
    union address address, from = {.v6 = {0}};
    socklen_t length = endpoint_address(&dial->endpoint, (int)(attempt - dial->attempts), &address);
    dial->next_start = clock_now() + NEXT_ADDRESS_AFTER;
    attempt->stage = CONNECTING;
    attempt->handshake.hello = dial->hello;
    attempt->connection = sock_open(address.any.sa_family, SOCK_STREAM);
    if (attempt->connection < 0 || secret_create(&attempt->handshake.hello.challenge) != TUTTI_OK ||
        (connect(attempt->connection, &address.any, length) != 0 && errno != EINPROGRESS)) {
        give_up(dial, attempt, FAILED);
        return;
    }
    getsockname(attempt->connection, &from.any, &(socklen_t){sizeof from});
    attempt->own = address_has_same_ip(&address, &from);
    /* Linux may give a caller the very port that it calls, and connect it to itself. */
    if (memcmp(&from, &address, length) == 0) {
        sock_reset_on_close(attempt->connection);
        give_up(dial, attempt, HUNG_UP);
    }
}

static void send_hello(struct tcp_dial *dial, struct dial_attempt *attempt)
{
    if (handshake_write(attempt->connection, &attempt->handshake.hello, sizeof(struct handshake_hello)))
        attempt->stage = HELLO_SENT;
    else if (errno != EAGAIN)
        give_up(dial, attempt, errno == ECONNRESET || errno == EPIPE ? HUNG_UP : FAILED);
}

static void prove(struct tcp_dial *dial, struct dial_attempt *attempt)
{
    struct handshake *handshake = &attempt->handshake;
    enum sock_result result =
        handshake_read(attempt->connection, &handshake->answer, sizeof handshake->answer, &attempt->got);
    if (result == SOCK_AGAIN)
        return;
    handshake->proof = handshake_proof(handshake, dial->key, ROLE_CALLER);
    if (result == SOCK_OK &&
        !secret_equals(handshake->answer.proof, handshake_proof(handshake, dial->key, ROLE_LISTENER)))
        give_up(dial, attempt, NOT_OURS);
    else if (result != SOCK_OK || !handshake_write(attempt->connection, &handshake->proof, sizeof handshake->proof))
        give_up(dial, attempt, HUNG_UP);
    else if (handshake->answer.version != WIRE_VERSION)
        give_up(dial, attempt, OTHER_VERSION);
    else
        attempt->stage = PROVED;
}

static const struct dial_attempt *find_stage(const struct tcp_dial *dial, enum dial_stage stage)
{
    for (int i = 0; i < dial->count; i++)
        if (dial->attempts[i].stage == stage)
            return &dial->attempts[i];
    return NULL;
}

/* Once one attempt has sent its proof, the others stand still. */
static bool may_advance(const struct tcp_dial *dial, const struct dial_attempt *attempt)
{
    return attempt->stage == PROVED || !find_stage(dial, PROVED);
}

/* True once the listener has welcomed it. */
static bool advance(struct tcp_dial *dial, struct dial_attempt *attempt)
{
    if (attempt->stage == UNTRIED && clock_now() >= dial->next_start)
        start_attempt(dial, attempt);
    if (attempt->stage == CONNECTING)
        send_hello(dial, attempt);
    else if (attempt->stage == HELLO_SENT)
        prove(dial, attempt);
    else if (attempt->stage == PROVED) {
        char welcome;
        enum sock_result result = handshake_read(attempt->connection, &welcome, 1, &attempt->got);
        if (result == SOCK_CLOSED)
            give_up(dial, attempt, HUNG_UP);
        return result == SOCK_OK;
    }
    return false;
}

static enum sock_result outcome(const struct tcp_dial *dial)
{
    bool may_succeed = false, all_refused = dial->count > 0;
    for (const struct dial_attempt *attempt = dial->attempts; attempt < dial->attempts + dial->count; attempt++) {
        if (attempt->stage == OTHER_VERSION)
            return SOCK_STRANGER;
        may_succeed |= attempt->stage == UNTRIED || attempt->connection >= 0;
        all_refused &= was_refused(attempt);
    }
    if (may_succeed &&
        (!dial->refused || tcp_dial_has_reached(dial) || clock_now() - dial->refused < GRACE_AFTER_REFUSAL))
        return SOCK_AGAIN;
    return dial->refused || all_refused ? SOCK_CLOSED : SOCK_ERROR;
}

enum sock_result tcp_dial_step(struct tcp_dial *dial, int *connection)
{
    /* After a failure, the next attempt starts at once: until then there may be nothing to poll for. */
    for (int pass = 0; pass < 2 && (pass == 0 || !dial->next_start); pass++) {
        for (struct dial_attempt *attempt = dial->attempts; attempt < dial->attempts + dial->count; attempt++) {
            if (may_advance(dial, attempt) && advance(dial, attempt)) {
                *connection = attempt->connection;
                attempt->connection = -1;
                return SOCK_OK;
            }
        }
    }
    return outcome(dial);
}

int tcp_dial_polls(const struct tcp_dial *dial, struct pollfd polls[TCP_DIAL_MAX_POLLS])
{
    int count = 0;
    for (const struct dial_attempt *attempt = dial->attempts; attempt < dial->attempts + dial->count; attempt++)
        if (attempt->connection >= 0 && may_advance(dial, attempt))
            polls[count++] = (struct pollfd){attempt->connection, attempt->stage == CONNECTING ? POLLOUT : POLLIN, 0};
    return count;
}

bool tcp_dial_has_reached(const struct tcp_dial *dial)
{
    return find_stage(dial, HELLO_SENT) || find_stage(dial, PROVED);
}

bool tcp_dial_met_other_secret(const struct tcp_dial *dial)
{
    return find_stage(dial, NOT_OURS);
}

bool tcp_dial_tried_only_self(const struct tcp_dial *dial)
{
    for (int i = 0; i < dial->count; i++)
        if (!dial->attempts[i].own)
            return false;
    return true;
}

int tcp_dial_error(const struct tcp_dial *dial)
{
    bool refused = dial->count > 0;
    for (const struct dial_attempt *attempt = dial->attempts; attempt < dial->attempts + dial->count; attempt++) {
        if (attempt->stage == FAILED && (attempt->error == EMFILE || attempt->error == ENFILE))
            return attempt->error;
        refused &= was_refused(attempt) && attempt->stage != HUNG_UP;
    }
    return refused ? ECONNREFUSED : 0;
}

const char *tcp_dial_tried(const struct tcp_dial *dial, char text[TCP_TRIED_BYTES])
{
    static const char *const words[] = {[UNTRIED] = "not tried yet",
                                        [CONNECTING] = "no answer",
                                        [HELLO_SENT] = "connected, but silent",
                                        [PROVED] = "connected, but silent",
                                        [HUNG_UP] = "hangs up",
                                        [NOT_OURS] = "answers without this job's secret",
                                        [OTHER_VERSION] = "another release of Tutti"};
    size_t used = 0;
    snprintf(text, TCP_TRIED_BYTES, "no address");
    for (int i = 0; i < dial->count && used < TCP_TRIED_BYTES; i++) {
        const struct dial_attempt *attempt = &dial->attempts[i];
        union address address;
        char where[ADDRESS_TEXT_BYTES], error[64];
        endpoint_address(&dial->endpoint, i, &address);
        used += (size_t)snprintf(
            text + used, TCP_TRIED_BYTES - used, "%s%s (%s)", i ? ", " : "", address_text(&address, where),
            attempt->stage == FAILED ? strerror_r(attempt->error, error, sizeof error) : words[attempt->stage]);
    }
    return text;
}

/* The listener takes a connection that has sent its proof, and would read an orderly close as the caller's end. */
void tcp_dial_end(struct tcp_dial *dial)
{
    for (int i = 0; dial && i < dial->count; i++) {
        const struct dial_attempt *attempt = &dial->attempts[i];
        if (attempt->stage == PROVED && attempt->connection >= 0)
            sock_reset_on_close(attempt->connection);
        sock_close(attempt->connection);
    }
    free(dial);
}
