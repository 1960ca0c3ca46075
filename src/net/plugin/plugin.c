/* Puts over an NCCL net plugin, whose sends need a matching receive.
 *
 * A link's first connection carries eager messages, for which the receiver always has a few receives posted. Each
 * holds a header, and the data if that is small. Other data goes over one more connection for each adapter, straight
 * into the region, where the receiver posts for it on reading the header. At the end the sender fills the posted
 * receives with close messages, because a plugin has no way to cancel one.
 *
 * For that reason too, a fault of the plugin's own connections fails the link: a receive that is still posted could
 * write at any time. The link's socket only carries handles and keys, and is simply replaced. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "net/keys.h"
#include "net/plugin/loader.h"

/* Older plugins take no more than 8 requests on a connection. */
enum { DEPTH = 8, EAGER_BYTES = 12 * 1024, MAX_CONNECTIONS = 1 + MAX_ADAPTERS };

/* A plugin gives nothing to sleep on. */
#define NAP_IF_BUSY (20 * MICROSECOND)
#define NAP_IF_IDLE MILLISECOND

/* Nor does it say which connection has news. A link is polled in every pass for this long after it has moved. The
 * others take turns, two in a pass; after a nap, as many more as bring each its turn within NAP_IF_IDLE. */
#define BUSY_FOR (2 * MILLISECOND)

#define HANG_UP_WITHIN (100 * MILLISECOND)

struct eager_message {
    struct piece_header header;
    char data[EAGER_BYTES - sizeof(struct piece_header)];
};

/* As it crosses the wire, from the receiver. */
struct plugin_handles {
    uint64_t connections;
    char handles[MAX_CONNECTIONS][ABI_HANDLE_BYTES];
};

/* Memory is registered for each connection, when first used there. */
struct plugin_registration {
    struct plugin_registration *next;
    const struct region *region;
    void *handle;
};

/* Requests complete in the order of their posting. */
struct plugin_connection {
    void *listener, *comm;
    struct plugin_registration *pins;
    void *requests[DEPTH];
    uint64_t posted, reaped;
    struct net_piece *first, *unposted, *last;
    bool broken;
    bool flushing; /* the oldest request is the first piece's flush */
};

/* Closing a connection with a request pending may fail the endpoint's others, as owner.h says. So one whose link has
 * ended stays open for as long as its memory does, unless it could still write to a region, or send from one to
 * a rank that would use the data. */
struct parked_connection {
    struct parked_connection *next;
    struct plugin_connection connection;
    bool sends;
    void *eager; /* the messages of a link's first connection */
};

struct plugin_fault {
    const char *call;  /* NULL if there has been none */
    int result, error; /* the plugin's, and errno */
    uint64_t time;
};

struct plugin_link {
    struct plugin_handles offer; /* a plugin may keep its progress in the handles */
    struct plugin_connection connections[MAX_CONNECTIONS];
    struct region eager;             /* DEPTH eager messages */
    struct net_piece *pieces[DEPTH]; /* of the eager messages under way */
    struct plugin_fault fault;
    uint64_t offered; /* the epoch of the last socket that has carried the offer */
    uint64_t moved_at;
    bool ready, closing;
    int close_messages;
};

static struct net_plugin *plugin_of(const struct net_link *link)
{
    return link->transport->state;
}

/* A fault stops only its own connection at first. When a peer exits, what it sent over the others can still be had, and
 * its socket may take a moment longer to show why. */
static bool succeeded(struct net_link *link, struct plugin_connection *connection, const char *call, int result)
{
    struct plugin_link *own = link->state;
    if (result != 0 && !own->fault.call)
        own->fault = (struct plugin_fault){call, result, errno, clock_now()};
    connection->broken |= result != 0;
    return result == 0;
}

static void report_fault(struct net_link *link, const struct plugin_link *own)
{
    const bool has_left = link->hung_up || (!link->outgoing && link->socket < 0);
    for (int i = 0; i < MAX_CONNECTIONS; i++)
        if (own->connections[i].first && !own->connections[i].broken && has_left)
            return;
    if (has_left)
        link_end(link, false);
    else if (!own->ready && (own->fault.error == EMFILE || own->fault.error == ENFILE))
        link_fail_system(link, "the plugin cannot connect", own->fault.error);
    else if (clock_now() - own->fault.time > HANG_UP_WITHIN)
        link_fail(link, "the plugin's %s failed with %d; NCCL_DEBUG=WARN shows its own words", own->fault.call,
                  own->fault.result);
}

/* ---- Connecting ---- */

static int device_of(const struct net_link *link, uint64_t connection)
{
    return plugin_of(link)->devices[connection ? (connection - 1) % link->transport->striping.streams : 0];
}

static bool make_offer(struct net_link *link, struct plugin_link *own)
{
    struct plugin_handles *offer = &own->offer;
    offer->connections = 1 + link->transport->striping.streams;
    for (uint64_t i = 0; i < offer->connections; i++)
        if (!succeeded(
                link, own->connections, "listen",
                plugin_listen(plugin_of(link), device_of(link, i), offer->handles[i], &own->connections[i].listener)))
            return false;
    return true;
}

/* Every socket begins with the offer, of which the sender keeps the first. */
static bool pass_offer(struct net_link *link, struct plugin_link *own)
{
    struct plugin_handles offer;
    if (!link->outgoing)
        return own->offer.connections && !own->fault.call && link_send_control(link, &own->offer, sizeof own->offer);
    if (!link_receive_control(link, &offer, sizeof offer))
        return false;
    if (offer.connections < 2 || offer.connections > MAX_CONNECTIONS)
        return link_fail(link, "it sent a garbled message");
    if (!own->offer.connections)
        own->offer = offer;
    return true;
}

static bool ask_key(struct net_link *link, uint32_t region)
{
    return link_send_control(link, &region, sizeof region);
}

static bool serve_socket(struct net_link *link, struct plugin_link *own)
{
    struct remote_key key;
    uint32_t region;
    if (own->offered != link->epoch) {
        own->offered = pass_offer(link, own) ? link->epoch : own->offered;
        return own->offered == link->epoch;
    }
    if (link->outgoing && link_receive_control(link, &key, sizeof key)) {
        keys_learn(link, key);
        return true;
    }
    if (link->outgoing || !link_receive_control(link, &region, sizeof region))
        return false;
    key = keys_answer(link->transport, region);
    return link_send_control(link, &key, sizeof key);
}

static bool set_up_link(struct net_link *link, struct plugin_link *own)
{
    struct net_plugin *plugin = plugin_of(link);
    if (link_is_overdue(link))
        return false;
    errno = 0; /* for succeeded() */
    if (!own->offer.connections)
        return !link->outgoing && make_offer(link, own);
    bool all = true;
    for (uint64_t i = 0; i < own->offer.connections && !own->fault.call; i++) {
        struct plugin_connection *connection = &own->connections[i];
        if (!connection->comm && link->outgoing)
            succeeded(link, connection, "connect",
                      plugin_connect(plugin, device_of(link, i), own->offer.handles[i], &connection->comm));
        else if (!connection->comm)
            succeeded(link, connection, "accept", plugin_accept(plugin, connection->listener, &connection->comm));
        all &= connection->comm != NULL;
    }
    if (!all || own->fault.call)
        return false;
    own->eager.bytes = DEPTH * EAGER_BYTES;
    own->eager.address = aligned_alloc(4096, own->eager.bytes);
    return own->ready = own->eager.address || link_fail_system(link, "cannot set up the link", ENOMEM);
}

/* ---- Memory ---- */

static struct plugin_registration *known_pin(const struct plugin_connection *connection, const struct region *region)
{
    struct plugin_registration *pin = connection->pins;
    while (pin && pin->region != region)
        pin = pin->next;
    return pin;
}

static const struct plugin_registration *find_pin(struct net_link *link, struct plugin_connection *connection,
                                                  const struct region *region)
{
    struct plugin_registration *pin = known_pin(connection, region);
    if (pin)
        return pin;
    pin = calloc(1, sizeof *pin);
    const int result =
        pin ? plugin_register(plugin_of(link), connection->comm, region, &pin->handle) : TUTTI_ERROR_SYSTEM;
    if (result != 0) {
        link_fail(link, "the plugin cannot register %zu bytes (error %d); %s", region->bytes, result,
                  region->on_device ? "NCCL_NET_GDR_LEVEL=LOC does without GPUDirect" : "see ulimit -l");
        free(pin);
        return NULL;
    }
    pin->region = region;
    pin->next = connection->pins;
    return connection->pins = pin;
}

/* With NULL, those of every region. */
static void drop_pins(const struct net_plugin *plugin, struct plugin_connection *connection,
                      const struct region *region)
{
    for (struct plugin_registration **place = &connection->pins, *pin; (pin = *place);) {
        if (region && pin->region != region) {
            place = &pin->next;
            continue;
        }
        plugin->calls->unpin(connection->comm, pin->handle);
        *place = pin->next;
        free(pin);
    }
}

static void close_connection(const struct net_plugin *plugin, struct parked_connection *ended)
{
    drop_pins(plugin, &ended->connection, NULL);
    if (ended->connection.comm)
        (ended->sends ? plugin->calls->close_send : plugin->calls->close_receive)(ended->connection.comm);
    free(ended->eager);
}

/* Those that may read the region; with NULL, all. */
static void close_parked(struct net_plugin *plugin, const struct region *region)
{
    for (struct parked_connection **place = &plugin->parked, *parked; (parked = *place);) {
        if (region && (parked->eager || !known_pin(&parked->connection, region))) {
            place = &parked->next;
            continue;
        }
        *place = parked->next;
        close_connection(plugin, parked);
        free(parked);
    }
}

static void unpin(struct transport *transport, struct region *region)
{
    for (const struct net_link *link = transport->links; link; link = link->next)
        for (int i = 0; i < MAX_CONNECTIONS; i++)
            drop_pins(transport->state, &((struct plugin_link *)link->state)->connections[i], region);
    close_parked(transport->state, region);
    plugin_unpin(transport->state, region);
}

/* ---- Requests ---- */

static bool has_room(const struct plugin_connection *connection)
{
    return connection->posted - connection->reaped < DEPTH;
}

/* False if the plugin asks to be called again. */
static bool post(struct net_link *link, struct plugin_connection *connection, const struct region *region, void *data,
                 size_t bytes)
{
    const struct plugin_registration *pin =
        link->over || connection->broken ? NULL : find_pin(link, connection, region);
    void **request = &connection->requests[connection->posted % DEPTH];
    const bool posted = pin &&
                        succeeded(link, connection, link->outgoing ? "isend" : "irecv",
                                  (link->outgoing ? plugin_send : plugin_receive)(plugin_of(link), connection->comm,
                                                                                  data, bytes, pin->handle, request)) &&
                        *request;
    connection->posted += posted;
    return posted;
}

static bool oldest_is_done(struct net_link *link, struct plugin_connection *connection, int *bytes)
{
    int done = 0;
    return connection->reaped < connection->posted && !link->over && !connection->broken &&
           succeeded(link, connection, "test",
                     plugin_of(link)->calls->test(connection->requests[connection->reaped % DEPTH], &done, bytes)) &&
           done;
}

/* ---- Data ---- */

static void finish_part(struct net_piece *piece)
{
    if (--piece->awaited == 0)
        piece_finish(piece);
}

static void add_piece(struct plugin_connection *connection, struct net_piece *piece)
{
    *(connection->first ? &connection->last->next_in_stream : &connection->first) = piece;
    connection->last = piece;
    if (!connection->unposted)
        connection->unposted = piece;
    piece->awaited++;
}

/* Returns whether there is a flush to wait for. */
static bool start_flush(struct net_link *link, struct plugin_connection *connection, struct net_piece *piece)
{
    if (!piece->region->on_device || !link->transport->flushes)
        return false;
    void *data = piece->data, *handle = find_pin(link, connection, piece->region)->handle;
    void **request = &connection->requests[connection->reaped % DEPTH];
    *request = NULL;
    return !succeeded(link, connection, "iflush",
                      plugin_of(link)->calls->flush(connection->comm, 1, &data, &(int){(int)piece->header.bytes},
                                                    &handle, request)) ||
           *request;
}

static bool move_data(struct net_link *link, struct plugin_connection *connection)
{
    bool moved = false;
    for (int bytes = 0; oldest_is_done(link, connection, &bytes); moved = true) {
        struct net_piece *piece = connection->first;
        if (!link->outgoing && !connection->flushing && (uint64_t)bytes != piece->header.bytes)
            return link_fail(link, "it sent a garbled message");
        connection->flushing = !link->outgoing && !connection->flushing && start_flush(link, connection, piece);
        if (connection->flushing)
            continue;
        connection->reaped++;
        connection->first = piece->next_in_stream;
        finish_part(piece);
    }
    for (struct net_piece *piece; (piece = connection->unposted) && has_room(connection) &&
                                  post(link, connection, piece->region, piece->data, piece->header.bytes);
         moved = true)
        connection->unposted = piece->next_in_stream;
    return moved;
}

/* ---- Eager messages ---- */

static struct eager_message *message_at(const struct plugin_link *own, uint64_t number)
{
    return (struct eager_message *)own->eager.address + number % DEPTH;
}

static bool send_piece(struct net_link *link, struct plugin_link *own, struct net_piece *piece)
{
    const struct remote_key *to;
    if (!keys_find(link, piece, ask_key, &to))
        return false;
    const uint64_t number = own->connections->posted;
    struct eager_message *message = message_at(own, number);
    const bool is_inline =
        !to || (piece->header.bytes <= sizeof message->data && !piece->region->on_device && !to->of_device);
    const size_t inline_bytes = is_inline ? piece->header.bytes : 0;
    message->header = piece->header;
    message->header.stream = is_inline ? 0 : 1 + (piece->header.stream - 1) % (own->offer.connections - 1);
    if (inline_bytes)
        memcpy(message->data, piece->data, inline_bytes);
    if (!post(link, own->connections, &own->eager, message, sizeof message->header + inline_bytes))
        return false;
    own->pieces[number % DEPTH] = piece;
    piece->awaited++;
    if (!is_inline)
        add_piece(&own->connections[message->header.stream], piece);
    link->unsent = piece->next;
    return true;
}

static bool send_close(struct net_link *link, struct plugin_link *own)
{
    struct eager_message *message = message_at(own, own->connections->posted);
    own->pieces[own->connections->posted % DEPTH] = NULL;
    message->header = (struct piece_header){.closes = true};
    const bool sent = post(link, own->connections, &own->eager, message, sizeof message->header);
    own->close_messages += sent;
    return sent;
}

static bool send_messages(struct net_link *link, struct plugin_link *own)
{
    struct plugin_connection *connection = own->connections;
    bool moved = false;
    for (int bytes; oldest_is_done(link, connection, &bytes); moved = true) {
        struct net_piece *piece = own->pieces[connection->reaped++ % DEPTH];
        if (piece)
            finish_part(piece);
    }
    while (link->unsent && !own->closing && has_room(connection) && send_piece(link, own, link->unsent))
        moved = true;
    while (own->closing && own->close_messages < DEPTH && has_room(connection) && send_close(link, own))
        moved = true;
    return moved;
}

static void take_message(struct net_link *link, struct plugin_link *own, const struct eager_message *message,
                         size_t bytes)
{
    const struct piece_header *header = &message->header;
    if (bytes < sizeof *header || bytes > sizeof *message ||
        bytes - sizeof *header != (header->stream ? 0 : header->bytes) || header->stream >= own->offer.connections ||
        header->bytes > INT32_MAX) {
        link_fail(link, "it sent a garbled message");
        return;
    }
    own->close_messages += !!header->closes;
    struct net_piece *piece = header->closes ? NULL : link_expect(link, header);
    if (!piece)
        return;
    if (header->stream) {
        add_piece(&own->connections[header->stream], piece);
    } else if (piece->region && piece->region->on_device) {
        link_fail(link, "it sent a garbled message");
    } else {
        if (piece->data)
            memcpy(piece->data, message->data, header->bytes);
        piece_finish(piece);
    }
}

static bool receive_messages(struct net_link *link, struct plugin_link *own)
{
    struct plugin_connection *connection = own->connections;
    bool moved = false;
    for (int bytes = 0; oldest_is_done(link, connection, &bytes); moved = true)
        take_message(link, own, message_at(own, connection->reaped++), bytes);
    while (connection->posted - connection->reaped + own->close_messages < DEPTH &&
           post(link, connection, &own->eager, message_at(own, connection->posted), EAGER_BYTES))
        moved = true;
    return moved;
}

/* ---- A link ---- */

static bool has_requests(const struct plugin_link *own)
{
    bool busy = false;
    for (int i = 0; i < MAX_CONNECTIONS; i++)
        busy |= own->connections[i].first || own->connections[i].reaped < own->connections[i].posted;
    return busy;
}

static bool advance(struct net_link *link)
{
    struct plugin_link *own = link->state;
    bool moved = serve_socket(link, own);
    own->closing |= link->hung_up;
    if (own->fault.call)
        report_fault(link, own);
    if (!own->ready) {
        if (own->closing)
            link_end(link, false);
        return (!link->over && !own->fault.call && set_up_link(link, own)) || moved;
    }
    moved |= link->outgoing ? send_messages(link, own) : receive_messages(link, own);
    for (uint64_t i = 1; i < own->offer.connections; i++)
        moved |= move_data(link, &own->connections[i]);
    moved |= link_retire_pieces(link);
    if (link_has_drained(link, moved) || (own->close_messages >= DEPTH && !has_requests(own)))
        link_end(link, false);
    if (moved && !link->outgoing)
        own->moved_at = plugin_of(link)->polled_at;
    return moved;
}

static bool is_busy(const struct net_link *link)
{
    const struct plugin_link *own = link->state;
    return link->first || !own->ready || own->closing || own->fault.call ||
           plugin_of(link)->polled_at - own->moved_at < BUSY_FOR;
}

static void poll_in_turn(struct transport *transport)
{
    struct net_plugin *plugin = transport->state;
    const uint64_t now = clock_now(), passed = least(now - plugin->polled_at, NAP_IF_IDLE);
    plugin->polled_at = now;
    const uint64_t missed = passed < NAP_IF_BUSY ? 0 : transport->incoming * passed / NAP_IF_IDLE;
    for (uint64_t left = least(2 + missed, transport->incoming); left; left--) {
        struct net_link *link = transport->next_polled;
        link = link && !link->outgoing ? link : transport->links;
        link_wake(link);
        transport->next_polled = link->next;
    }
}

static void stop(struct net_link *link)
{
    struct net_plugin *plugin = plugin_of(link);
    const struct plugin_link *own = link->state;
    const bool has_left = link->hung_up || link->transport->peers[link->peer].is_gone;
    for (int i = 0; i < MAX_CONNECTIONS; i++) {
        const struct plugin_connection *connection = &own->connections[i];
        struct parked_connection ended = {plugin->parked, *connection, link->outgoing, i ? NULL : own->eager.address};
        const bool parks = connection->reaped < connection->posted && (ended.eager || (ended.sends && has_left));
        struct parked_connection *parked = parks ? malloc(sizeof *parked) : NULL;
        if (parked)
            plugin->parked = memcpy(parked, &ended, sizeof ended);
        else
            close_connection(plugin, &ended);
        if (connection->listener)
            plugin->calls->close_listener(connection->listener);
    }
}

static void close_endpoint(struct transport *transport)
{
    close_parked(transport->state, NULL);
    plugin_close(transport);
}

/* A receiver asks for the close messages by closing its half of the socket. */
static void begin_close(struct net_link *link)
{
    ((struct plugin_link *)link->state)->closing = true;
    if (!link->started || (!link->outgoing && link->socket < 0))
        link_end(link, false);
    else if (!link->outgoing)
        shutdown(link->socket, SHUT_WR);
}

static uint64_t prepare_sleep(struct transport *transport)
{
    uint64_t time = transport->incoming ? NAP_IF_IDLE : UINT64_MAX;
    for (const struct net_link *link = transport->busy; link; link = link->next_busy) {
        const struct plugin_link *own = link->state;
        time = least(time, link->first || !own->ready ? NAP_IF_BUSY : NAP_IF_IDLE);
    }
    return time;
}

const struct transport_ops plugin_transport = {
    .open = plugin_open,
    .close = close_endpoint,
    .pin = plugin_pin,
    .unpin = unpin,
    .begin_close = begin_close,
    .poll = poll_in_turn,
    .outlasts_sockets = true,
    .link_bytes = sizeof(struct plugin_link),
    .advance = advance,
    .is_busy = is_busy,
    .stop = stop,
    .prepare_sleep = prepare_sleep,
};
