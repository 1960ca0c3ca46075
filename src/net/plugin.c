/* Puts over an NCCL net plugin, whose sends need a matching receive.
 *
 * A link's first connection carries envelopes, for which the receiver always has a few receives posted. An envelope
 * holds a notice, and the data if that is small. Other data goes over one more connection for each adapter, straight
 * into the region, where the receiver posts for it on reading the notice. At the end the sender fills the posted
 * receives with farewells, because a plugin has no way to cancel one. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/log.h"
#include "net/adapters.h"
#include "net/atlas.h"
#include "net/binding.h"
#include "net/gpu_region.h"

/* Older plugins take no more than 8 requests on a connection. */
enum { DEPTH = 8, ENVELOPE_BYTES = 12 * 1024, MAX_CHANNELS = 1 + MAX_ADAPTERS };

/* A plugin gives nothing to sleep on. */
#define REST_IF_BUSY (20 * MICROSECOND)
#define REST_IF_IDLE MILLISECOND

#define HANG_UP_WITHIN (100 * MILLISECOND)

/* How long a peer gets for its farewells. Passes are counted, so that time in which we did not run is not. */
#define LEAVING_PASSES 250
#define LEAVING_NAP (200 * MICROSECOND)

struct plugin {
    struct binding binding;
    int devices[MAX_ADAPTERS], memories;
};

struct envelope {
    struct notice notice;
    char data[ENVELOPE_BYTES - sizeof(struct notice)];
};

/* As it crosses the wire, from the receiver. */
struct offer {
    uint64_t channels;
    char handles[MAX_CHANNELS][ABI_HANDLE_BYTES];
};

/* Memory is registered for each connection, when first used there. */
struct pin {
    struct pin *next;
    const struct region *region;
    void *handle;
};

/* Requests complete in the order of their posting. */
struct channel {
    void *listener, *comm;
    struct pin *pins;
    void *requests[DEPTH];
    uint64_t posted, reaped;
    struct piece *first, *unposted, *last;
    bool broken;
    bool flushing; /* the oldest request is the first piece's flush */
};

struct fault {
    const char *call;  /* NULL if there has been none */
    int result, error; /* the plugin's, and errno */
    uint64_t time;
};

struct hookup {
    struct offer offer; /* a plugin may keep its progress in the handles */
    struct channel channels[MAX_CHANNELS];
    struct atlas atlas;
    struct region post; /* DEPTH envelopes */
    struct piece *enclosed[DEPTH];
    struct fault fault;
    bool ready, leaving;
    int farewells;
};

static struct binding *binding_of(const struct link *link)
{
    return &((struct plugin *)link->net->state)->binding;
}

/* A fault stops only its own connection at first. When a peer exits, what it sent over the others can still be had, and
 * its socket may take a moment longer to show why. */
static bool succeeded(struct link *link, struct channel *channel, const char *call, int result)
{
    struct hookup *hookup = link->state;
    if (result != 0 && !hookup->fault.call)
        hookup->fault = (struct fault){call, result, errno, clock_now()};
    channel->broken |= result != 0;
    return result == 0;
}

static void judge_fault(struct link *link, const struct hookup *hookup)
{
    for (const struct channel *channel = hookup->channels; channel < hookup->channels + MAX_CHANNELS; channel++)
        if (channel->first && !channel->broken && link->hung_up)
            return;
    if (link->hung_up)
        link_end(link, false);
    else if (!hookup->ready && (hookup->fault.error == EMFILE || hookup->fault.error == ENFILE))
        link_fail_system(link, "the plugin cannot connect", hookup->fault.error);
    else if (clock_now() - hookup->fault.time > HANG_UP_WITHIN)
        link_fail(link, "the plugin's %s failed with %d; NCCL_DEBUG=WARN shows its own words", hookup->fault.call,
                  hookup->fault.result);
}

/* ---- Connecting ---- */

static int device_of(const struct link *link, uint64_t channel)
{
    return ((struct plugin *)link->net->state)->devices[channel ? (channel - 1) % link->net->lanes : 0];
}

static bool make_offer(struct link *link, struct hookup *hookup)
{
    struct offer *offer = &hookup->offer;
    offer->channels = 1 + link->net->lanes;
    for (uint64_t i = 0; i < offer->channels; i++)
        if (!succeeded(
                link, hookup->channels, "listen",
                binding_listen(binding_of(link), device_of(link, i), offer->handles[i], &hookup->channels[i].listener)))
            return false;
    return link_say(link, offer, sizeof *offer);
}

static bool take_offer(struct link *link, struct offer *offer)
{
    return link_hear(link, offer, sizeof *offer) &&
           ((offer->channels >= 2 && offer->channels <= MAX_CHANNELS) || link_fail(link, "it sent a garbled message"));
}

static bool hook_up(struct link *link, struct hookup *hookup)
{
    struct binding *binding = binding_of(link);
    if (link_is_overdue(link))
        return false;
    errno = 0; /* for succeeded() */
    if (!hookup->offer.channels)
        return link->outgoing ? take_offer(link, &hookup->offer) : make_offer(link, hookup);
    bool all = true;
    for (uint64_t i = 0; i < hookup->offer.channels && !hookup->fault.call; i++) {
        struct channel *channel = &hookup->channels[i];
        void *offload = NULL;
        if (!channel->comm && link->outgoing)
            succeeded(link, channel, "connect",
                      binding_connect(binding, device_of(link, i), hookup->offer.handles[i], &channel->comm));
        else if (!channel->comm)
            succeeded(link, channel, "accept", binding->calls->accept(channel->listener, &channel->comm, &offload));
        all &= channel->comm != NULL;
    }
    if (!all || hookup->fault.call)
        return false;
    hookup->post.bytes = DEPTH * ENVELOPE_BYTES;
    hookup->post.address = aligned_alloc(4096, hookup->post.bytes);
    return hookup->ready = hookup->post.address || link_fail_system(link, "cannot set up the link", ENOMEM);
}

/* ---- Memory ---- */

static int register_region(const struct link *link, void *comm, const struct region *region, void **handle)
{
    if (region->on_device)
        return gpu_region_register(region->pins[0], comm, handle);
    return binding_of(link)->calls->pin(comm, region->address, region->bytes, ABI_HOST, handle);
}

static const struct pin *find_pin(struct link *link, struct channel *channel, const struct region *region)
{
    struct pin *pin = channel->pins;
    while (pin && pin->region != region)
        pin = pin->next;
    if (pin)
        return pin;
    pin = calloc(1, sizeof *pin);
    const int result = pin ? register_region(link, channel->comm, region, &pin->handle) : TUTTI_ERROR_SYSTEM;
    if (result != 0) {
        link_fail(link, "the plugin cannot register %zu bytes (error %d); %s", region->bytes, result,
                  region->on_device ? "NCCL_NET_GDR_LEVEL=LOC does without GPUDirect" : "see ulimit -l");
        free(pin);
        return NULL;
    }
    pin->region = region;
    pin->next = channel->pins;
    return channel->pins = pin;
}

/* With NULL, those of every region. */
static void drop_pins(const struct link *link, const struct region *region)
{
    struct hookup *hookup = link->state;
    for (struct channel *channel = hookup->channels; channel < hookup->channels + MAX_CHANNELS; channel++) {
        for (struct pin **place = &channel->pins, *pin; (pin = *place);) {
            if (region && pin->region != region) {
                place = &pin->next;
                continue;
            }
            binding_of(link)->calls->unpin(channel->comm, pin->handle);
            *place = pin->next;
            free(pin);
        }
    }
}

static tutti_status pin(struct net *net, struct region *region)
{
    struct plugin *plugin = net->state;
    if (!region->on_device)
        return TUTTI_OK;
    struct gpu_region *opened = NULL;
    const tutti_status status =
        gpu_region_open(net, &plugin->binding, plugin->devices, plugin->memories, region, &opened);
    region->pins[0] = opened;
    return status;
}

static void unpin(struct net *net, struct region *region)
{
    for (const struct link *link = net->links; link; link = link->next)
        drop_pins(link, region);
    gpu_region_close(region->pins[0]);
}

/* ---- Requests ---- */

static bool has_room(const struct channel *channel)
{
    return channel->posted - channel->reaped < DEPTH;
}

/* False if the plugin asks to be called again. */
static bool post(struct link *link, struct channel *channel, const struct region *region, void *data, size_t bytes)
{
    const struct pin *pin = link->over || channel->broken ? NULL : find_pin(link, channel, region);
    void **request = &channel->requests[channel->posted % DEPTH];
    const bool posted = pin &&
                        succeeded(link, channel, link->outgoing ? "isend" : "irecv",
                                  (link->outgoing ? binding_send : binding_receive)(
                                      binding_of(link), channel->comm, data, bytes, pin->handle, request)) &&
                        *request;
    channel->posted += posted;
    return posted;
}

static bool oldest_is_done(struct link *link, struct channel *channel, int *bytes)
{
    int done = 0;
    return channel->reaped < channel->posted && !link->over && !channel->broken &&
           succeeded(link, channel, "test",
                     binding_of(link)->calls->test(channel->requests[channel->reaped % DEPTH], &done, bytes)) &&
           done;
}

/* ---- Data ---- */

static void finish_part(struct piece *piece)
{
    if (--piece->awaited == 0)
        piece_finish(piece);
}

static void add_piece(struct channel *channel, struct piece *piece)
{
    *(channel->first ? &channel->last->next_in_lane : &channel->first) = piece;
    channel->last = piece;
    if (!channel->unposted)
        channel->unposted = piece;
    piece->awaited++;
}

/* Returns whether there is a flush to wait for. */
static bool start_flush(struct link *link, struct channel *channel, struct piece *piece)
{
    if (!piece->region->on_device || !link->net->flushes)
        return false;
    void *data = piece->data, *handle = find_pin(link, channel, piece->region)->handle;
    void **request = &channel->requests[channel->reaped % DEPTH];
    *request = NULL;
    return !succeeded(link, channel, "iflush",
                      binding_of(link)->calls->flush(channel->comm, 1, &data, &(int){(int)piece->notice.bytes}, &handle,
                                                     request)) ||
           *request;
}

static bool move_data(struct link *link, struct channel *channel)
{
    bool moved = false;
    for (int bytes = 0; oldest_is_done(link, channel, &bytes); moved = true) {
        struct piece *piece = channel->first;
        if (!link->outgoing && !channel->flushing && (uint64_t)bytes != piece->notice.bytes)
            return link_fail(link, "it sent a garbled message");
        channel->flushing = !link->outgoing && !channel->flushing && start_flush(link, channel, piece);
        if (channel->flushing)
            continue;
        channel->reaped++;
        channel->first = piece->next_in_lane;
        finish_part(piece);
    }
    for (struct piece *piece; (piece = channel->unposted) && has_room(channel) &&
                              post(link, channel, piece->region, piece->data, piece->notice.bytes);
         moved = true)
        channel->unposted = piece->next_in_lane;
    return moved;
}

/* ---- Envelopes ---- */

static struct envelope *envelope_at(const struct hookup *hookup, uint64_t number)
{
    return (struct envelope *)hookup->post.address + number % DEPTH;
}

static bool send_piece(struct link *link, struct hookup *hookup, struct piece *piece)
{
    const struct atlas_entry *to;
    if (!atlas_locate(link, &hookup->atlas, piece, &to))
        return false;
    const uint64_t number = hookup->channels->posted;
    struct envelope *envelope = envelope_at(hookup, number);
    const bool encloses =
        !to || (piece->notice.bytes <= sizeof envelope->data && !piece->region->on_device && !to->extent.of_device);
    const size_t enclosed = encloses ? piece->notice.bytes : 0;
    envelope->notice = piece->notice;
    envelope->notice.lane = encloses ? 0 : 1 + (piece->notice.lane - 1) % (hookup->offer.channels - 1);
    if (enclosed)
        memcpy(envelope->data, piece->data, enclosed);
    if (!post(link, hookup->channels, &hookup->post, envelope, sizeof envelope->notice + enclosed))
        return false;
    hookup->enclosed[number % DEPTH] = piece;
    piece->awaited++;
    if (!encloses)
        add_piece(&hookup->channels[envelope->notice.lane], piece);
    link->unsent = piece->next;
    return true;
}

static bool send_farewell(struct link *link, struct hookup *hookup)
{
    struct envelope *envelope = envelope_at(hookup, hookup->channels->posted);
    hookup->enclosed[hookup->channels->posted % DEPTH] = NULL;
    envelope->notice = (struct notice){.farewell = true};
    const bool sent = post(link, hookup->channels, &hookup->post, envelope, sizeof envelope->notice);
    hookup->farewells += sent;
    return sent;
}

static bool send_envelopes(struct link *link, struct hookup *hookup)
{
    struct channel *channel = hookup->channels;
    bool moved = false;
    for (int bytes; oldest_is_done(link, channel, &bytes); moved = true) {
        struct piece *piece = hookup->enclosed[channel->reaped++ % DEPTH];
        if (piece)
            finish_part(piece);
    }
    while (link->unsent && !hookup->leaving && has_room(channel) && send_piece(link, hookup, link->unsent))
        moved = true;
    while (hookup->leaving && hookup->farewells < DEPTH && has_room(channel) && send_farewell(link, hookup))
        moved = true;
    return moved;
}

static void open_envelope(struct link *link, struct hookup *hookup, const struct envelope *envelope, size_t bytes)
{
    const struct notice *notice = &envelope->notice;
    if (bytes < sizeof *notice || bytes > sizeof *envelope ||
        bytes - sizeof *notice != (notice->lane ? 0 : notice->bytes) || notice->lane >= hookup->offer.channels ||
        notice->bytes > INT32_MAX) {
        link_fail(link, "it sent a garbled message");
        return;
    }
    hookup->farewells += !!notice->farewell;
    struct piece *piece = notice->farewell ? NULL : link_expect(link, notice);
    if (!piece)
        return;
    if (notice->lane) {
        add_piece(&hookup->channels[notice->lane], piece);
    } else if (piece->region && piece->region->on_device) {
        link_fail(link, "it sent a garbled message");
    } else {
        if (piece->data)
            memcpy(piece->data, envelope->data, notice->bytes);
        piece_finish(piece);
    }
}

static bool receive_envelopes(struct link *link, struct hookup *hookup)
{
    struct channel *channel = hookup->channels;
    bool moved = atlas_answer(link);
    for (int bytes = 0; oldest_is_done(link, channel, &bytes); moved = true)
        open_envelope(link, hookup, envelope_at(hookup, channel->reaped++), bytes);
    while (channel->posted - channel->reaped + hookup->farewells < DEPTH &&
           post(link, channel, &hookup->post, envelope_at(hookup, channel->posted), ENVELOPE_BYTES))
        moved = true;
    return moved;
}

/* ---- A link ---- */

static bool is_busy(const struct hookup *hookup)
{
    bool busy = false;
    for (const struct channel *channel = hookup->channels; channel < hookup->channels + MAX_CHANNELS; channel++)
        busy |= channel->first || channel->reaped < channel->posted;
    return busy;
}

static bool advance(struct link *link)
{
    struct hookup *hookup = link->state;
    hookup->leaving |= link->hung_up;
    if (hookup->fault.call)
        judge_fault(link, hookup);
    if (!hookup->ready) {
        if (hookup->leaving)
            link_end(link, false);
        return !link->over && !hookup->fault.call && hook_up(link, hookup);
    }
    bool moved = link->outgoing ? send_envelopes(link, hookup) : receive_envelopes(link, hookup);
    for (uint64_t i = 1; i < hookup->offer.channels; i++)
        moved |= move_data(link, &hookup->channels[i]);
    moved |= link_settle(link);
    if (link_fades(link, moved) || (hookup->farewells >= DEPTH && !is_busy(hookup)))
        link_end(link, false);
    return moved;
}

static void stop(struct link *link)
{
    const struct abi_plugin *calls = binding_of(link)->calls;
    struct hookup *hookup = link->state;
    drop_pins(link, NULL);
    for (struct channel *channel = hookup->channels; channel < hookup->channels + MAX_CHANNELS; channel++) {
        if (channel->comm)
            (link->outgoing ? calls->close_send : calls->close_receive)(channel->comm);
        if (channel->listener)
            calls->close_listener(channel->listener);
    }
    free(hookup->post.address);
}

/* A receiver asks for the farewells by closing its half of the socket. */
static void take_leave(struct net *net)
{
    for (struct link *link = net->links; link; link = link->next) {
        ((struct hookup *)link->state)->leaving = true;
        if (link->socket < 0)
            link_end(link, false);
        else if (!link->outgoing)
            shutdown(link->socket, SHUT_WR);
    }
    for (int pass = 0; net->links && pass < LEAVING_PASSES; pass++)
        if (!net_progress(net))
            clock_sleep(LEAVING_NAP);
}

static uint64_t rest(struct net *net)
{
    uint64_t time = UINT64_MAX;
    for (const struct link *link = net->links; link; link = link->next) {
        const struct hookup *hookup = link->state;
        if (link->socket >= 0 && (link->first || !hookup->ready))
            time = REST_IF_BUSY;
        else if (!link->outgoing || link->hung_up || hookup->fault.call)
            time = least(time, REST_IF_IDLE);
    }
    return time;
}

/* ---- The endpoint ---- */

static tutti_status choose_devices(struct net *net, struct plugin *plugin)
{
    const struct binding *binding = &plugin->binding;
    struct adapter *adapters = calloc(binding->devices, sizeof *adapters);
    if (!adapters)
        return fail_system("cannot set up the network");
    struct binding_device device;
    int result = 0;
    for (int i = 0; i < binding->devices && result == 0; i++)
        if ((result = binding_device(binding, i, &device)) == 0)
            adapters[i] =
                adapter_describe(net, i, device.name, device.pci_path, device.megabits > 0 ? device.megabits : 0);
    net->lanes = adapters_choose(net, adapters, binding->devices);
    net->lane_from = 1;
    net->least_piece = 256 * KIB;
    net->most_piece = UINT64_MAX;
    plugin->memories = ABI_HOST | ABI_GPU | ABI_DMA_BUF;
    for (int i = 0; i < net->lanes && result == 0; i++) {
        plugin->devices[i] = adapters[i].id;
        result = binding_device(binding, adapters[i].id, &device);
        plugin->memories &= device.memories;
        net->flushes |= device.force_flush;
        net->most_piece = least(net->most_piece, device.max_bytes);
    }
    net->traits.gpu_direct &= !!(plugin->memories & ABI_GPU);
    free(adapters);
    return result == 0 ? TUTTI_OK
                       : fail(TUTTI_ERROR_SYSTEM, "the getProperties of the net plugin %s failed with %d", net->network,
                              result);
}

static void close_plugin(struct net *net)
{
    binding_close(&((struct plugin *)net->state)->binding);
    free(net->state);
}

static tutti_status open_plugin(struct net *net, const char *wanted, char absence[ABSENCE_BYTES])
{
    struct plugin *plugin = calloc(1, sizeof *plugin);
    if (!plugin)
        return fail_system("cannot set up the network");
    if (!binding_open(&plugin->binding, wanted, secret_hash(net->options.secret, "plugin", 6), absence)) {
        free(plugin);
        return TUTTI_ERROR_UNSUPPORTED;
    }
    net->state = plugin;
    net->traits.kind = NET_PLUGIN;
    snprintf(net->network, sizeof net->network, "%s", plugin->binding.calls->name);
    log_info(LOG_INIT | LOG_NET, "NET/Plugin: Loaded net plugin %s (v%d)", net->network, plugin->binding.version);
    const tutti_status status = choose_devices(net, plugin);
    if (status != TUTTI_OK)
        close_plugin(net);
    return status;
}

const struct transport plugin_transport = {
    .open = open_plugin,
    .close = close_plugin,
    .pin = pin,
    .unpin = unpin,
    .take_leave = take_leave,
    .link_bytes = sizeof(struct hookup),
    .advance = advance,
    .stop = stop,
    .rest = rest,
};
